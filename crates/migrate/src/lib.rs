//! `podwire migrate`: moving a cluster's nodes from flannel to podwire, and back.
//!
//! The agents do the work on the nodes. This only labels one node after another, waits, and checks. It keeps no state of
//! its own, so it can be stopped and run again at any point.
//!
//! This crate is internal to podwire, and any release may change its interface.

mod agents;
mod flannel;
mod plan;
mod pod;
mod steps;

use deploy::{items, text};
pub use plan::{Plan, Request};
pub use steps::Migration;

/// The outcome of a step.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a migration does not start, or does not go on.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The API server refused, or did not answer.
    #[error(transparent)]
    Api(#[from] cluster::Error),
    /// The cause, and what to do about it.
    #[error("{0}")]
    Fault(String),
}
