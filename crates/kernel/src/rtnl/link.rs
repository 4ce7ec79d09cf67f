//! Links.

use std::fmt;
use std::os::fd::{AsFd, AsRawFd};

use libc::{
    IFLA_ADDRESS, IFLA_AF_SPEC, IFLA_EXT_MASK, IFLA_GROUP, IFLA_IFNAME, IFLA_INFO_DATA, IFLA_INFO_KIND,
    IFLA_INFO_SLAVE_DATA, IFLA_INFO_SLAVE_KIND, IFLA_LINK, IFLA_LINKINFO, IFLA_MASTER, IFLA_MTU, IFLA_NET_NS_FD,
    IFLA_OPERSTATE, RTM_DELLINK, RTM_GETLINK, RTM_NEWLINK,
};

use super::Rtnl;
use super::bridge::PortFlags;
use super::settings::Ipv4Setting;
use crate::error::{Attempt, Result};
use crate::netlink::{Message, Payload, flag};
use crate::{Mac, Namespace, Vxlan};

const IFINFOMSG_BYTES: usize = 16;
const IFF_UP: u32 = libc::IFF_UP as u32;
const IFF_LOOPBACK: u32 = libc::IFF_LOOPBACK as u32;
const IFF_POINTOPOINT: u32 = libc::IFF_POINTOPOINT as u32;
const IFF_PROMISC: u32 = libc::IFF_PROMISC as u32;
const IFF_RUNNING: u32 = libc::IFF_RUNNING as u32;
const IFF_LOWER_UP: u32 = libc::IFF_LOWER_UP as u32;
const IF_OPER_UNKNOWN: u8 = 0;
const IF_OPER_UP: u8 = 6;
const RTEXT_FILTER_SKIP_STATS: u32 = 1 << 3;
const VETH_INFO_PEER: u16 = 1;
const IFLA_BR_VLAN_FILTERING: u16 = 7;
const IFLA_INET6_FLAGS: u16 = 1;
const IFLA_INET6_CONF: u16 = 2;
const IF_RA_RCVD: u32 = 0x20;
const DEVCONF_ACCEPT_RA: usize = 3;
const DEVCONF_DISABLE_IPV6: usize = 26;
/// Links are deleted together by way of a group in this span, far from the small numbers that people choose.
const DOOMED_GROUPS: u32 = 0x7000_0000;

/// Which link: the index for the kernel, and the name for people.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LinkId {
    /// The interface index.
    pub index: u32,
    /// The interface name.
    pub name: String,
}

impl LinkId {
    /// `lo`, which is the first link of every namespace.
    pub fn loopback() -> Self {
        Self { index: 1, name: "lo".into() }
    }
}

impl fmt::Display for LinkId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.name)
    }
}

/// A link as it was when read.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Link {
    /// Its index and name.
    pub id: LinkId,
    /// Its driver as `ip link add type` names it; empty for hardware.
    pub kind: String,
    /// Its Ethernet address, if it has one.
    pub mac: Option<Mac>,
    /// Its MTU.
    pub mtu: u32,
    /// The index of the bridge or bond that it is a port of.
    pub master: Option<u32>,
    /// The index of a veth's other end or of a parent link, in that link's namespace.
    pub peer: Option<u32>,
    /// Its flags as a bridge port, if it is one.
    pub port: Option<PortFlags>,
    /// Whether it is a bridge that filters by VLAN.
    pub filters_vlans: bool,
    /// Its settings as a tunnel, if it is one with a source address.
    pub vxlan: Option<Vxlan>,
    /// Its IPv6 state; `None` if the kernel has none for it.
    pub ipv6: Option<LinkIpv6>,
    /// Whether it carries packets from and to 127.0.0.0/8.
    pub routes_localnet: bool,
    flags: u32,
    operational: bool,
}

/// A link's IPv6 state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LinkIpv6 {
    /// The `accept_ra` setting: 0 never, 1 unless forwarding, 2 always.
    pub accept_ra: u32,
    /// Whether it has accepted a router advertisement.
    pub heard_router: bool,
    /// The `disable_ipv6` setting.
    pub disabled: bool,
}

impl Link {
    /// Whether it has been set up.
    pub fn is_up(&self) -> bool {
        self.flags & IFF_UP != 0
    }

    /// Whether it is up and its driver reports a carrier.
    pub fn has_carrier(&self) -> bool {
        self.flags & IFF_LOWER_UP != 0
    }

    /// Whether the kernel has acted on the carrier. Until then it drops what is sent.
    pub fn is_operational(&self) -> bool {
        self.operational && self.flags & IFF_RUNNING != 0
    }

    /// Whether it has been set promiscuous.
    pub fn is_promiscuous(&self) -> bool {
        self.flags & IFF_PROMISC != 0
    }

    /// Whether it has one peer only, as a VPN's link does.
    pub fn is_point_to_point(&self) -> bool {
        self.flags & IFF_POINTOPOINT != 0
    }

    /// Whether it is `lo`.
    pub fn is_loopback(&self) -> bool {
        self.flags & IFF_LOOPBACK != 0
    }

    pub(crate) fn parse(message: Payload<'_>) -> Option<Self> {
        let attributes = message.after(IFINFOMSG_BYTES);
        let info = attributes.get(IFLA_LINKINFO).unwrap_or_default();
        let kind = info.get(IFLA_INFO_KIND).unwrap_or_default().text();
        let is_bridge_port = info.get(IFLA_INFO_SLAVE_KIND).is_some_and(|kind| kind.text() == "bridge");
        Some(Self {
            id: LinkId { index: message.u32_at(4)?, name: attributes.get(IFLA_IFNAME)?.text() },
            mac: attributes.get(IFLA_ADDRESS).and_then(|address| address.0.try_into().ok()).map(Mac),
            mtu: attributes.get(IFLA_MTU)?.u32()?,
            master: attributes.get(IFLA_MASTER).and_then(Payload::u32),
            peer: attributes.get(IFLA_LINK).and_then(Payload::u32),
            port: info.get(IFLA_INFO_SLAVE_DATA).filter(|_| is_bridge_port).map(PortFlags::parse),
            filters_vlans: kind == "bridge"
                && info.descend(&[IFLA_INFO_DATA, IFLA_BR_VLAN_FILTERING]).is_some_and(Payload::is_set),
            vxlan: info.get(IFLA_INFO_DATA).filter(|_| kind == "vxlan").and_then(Vxlan::parse),
            ipv6: attributes.descend(&[IFLA_AF_SPEC, libc::AF_INET6 as u16]).and_then(LinkIpv6::parse),
            routes_localnet: Ipv4Setting::RouteLocalnet.is_on(attributes),
            flags: message.u32_at(8)?,
            operational: match attributes.get(IFLA_OPERSTATE)?.u8_at(0)? {
                // A bridge is born with a carrier, and its state stays unknown for as long as it keeps that.
                IF_OPER_UNKNOWN => kind == "bridge",
                state => state == IF_OPER_UP,
            },
            kind,
        })
    }
}

impl LinkIpv6 {
    fn parse(attributes: Payload<'_>) -> Option<Self> {
        let settings = attributes.get(IFLA_INET6_CONF)?;
        Some(Self {
            accept_ra: settings.u32_at(4 * DEVCONF_ACCEPT_RA)?,
            heard_router: attributes.get(IFLA_INET6_FLAGS)?.u32()? & IF_RA_RCVD != 0,
            disabled: settings.u32_at(4 * DEVCONF_DISABLE_IPV6)? != 0,
        })
    }
}

/// A link to be made.
#[derive(Clone, Copy, Debug)]
pub struct NewLink<'a> {
    /// Its name.
    pub name: &'a str,
    /// Its driver, with that driver's settings.
    pub kind: LinkKind<'a>,
    /// Its settings from the first moment.
    pub settings: LinkChange,
}

/// The driver of a new link.
#[derive(Clone, Copy, Debug)]
pub enum LinkKind<'a> {
    /// A bridge.
    Bridge {
        /// Whether it filters by VLAN.
        filters_vlans: bool,
    },
    /// A device that queues redirected packets and hands them back.
    Ifb,
    /// One end of a pair. Both get the same MTU.
    Veth(VethPeer<'a>),
    /// A tunnel.
    Vxlan(Vxlan),
}

/// The other end of a new veth. It starts down.
#[derive(Clone, Copy, Debug)]
pub struct VethPeer<'a> {
    /// Its name.
    pub name: &'a str,
    /// Its Ethernet address.
    pub mac: Mac,
    /// Where it is born, if not beside the first end. Moving it afterwards would cost thirty times as much.
    pub namespace: Option<&'a Namespace>,
}

/// Settings to apply to a link; `None` leaves one as it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LinkChange {
    /// Up or down.
    pub up: Option<bool>,
    /// Promiscuous or not.
    pub promiscuous: Option<bool>,
    /// The Ethernet address.
    pub mac: Option<Mac>,
    /// The MTU.
    pub mtu: Option<u32>,
    /// The index of a bridge to join.
    pub master: Option<u32>,
}

impl LinkChange {
    /// Brings a link up, and nothing else.
    pub const UP: Self = Self { up: Some(true), promiscuous: None, mac: None, mtu: None, master: None };
    /// Takes a link down, and nothing else.
    pub const DOWN: Self = Self { up: Some(false), ..Self::UP };

    fn request(&self, flags: u16, index: u32) -> Message {
        let (mut wanted, mut mask) = (0, 0);
        for (bit, setting) in [(IFF_UP, self.up), (IFF_PROMISC, self.promiscuous)] {
            mask |= setting.map_or(0, |_| bit);
            wanted |= if setting == Some(true) { bit } else { 0 };
        }
        let mut request = Message::new(RTM_NEWLINK, flags, &ifinfomsg(0, index, wanted, mask));
        if let Some(mac) = self.mac {
            request.bytes(IFLA_ADDRESS, &mac.0);
        }
        if let Some(mtu) = self.mtu {
            request.u32(IFLA_MTU, mtu);
        }
        if let Some(master) = self.master {
            request.u32(IFLA_MASTER, master);
        }
        request
    }
}

impl LinkKind<'_> {
    fn name(&self) -> &'static str {
        match self {
            Self::Bridge { .. } => "bridge",
            Self::Ifb => "ifb",
            Self::Veth(_) => "veth",
            Self::Vxlan(_) => "vxlan",
        }
    }

    fn encode(&self, mtu: Option<u32>, request: &mut Message) {
        request.nest(IFLA_LINKINFO, |info| {
            info.text(IFLA_INFO_KIND, self.name()).nest(IFLA_INFO_DATA, |data| match self {
                Self::Bridge { filters_vlans: true } => _ = data.u8(IFLA_BR_VLAN_FILTERING, 1),
                Self::Veth(peer) => peer.encode(mtu, data),
                Self::Vxlan(tunnel) => tunnel.encode(data),
                Self::Bridge { .. } | Self::Ifb => {}
            });
        });
    }
}

impl VethPeer<'_> {
    fn encode(&self, mtu: Option<u32>, data: &mut Message) {
        data.nest(VETH_INFO_PEER, |peer| {
            peer.raw(&[0; IFINFOMSG_BYTES]).text(IFLA_IFNAME, self.name).bytes(IFLA_ADDRESS, &self.mac.0);
            if let Some(mtu) = mtu {
                peer.u32(IFLA_MTU, mtu);
            }
            if let Some(namespace) = self.namespace {
                peer.u32(IFLA_NET_NS_FD, namespace.as_fd().as_raw_fd().cast_unsigned());
            }
        });
    }
}

pub(super) fn ifinfomsg(family: u8, index: u32, flags: u32, mask: u32) -> Vec<u8> {
    [[family, 0, 0, 0], index.to_ne_bytes(), flags.to_ne_bytes(), mask.to_ne_bytes()].concat()
}

/// A request about the link with this index, or about none for 0.
pub(super) fn about_link(kind: u16, index: u32) -> Message {
    Message::new(kind, 0, &ifinfomsg(0, index, 0, 0))
}

fn read_request(index: u32) -> Message {
    let mut request = about_link(RTM_GETLINK, index);
    request.u32(IFLA_EXT_MASK, RTEXT_FILTER_SKIP_STATS);
    request
}

impl Rtnl {
    /// The link with this name, if there is one.
    pub fn link(&self, name: &str) -> Result<Option<Link>> {
        if name.is_empty() || name.len() >= libc::IFNAMSIZ {
            return Ok(None);
        }
        let mut request = read_request(0);
        request.text(IFLA_IFNAME, name);
        self.0.get(request, Link::parse).or_missing().doing(|| format!("read link {name:?}"))
    }

    /// The link with this name, which must exist.
    pub fn existing_link(&self, name: &str) -> Result<Link> {
        self.link(name)?.ok_or(rustix::io::Errno::NODEV).doing(|| format!("find link {name:?}"))
    }

    /// The link with this index, if there is one.
    pub fn link_at(&self, index: u32) -> Result<Option<Link>> {
        self.0.get(read_request(index), Link::parse).or_missing().doing(|| format!("read link number {index}"))
    }

    /// Every link.
    pub fn links(&self) -> Result<Vec<Link>> {
        self.0.dump(read_request(0), Link::parse).doing(|| "list the links".into())
    }

    /// Makes a link. It is an error if the name is taken.
    pub fn create_link(&self, link: &NewLink<'_>) -> Result<Link> {
        let mut request = link.settings.request(flag::CREATE | flag::EXCLUSIVE, 0);
        link.kind.encode(link.settings.mtu, request.text(IFLA_IFNAME, link.name));
        self.0.execute(request).doing(|| format!("create {} {:?}", link.kind.name(), link.name))?;
        self.existing_link(link.name)
    }

    /// Whether the kernel has, or can load, a driver of Ethernet links. Nothing is created.
    pub fn has_driver(&self, kind: &str) -> Result<bool> {
        // Each of them refuses this address, and so shows that it exists.
        let mut request = LinkChange::default().request(flag::CREATE | flag::EXCLUSIVE, 0);
        request.bytes(IFLA_ADDRESS, &[0]).nest(IFLA_LINKINFO, |info| _ = info.text(IFLA_INFO_KIND, kind));
        match self.0.execute(request).doing(|| format!("look for the link driver {kind}")) {
            Err(error) if error.is_unsupported() => Ok(false),
            Err(error) if error.errno() != libc::EINVAL => Err(error),
            _ => Ok(true),
        }
    }

    /// Changes a link's settings.
    pub fn change_link(&self, link: &LinkId, change: LinkChange) -> Result<()> {
        self.0.execute(change.request(0, link.index)).doing(|| match change {
            LinkChange::UP => format!("bring link {link} up"),
            LinkChange::DOWN => format!("take link {link} down"),
            _ => format!("change the settings of link {link}"),
        })
    }

    /// Makes a bridge filter by VLAN.
    pub fn filter_vlans(&self, bridge: &LinkId) -> Result<()> {
        let mut request = about_link(RTM_NEWLINK, bridge.index);
        LinkKind::Bridge { filters_vlans: true }.encode(None, &mut request);
        self.0.execute(request).doing(|| format!("turn on VLAN filtering on bridge {bridge}"))
    }

    /// Deletes links, of which any may be gone already. A veth takes its other end with it.
    ///
    /// The kernel pauses for tens of milliseconds per request, however many links it removes, so this makes one.
    pub fn delete_links(&self, links: &[LinkId]) -> Result<()> {
        let Some(first) = links.first() else { return Ok(()) };
        let mut request = about_link(RTM_DELLINK, first.index);
        if links.len() > 1 {
            let group = DOOMED_GROUPS | first.index;
            for link in links {
                let mut join = about_link(RTM_NEWLINK, link.index);
                join.u32(IFLA_GROUP, group);
                self.0.execute(join).or_missing().doing(|| format!("delete link {link}"))?;
            }
            request = about_link(RTM_DELLINK, 0);
            request.u32(IFLA_GROUP, group);
        }
        self.0.execute(request).or_missing().map(drop).doing(|| format!("delete link {first}"))
    }
}
