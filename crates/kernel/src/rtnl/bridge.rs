//! The ports of a bridge.

use std::ops::RangeInclusive;

use libc::{IFLA_AF_SPEC, IFLA_PROTINFO, RTM_DELLINK, RTM_SETLINK};

use super::Rtnl;
use super::link::{LinkId, ifinfomsg};
use crate::error::{Attempt, Result};
use crate::netlink::{Message, Payload};

const IFLA_BRPORT_MODE: u16 = 4;
const IFLA_BRPORT_ISOLATED: u16 = 33;
const IFLA_BRIDGE_VLAN_INFO: u16 = 2;
const VLAN_PVID: u16 = 1 << 1;
const VLAN_UNTAGGED: u16 = 1 << 2;
const VLAN_RANGE_BEGIN: u16 = 1 << 3;
const VLAN_RANGE_END: u16 = 1 << 4;

/// How a bridge treats one of its ports.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PortFlags {
    /// A frame may leave by the port through which it came.
    pub hairpin: bool,
    /// The port exchanges no frames with other isolated ports.
    pub isolated: bool,
}

impl PortFlags {
    pub(super) fn parse(attributes: Payload<'_>) -> Self {
        let flag = |kind| attributes.get(kind).is_some_and(Payload::is_set);
        Self { hairpin: flag(IFLA_BRPORT_MODE), isolated: flag(IFLA_BRPORT_ISOLATED) }
    }
}

/// A port's part in some VLANs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum VlanMembership {
    /// The VLAN of the port's untagged frames.
    Native(u16),
    /// VLANs whose frames carry their tag.
    Tagged(RangeInclusive<u16>),
}

impl Rtnl {
    /// Sets a bridge port's flags.
    pub fn set_port_flags(&self, port: &LinkId, flags: PortFlags) -> Result<()> {
        let mut request = about_port(RTM_SETLINK, port);
        request.nest(IFLA_PROTINFO, |data| {
            data.u8(IFLA_BRPORT_MODE, flags.hairpin.into()).u8(IFLA_BRPORT_ISOLATED, flags.isolated.into());
        });
        self.0.execute(request).doing(|| format!("set the flags of bridge port {port}"))
    }

    /// Adds a port to VLANs, or changes its part in those that it is in.
    pub fn join_vlans(&self, port: &LinkId, membership: &VlanMembership) -> Result<()> {
        let request = match membership {
            VlanMembership::Native(vlan) => {
                vlan_request(RTM_SETLINK, port, &(*vlan..=*vlan), VLAN_PVID | VLAN_UNTAGGED)
            }
            VlanMembership::Tagged(vlans) => vlan_request(RTM_SETLINK, port, vlans, 0),
        };
        self.0.execute(request).doing(|| format!("set the VLANs of bridge port {port}"))
    }

    /// Takes a port out of every VLAN.
    pub fn leave_vlans(&self, port: &LinkId) -> Result<()> {
        let request = vlan_request(RTM_DELLINK, port, &(1..=4094), 0);
        self.0.execute(request).doing(|| format!("clear the VLANs of bridge port {port}"))
    }
}

/// A request to the bridge itself. A general one would have every subsystem look at the link again.
fn about_port(kind: u16, port: &LinkId) -> Message {
    Message::new(kind, 0, &ifinfomsg(libc::AF_BRIDGE as u8, port.index, 0, 0))
}

fn vlan_request(kind: u16, port: &LinkId, vlans: &RangeInclusive<u16>, flags: u16) -> Message {
    let info = |flags: u16, vlan: u16| [flags.to_ne_bytes(), vlan.to_ne_bytes()].concat();
    let mut request = about_port(kind, port);
    request.nest(IFLA_AF_SPEC, |list| {
        if vlans.start() == vlans.end() {
            list.bytes(IFLA_BRIDGE_VLAN_INFO, &info(flags, *vlans.start()));
        } else {
            list.bytes(IFLA_BRIDGE_VLAN_INFO, &info(flags | VLAN_RANGE_BEGIN, *vlans.start()));
            list.bytes(IFLA_BRIDGE_VLAN_INFO, &info(flags | VLAN_RANGE_END, *vlans.end()));
        }
    });
    request
}
