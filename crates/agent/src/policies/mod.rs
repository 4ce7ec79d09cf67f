//! What enforcing policy takes on every system.
//!
//! A [`Feed`] keeps a compiler told of the cluster, from the `watch`. It lets a new pod start once `confirmation` has
//! shown that the watch is no older than that pod. Plugins ask for that on the `socket`.

mod confirmation;
pub mod definition;
mod feed;
mod identify;
pub mod list;
pub mod socket;
pub mod watch;

pub use feed::{ADMISSION_TIMEOUT, Feed};
pub use identify::{identification, identify_by_address};
