//! The agent on Linux.
//!
//! A [`Network`] brings the kernel in line with the plan, and needs no API server. `host` is the rest of a node: its
//! CNI config, its pods, and what other networks have left on it. [`isolation`] enforces policy. The [`Agent`] decides
//! when each of them runs.

mod daemon;
mod host;
pub mod isolation;
mod network;
mod prober;
mod repair;
mod saved;
pub mod status;
mod uninstall;

pub use daemon::Agent;
pub use host::cni_config::cni_config;
pub(crate) use kernel::Error as SystemError;
pub use network::{Network, TUNNEL};
pub use prober::Prober;
pub use repair::repair;
pub use uninstall::uninstall;
