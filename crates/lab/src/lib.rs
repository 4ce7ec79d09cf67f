//! Pod networks with no container runtime: [`run`] gives one to a command, and [`trial`] shows a few at work.
//!
//! Both take over the process. They may move it into other namespaces for good, must be called before it has a
//! second thread, and start its program as a plugin.

#![forbid(unsafe_code)]

mod error;
mod host;
mod obstacle;
mod own_plugins;
mod pod;
pub mod run;
pub mod trial;

pub use error::{Error, Result};
