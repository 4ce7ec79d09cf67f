//! What only Linux can do, as any other system answers it.

use std::net::IpAddr;

use cni::{Code, Error, Result};
use ipnet::IpNet;

pub(super) fn unsupported<T>(what: &str) -> Result<T> {
    Err(Error::new(Code::UNSUPPORTED_SYSTEM, format!("{what} is unsupported on this system, or in this build")))
}

pub fn pod_addresses(_: &str, _: &str) -> Result<Vec<IpAddr>> {
    unsupported("looking into a network namespace")
}

#[cfg(not(all(windows, feature = "host")))]
pub fn raise_loopback(_: &str) -> Result<()> {
    unsupported("bringing a loopback interface up")
}

pub fn uplink_mtus(_: &str) -> Result<Vec<u32>> {
    unsupported("looking at the host's links")
}

pub fn filter_bridged_traffic() -> Result<()> {
    unsupported("filtering bridged traffic")
}

pub fn ensure_kubenet_rules(_: &[IpNet], _: &[IpNet], _: bool) -> Result<()> {
    unsupported("kubenet")
}

pub fn make_promiscuous(_: &str) -> Result<()> {
    unsupported("kubenet")
}

pub fn remove_idle_kubenet(_: &str) -> Result<bool> {
    unsupported("kubenet")
}
