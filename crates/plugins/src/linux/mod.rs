//! The plugins of Linux.

mod bandwidth;
mod bridge;
mod forwarding;
mod loopback;
mod pod;
mod portmap;
mod ptp;
mod reference;
mod settle;
mod steps;
mod veth;

use cni::AttachmentId;
use veth::Flavor;

use crate::call::Verbs;

/// The names under which the program is a plugin.
pub const NAMES: &[&str] = &["loopback", "host-local", "bridge", "ptp", "portmap", "bandwidth", "podwire"];

pub fn plugin(name: &str) -> Option<&'static dyn Verbs> {
    Some(match name {
        "loopback" => &loopback::Loopback,
        "bridge" => &Flavor::Bridge,
        "ptp" => &Flavor::Ptp,
        "portmap" => &portmap::Portmap,
        "bandwidth" => &bandwidth::Bandwidth,
        "podwire" => &Flavor::AllInOne,
        _ => return None,
    })
}

/// Holders of leases that no runtime knows of.
pub fn never_garbage() -> Option<AttachmentId> {
    None
}
