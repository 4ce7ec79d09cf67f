//! Making links.

use libc::{
    IFLA_ADDRESS, IFLA_IFNAME, IFLA_INFO_DATA, IFLA_INFO_KIND, IFLA_LINK, IFLA_LINKINFO, IFLA_MTU, IFLA_NUM_RX_QUEUES,
    IFLA_NUM_TX_QUEUES, RTM_NEWLINK,
};

use super::Rtnl;
use super::link::{IFINFOMSG_BYTES, IFLA_BR_VLAN_FILTERING, IFLA_VARIANT, about_link, put_namespace};
use crate::error::{Attempt, Result};
use crate::netlink::{Message, flag};
use crate::{Link, LinkChange, LinkId, Mac, Namespace, Vxlan};

const VETH_INFO_PEER: u16 = 1;
const IFLA_MACVLAN_BC_QUEUE_LEN: u16 = 7;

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
    /// An encrypting tunnel, whose settings are [another family's](crate::wireguard).
    Wireguard,
    /// A link that leads nowhere.
    Dummy,
    /// A further Ethernet address on a parent link.
    Macvlan {
        /// The parent's index.
        parent: u32,
        /// The kernel's `MACVLAN_MODE_` number.
        mode: u32,
        /// How many broadcasts may wait, if not the kernel's choice.
        broadcast_queue: Option<u32>,
    },
    /// Further IP addresses on a parent link.
    Ipvlan {
        /// The parent's index.
        parent: u32,
        /// The kernel's `IPVLAN_MODE_` number.
        mode: u16,
    },
    /// One VLAN of a parent link.
    Vlan {
        /// The parent's index.
        parent: u32,
        /// The tag.
        id: u16,
    },
    /// A master whose ports use a routing table of their own.
    Vrf {
        /// That table.
        table: u32,
    },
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

impl LinkKind<'_> {
    fn name(&self) -> &'static str {
        match self {
            Self::Bridge { .. } => "bridge",
            Self::Ifb => "ifb",
            Self::Veth(_) => "veth",
            Self::Vxlan(_) => "vxlan",
            Self::Wireguard => "wireguard",
            Self::Dummy => "dummy",
            Self::Macvlan { .. } => "macvlan",
            Self::Ipvlan { .. } => "ipvlan",
            Self::Vlan { .. } => "vlan",
            Self::Vrf { .. } => "vrf",
        }
    }

    fn encode(&self, mtu: Option<u32>, request: &mut Message) {
        if let Self::Macvlan { parent, .. } | Self::Ipvlan { parent, .. } | Self::Vlan { parent, .. } = self {
            request.u32(IFLA_LINK, *parent);
        }
        if let Self::Veth(_) = self {
            put_one_queue(request);
        }
        request.nest(IFLA_LINKINFO, |info| {
            info.text(IFLA_INFO_KIND, self.name()).nest(IFLA_INFO_DATA, |data| match self {
                Self::Bridge { filters_vlans: true } => _ = data.u8(IFLA_BR_VLAN_FILTERING, 1),
                Self::Veth(peer) => peer.encode(mtu, data),
                Self::Vxlan(tunnel) => tunnel.encode(data),
                Self::Macvlan { mode, broadcast_queue, .. } => {
                    data.u32(IFLA_VARIANT, *mode);
                    if let Some(length) = broadcast_queue {
                        data.u32(IFLA_MACVLAN_BC_QUEUE_LEN, *length);
                    }
                }
                Self::Ipvlan { mode: variant, .. } | Self::Vlan { id: variant, .. } => {
                    data.bytes(IFLA_VARIANT, &variant.to_ne_bytes());
                }
                Self::Vrf { table } => _ = data.u32(IFLA_VARIANT, *table),
                Self::Bridge { .. } | Self::Ifb | Self::Wireguard | Self::Dummy => {}
            });
        });
    }
}

impl VethPeer<'_> {
    fn encode(&self, mtu: Option<u32>, data: &mut Message) {
        data.nest(VETH_INFO_PEER, |peer| {
            peer.raw(&[0; IFINFOMSG_BYTES]).text(IFLA_IFNAME, self.name).bytes(IFLA_ADDRESS, &self.mac.0);
            put_one_queue(peer);
            if let Some(mtu) = mtu {
                peer.u32(IFLA_MTU, mtu);
            }
            if let Some(namespace) = self.namespace {
                put_namespace(peer, namespace);
            }
        });
    }
}

/// Left to itself, the kernel gives a veth two queues for each CPU, and then takes all but one pair out of use again.
fn put_one_queue(link: &mut Message) {
    link.u32(IFLA_NUM_TX_QUEUES, 1).u32(IFLA_NUM_RX_QUEUES, 1);
}

impl Rtnl {
    /// Makes a link. It is an error if the name is taken.
    pub fn create_link(&self, link: &NewLink<'_>) -> Result<Link> {
        self.send_new_link(link, None).and_then(|()| self.existing_link(link.name))
    }

    /// Makes a link whose parent is here, in `namespace`. Kernels before 6.2 want its name free in both places.
    pub fn create_link_in(&self, link: &NewLink<'_>, namespace: &Namespace) -> Result<()> {
        self.send_new_link(link, Some(namespace))
    }

    fn send_new_link(&self, link: &NewLink<'_>, namespace: Option<&Namespace>) -> Result<()> {
        let mut request = link.settings.request(flag::CREATE | flag::EXCLUSIVE, 0);
        link.kind.encode(link.settings.mtu, request.text(IFLA_IFNAME, link.name));
        if let Some(namespace) = namespace {
            put_namespace(&mut request, namespace);
        }
        self.0.execute(request).doing(|| format!("create {} {:?}", link.kind.name(), link.name))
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

    /// Makes a bridge filter by VLAN.
    pub fn filter_vlans(&self, bridge: &LinkId) -> Result<()> {
        let mut request = about_link(RTM_NEWLINK, bridge.index);
        LinkKind::Bridge { filters_vlans: true }.encode(None, &mut request);
        self.0.execute(request).doing(|| format!("turn on VLAN filtering on bridge {bridge}"))
    }
}
