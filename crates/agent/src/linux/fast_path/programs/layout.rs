//! What the programs keep where.

use kernel::IpFamily;
use kernel::bpf::{Place, Register};

pub const R0: Register = Register(0);
/// For the second value of a calculation.
pub const R1: Register = Register(1);
pub const SKB: Register = Register(6);
pub const SCRATCH: Register = Register(7);
pub const SETTINGS: Register = Register(8);
/// The cache's own copy of the flow.
pub const KEPT: Register = Register(9);

/// Two addresses, and then two ports, as they are in a packet.
#[derive(Clone, Copy)]
pub struct Ends {
    pub whole: Place,
    pub addresses: Place,
    pub ports: Place,
}

impl Ends {
    pub const fn at(start: Place, family: IpFamily) -> Self {
        let addresses = start.part(0, if matches!(family, IpFamily::V4) { 8 } else { 32 });
        Self { whole: addresses.through(addresses.then(4)), addresses, ports: addresses.then(4) }
    }

    /// The source's address, and the destination's.
    pub const fn halves(self) -> [Place; 2] {
        let size = self.addresses.size / 2;
        [self.addresses.part(0, size), self.addresses.part(size, size)]
    }
}

/// What a flow is found by. With the link in it, no pod can use another's flow.
#[derive(Clone, Copy)]
pub struct Key {
    pub link: Place,
    pub protocol: Place,
    room: Place,
}

impl Key {
    const fn after(place: Place) -> Self {
        let (link, protocol) = (place.then(4), place.then(4).then(4));
        Self { link, protocol, room: protocol.then(40) }
    }

    pub const fn ends(self, family: IpFamily) -> Ends {
        Ends::at(self.room, family)
    }

    pub const fn whole(self, family: IpFamily) -> Place {
        self.link.through(self.ends(family).whole)
    }
}

/// `struct __sk_buff`.
pub mod skb {
    use super::{Place, SKB};

    pub const LENGTH: Place = Place::new(SKB, 0, 4);
    pub const PACKET_TYPE: Place = Place::new(SKB, 4, 4);
    pub const MARK: Place = Place::new(SKB, 8, 4);
    pub const ETHER_TYPE: Place = Place::new(SKB, 16, 4);
    pub const HAS_VLAN: Place = Place::new(SKB, 20, 4);
    pub const PRIORITY: Place = Place::new(SKB, 32, 4);
    pub const INPUT_LINK: Place = Place::new(SKB, 36, 4);
    pub const LINK: Place = Place::new(SKB, 40, 4);
    pub const SEGMENTS: Place = Place::new(SKB, 164, 4);
    pub const SEGMENT_SIZE: Place = Place::new(SKB, 176, 4);
}

/// What the agent tells the programs.
pub mod settings {
    use super::{Place, SETTINGS};

    /// The index of an array's first value.
    pub const ZERO: Place = Place::new(SETTINGS, 0, 4);
    /// Only flows of this generation are served. While it is 0, none is learned.
    pub const GENERATION: Place = ZERO.then(4);
    /// What the agent granted before this generation no longer holds.
    pub const OLDEST_GRANT: Place = GENERATION.then(4);
    /// The tunnel's link, or 0 if the programs are to leave its header to it. Then come its address, port and header.
    pub const TUNNEL: Place = OLDEST_GRANT.then(4);
    pub const ADDRESS: Place = TUNNEL.then(4);
    pub const PORT: Place = ADDRESS.then(2);
    pub const VXLAN_HEADER: Place = PORT.part(4, 8);
    pub const WHOLE: Place = ZERO.through(VXLAN_HEADER);
}

/// Each CPU's own memory. A packet goes from ingress to egress on one CPU, so a note waits here.
pub mod scratch {
    use super::{Key, Place, SCRATCH, flow};

    pub const SERVED: Place = Place::new(SCRATCH, 0, 8);
    /// The length of the packet, or of each that it will be cut into.
    pub const SIZE: Place = SERVED.then(4);
    /// A [`Stage`](super::Stage).
    pub const STAGE: Place = SIZE.then(4);
    /// The packet's headers: the tunnel's if it has any, and then from Ethernet to 16 bytes of TCP or UDP.
    pub const OUTER: Place = STAGE.then(50);
    pub const ETHERNET: Place = OUTER.then(14);
    pub const NETWORK: Place = ETHERNET.then(56);
    /// The start of the noted packet's IP header, with its length and identification.
    pub const NOTED: Place = NETWORK.then(6);
    /// The key of a counter or of a range.
    pub const SPARE_KEY: Place = NOTED.part(8, 24);
    /// When the packet arrived. A request is this and the key, and with 0 here it tells of a reset.
    pub const NOW: Place = SPARE_KEY.then(8);
    pub const KEY: Key = Key::after(NOW);
    /// That of the other direction.
    pub const REVERSE: Key = Key::after(KEY.room);
    /// The flow that is being served or learned.
    pub const FLOW: Place = REVERSE.room.then(0);
    pub const WHOLE: Place = SERVED.through(flow::whole(kernel::IpFamily::V6));
}

/// What the kernel's path did to a flow's packet.
pub mod flow {
    use super::{Ends, IpFamily, Place, scratch};

    /// Random, to tell one entry from the next in its place.
    pub const STAMP: Place = scratch::FLOW.then(4);
    pub const GENERATION: Place = STAMP.then(4);
    pub const EXPIRY: Place = GENERATION.then(8);
    /// The size of the packet. No larger one is served, which stands in for every MTU on the way.
    pub const LARGEST: Place = EXPIRY.then(4);
    /// Its version and DSCP, and its TTL. A packet with others takes the kernel's path.
    pub const CLASS: Place = LARGEST.then(2);
    pub const HOPS: Place = CLASS.then(1);
    /// A [`Way`](super::Way).
    pub const WAY: Place = HOPS.then(1);
    pub const LINK: Place = WAY.then(4);
    pub const PRIORITY: Place = LINK.then(4);
    /// What translation adds to checksums. The agent gives these, and the [`ends`].
    pub const ADDRESS_SUM: Place = PRIORITY.then(4);
    pub const PORT_SUM: Place = ADDRESS_SUM.then(4);
    pub const IS_TRANSLATED: Place = PORT_SUM.then(2);
    /// The identification of the next outer header.
    pub const NEXT_ID: Place = IS_TRANSLATED.then(2);
    /// The node from which its packets may come through the tunnel, once that is known.
    pub const PEER: Place = NEXT_ID.then(4);
    pub const OUTER: Place = PEER.then(50);
    pub const ETHERNET: Place = OUTER.then(14);

    /// As they are after translation.
    pub const fn ends(family: IpFamily) -> Ends {
        Ends::at(ETHERNET.then(0), family)
    }

    pub const fn whole(family: IpFamily) -> Place {
        STAMP.through(ends(family).whole)
    }
}

/// How a flow's packets leave.
#[derive(Clone, Copy)]
pub enum Way {
    /// By the kernel's path, since the agent has not granted the request.
    Requested,
    /// The same, until one has been learned from.
    Granted,
    /// Straight to the other end of a pod's veth.
    Pod,
    Link,
    /// By a link, in the tunnel's header.
    Encapsulated,
}

/// How far the noted packet has come. 0 is for no note.
#[derive(Clone, Copy)]
pub enum Stage {
    Arrived = 1,
    InTunnel = 3,
    /// It has arrived, and ends a connection.
    Closing = 5,
}

impl Stage {
    pub fn of(self, family: IpFamily) -> usize {
        self as usize + family.pick(0, 1)
    }
}
