//! The Kubernetes plumbing that podwire's daemons and commands share.
//!
//! kube-rs brings credentials, TLS and connections. Objects are decoded straight into the caller's own small types,
//! so that the images and managed fields which make up most of a Node are skipped and never allocated.

mod api;
mod backoff;
mod connection;
mod events;
mod object;
mod status;
mod watch;

pub use api::{Api, Error, Patch, Result};
pub use backoff::{backoff, until};
pub use connection::{ConnectError, Connection};
pub use events::{Recorder, Subject, Warning};
pub use object::{Labels, Meta, Object};
pub use status::{Readiness, serve_status};
pub use watch::{Change, Collection};
