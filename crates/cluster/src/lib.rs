//! The Kubernetes plumbing that podwire's daemons and commands share. It is internal, and may change in any release.
//!
//! kube-rs brings credentials, TLS and connections. Objects are decoded straight into the caller's own small types,
//! so that the images and managed fields which make up most of a Node are skipped and never allocated.

mod api;
mod backoff;
mod client;
mod collection;
mod connection;
mod contact;
mod events;
mod exec;
mod history;
mod object;
mod oidc;
mod page;
mod proxy;
mod rights;
mod service_cidr;
mod status;
mod watch;

pub use api::{Api, Error, Patch, Result};
pub use backoff::{backoff, until};
pub use collection::Collection;
pub use connection::{ConnectError, Connection};
pub use events::{Recorder, Subject, Warning};
pub use exec::{Execution, Output};
pub use object::{Labels, Meta};
pub use rights::Right;
pub use service_cidr::{ServiceCidr, ServiceCidrSpec};
pub use status::{Readiness, serve, serve_status};
pub use watch::Change;
