//! The small values that every system and layer names alike.

#![forbid(unsafe_code)]

mod family;
mod mac;

pub use family::{IpFamily, Protocol, step};
pub use mac::{InvalidMac, Mac};
