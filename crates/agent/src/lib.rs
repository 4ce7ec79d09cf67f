//! The node daemon, and the commands that look after a node.
//!
//! From the cluster's [`Node`]s, `peers` works out which can be served, `path` how each is reached, and `plan` puts the
//! two together. They are pure, and the same on every system. Each system has its own [`Agent`] to act on them.

#![cfg_attr(windows, allow(dead_code, reason = "what the systems share has parts that only Linux uses"))]

mod advert;
mod charge;
mod error;
mod node;
mod path;
mod peers;
mod plan;
mod problems;
mod publish;
mod runtime_files;
mod settings;
#[cfg_attr(unix, path = "linux/mod.rs")]
#[cfg_attr(windows, path = "windows/mod.rs")]
mod system;
mod uninstalled;

pub use advert::Advert;
pub use error::{Error, Result};
pub use node::Node;
pub use path::Path;
pub use policy::Isolation;
pub use publish::unpublish;
pub use settings::{Backend, Folders, Settings};
pub use system::*;
pub use uninstalled::Uninstalled;
