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

pub use deploy::{Error, Result};
use deploy::{items, text};
pub use plan::{Plan, Request};
pub use steps::Migration;
