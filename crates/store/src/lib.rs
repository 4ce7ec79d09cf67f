//! What a node remembers of its pods: attachment records, address leases, and elements in nftables.
//!
//! A [`Record`] is written before anything that it describes exists, and removed after all of that has gone.
//! Whoever holds its [`Entry`] has the attachment to itself. Everything else follows from the record: the
//! [`Node`] derives the pod's nftables elements from it, judges by it whether the pod has provably gone, and
//! dismantles what it lists.
//!
//! Locks are taken in this order: an entry, the [`Leases`], other entries (never waiting), the rules.

mod error;
mod key;
mod leases;
mod lock;
mod node;
mod record;
mod records;
#[cfg_attr(unix, path = "linux/mod.rs")]
#[cfg_attr(windows, path = "windows/mod.rs")]
mod system;

pub use error::{Error, Result, warn};
pub use key::{HOST_LINK_PREFIX, Key, hex, reference_name};
pub use leases::{Holder, Leases};
pub use node::{Node, Presence};
pub use record::{
    Condition, Device, HostPorts, Limit, Limits, Match, Passage, PodName, PortMapping, PortTarget, Record, SourceNat,
};
pub use records::{Entry, Store};
pub use system::*;
