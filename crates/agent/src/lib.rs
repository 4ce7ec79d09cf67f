//! The node daemon, and the commands that look after a node.
//!
//! From the cluster's [`Node`]s, `peers` works out which can be served, and `path` how each is reached; both are
//! pure. A [`Network`] brings the kernel in line with that, and needs no API server. `host` is the rest of a node:
//! its CNI config, its pods, and what other networks have left on it. [`isolation`] enforces policy. The [`Agent`] decides when each of them runs.

mod advert;
mod daemon;
mod error;
mod host;
pub mod isolation;
mod network;
mod node;
mod path;
mod peers;
mod prober;
mod repair;
mod saved;
mod settings;
pub mod status;
mod uninstall;

pub use advert::Advert;
pub use daemon::Agent;
pub use error::{Error, Result};
pub use host::cni_config::cni_config;
pub use network::{Network, TUNNEL};
pub use node::Node;
pub use path::Path;
pub use policy::Isolation;
pub use prober::Prober;
pub use repair::repair;
pub use settings::{Backend, Folders, Settings};
pub use uninstall::{Uninstalled, uninstall, unpublish};
