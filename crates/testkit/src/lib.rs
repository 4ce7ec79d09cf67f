//! Throwaway hosts and clusters for podwire's tests.

pub mod cluster;
pub mod daemon;
pub mod harness;
pub mod probes;
pub mod relay;

mod call;
mod host;
mod netns;
mod network;
mod pod;
mod traces;
mod traffic;

pub use call::{Call, Reply};
pub use host::Host;
pub use netns::{Link, Netns, items, text};
pub use network::Network;
pub use pod::Pod;
pub use traffic::{Dial, Family, Protocol};
