//! VXLAN links.

use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd};

use super::Rtnl;
use super::link::LinkId;
use crate::error::{Attempt, Result, last_errno};
use crate::netlink::{Message, Payload};

const IFLA_VXLAN_ID: u16 = 1;
const IFLA_VXLAN_LOCAL: u16 = 4;
const IFLA_VXLAN_LEARNING: u16 = 7;
const IFLA_VXLAN_PORT: u16 = 15;
const IFLA_VXLAN_LOCAL6: u16 = 17;
const ETHTOOL_STXCSUM: u32 = 0x17;

/// A tunnel that sends only where its forwarding entries say. It is bound to no link, and so outlives any.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Vxlan {
    /// The network identifier.
    pub id: u32,
    /// The UDP port.
    pub port: u16,
    /// The source of its packets.
    pub local: IpAddr,
}

impl Vxlan {
    pub(super) fn encode(&self, data: &mut Message) {
        data.u32(IFLA_VXLAN_ID, self.id).bytes(IFLA_VXLAN_PORT, &self.port.to_be_bytes()).u8(IFLA_VXLAN_LEARNING, 0);
        data.address(if self.local.is_ipv4() { IFLA_VXLAN_LOCAL } else { IFLA_VXLAN_LOCAL6 }, self.local);
    }

    pub(super) fn parse(data: Payload<'_>) -> Option<Self> {
        Some(Self {
            id: data.get(IFLA_VXLAN_ID)?.u32()?,
            port: u16::from_be_bytes(data.get(IFLA_VXLAN_PORT)?.array_at(0)?),
            local: data.get(IFLA_VXLAN_LOCAL).or_else(|| data.get(IFLA_VXLAN_LOCAL6))?.address()?,
        })
    }
}

impl Rtnl {
    /// Sets whether a link leaves the checksums of what it sends to the hardware below it.
    pub fn set_checksum_offload(&self, link: &LinkId, is_on: bool) -> Result<()> {
        let mut setting = [ETHTOOL_STXCSUM, is_on.into()];
        let mut ifr_name = [0; libc::IFNAMSIZ];
        ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(link.name.bytes()).for_each(|(to, byte)| *to = byte as _);
        let ifr_ifru = libc::__c_anonymous_ifr_ifru { ifru_data: setting.as_mut_ptr().cast() };
        let mut request = libc::ifreq { ifr_name, ifr_ifru };
        // SAFETY: the request points at a `struct ethtool_value`, and both outlive the call.
        let status = unsafe { libc::ioctl(self.0.as_fd().as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) };
        if status == 0 { Ok(()) } else { Err(last_errno()) }.doing(|| format!("set checksum offload on link {link}"))
    }
}
