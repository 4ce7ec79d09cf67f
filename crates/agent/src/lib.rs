//! The node daemon, and the commands that look after a node. It is internal, and may change in any release.
//!
//! `daemon` is the loop, which runs reconcilers. `nodes`, `policies` and `cni_config` have what every system shares,
//! and `linux` and `windows` list the rest.

#![cfg_attr(windows, allow(dead_code, reason = "what the systems share has parts that only Linux uses"))]

mod cni_config;
mod conflist;
mod daemon;
mod error;
#[cfg(unix)]
mod linux;
mod lock;
mod nodes;
mod policies;
mod settings;
mod uninstalled;
#[cfg(windows)]
mod windows;

pub use ::policy::Isolation;
pub use daemon::{Agent, Ending, FastPathStatus, Health, Problem, ServiceStatus, SkippedLink};
pub use error::{Error, Result};
#[cfg(unix)]
pub use linux::*;
pub use nodes::annotation::NodeAnnotation;
pub use nodes::encryption::{Phase, PublicKey, Wireguard};
pub use nodes::flannel;
pub use nodes::lease::problem_of;
pub use nodes::node::{ApiNode, NODES, Node};
pub use nodes::path::Path;
pub use nodes::peers::Peers;
pub use nodes::publish::unpublish;
pub use policies::list::{cluster_of, services_of};
pub use settings::{Backend, Encryption, Folders, Settings};
pub use uninstalled::Uninstalled;
#[cfg(windows)]
pub use windows::*;
