//! Reading a packet's headers.

use kernel::bpf::Condition::{HasAnyOf, Is, IsNot};
use kernel::bpf::Operand::Address;
use kernel::bpf::Operation::{Add, And, ShiftRight};
use kernel::bpf::{Assembler, Helper, Label, Map, Place, Register};
use kernel::{IpFamily, Protocol};

use super::layout::{Ends, R0, R1, SKB, flow, scratch, settings};
use super::{FamilyMaps, Maps};

pub const TCP: usize = Protocol::Tcp as usize;
pub const UDP: usize = Protocol::Udp as usize;
pub const FIN: usize = 0x01;
pub const SYN: usize = 0x02;
pub const RST: usize = 0x04;
pub const ACK: usize = 0x10;
pub const UDP_BYTES: usize = 8;
const IPV4_WITHOUT_OPTIONS: usize = 0x45;

/// Two bytes, as a load from a packet gives them.
pub const fn on_wire(value: u16) -> usize {
    value.to_be() as usize
}

pub fn ether_type(family: IpFamily) -> usize {
    on_wire(family.pick(0x0800, 0x86dd))
}

/// A copy of a packet's headers.
#[derive(Clone, Copy)]
pub struct Headers {
    pub family: IpFamily,
    pub ethernet: Place,
    pub ip: Place,
    pub protocol: Place,
    pub hops: Place,
    pub ends: Ends,
    /// The first 16 bytes.
    pub transport: Place,
}

impl Headers {
    /// The pod's own.
    pub fn inner(family: IpFamily) -> Self {
        Self::at(scratch::ETHERNET, family)
    }

    /// The tunnel's. Their `transport` is UDP's header, and then VXLAN's.
    pub fn outer(place: Place) -> Self {
        Self::at(place.part(0, 14), IpFamily::V4)
    }

    fn at(ethernet: Place, family: IpFamily) -> Self {
        let ip = ethernet.then(family.pick(20, 40));
        let (protocol, hops) = (ip.part(family.pick(9, 6), 1), ip.part(family.pick(8, 7), 1));
        let ends = Ends::at(ip.part(family.pick(12, 8), 0), family);
        Self { family, ethernet, ip, protocol, hops, ends, transport: ip.then(16) }
    }

    pub fn ether_type(self) -> Place {
        self.ethernet.part(12, 2)
    }

    pub fn tcp_flags(self) -> Place {
        self.transport.part(13, 1)
    }

    pub fn udp_checksum(self) -> Place {
        self.transport.part(6, 2)
    }

    /// Copies them from a packet in which they start at `offset`, if it is a whole packet of TCP or UDP.
    pub fn read(self, code: &mut Assembler, offset: usize, otherwise: Label) {
        let whole = self.ethernet.through(self.transport);
        load(code, offset, whole);
        // A short datagram. The helper has left zeros in the rest.
        code.when(R0, IsNot, 0, |code| {
            load(code, offset, self.ethernet.through(self.ip.then(UDP_BYTES)));
            code.jump_if(R0, IsNot, 0, otherwise);
        });
        self.require_plain(code, otherwise);
        code.when(self.protocol, IsNot, TCP, |code| code.jump_if(self.protocol, IsNot, UDP, otherwise));
    }

    fn require_plain(self, code: &mut Assembler, otherwise: Label) {
        if self.family == IpFamily::V4 {
            code.jump_if(self.ip.part(0, 1), IsNot, IPV4_WITHOUT_OPTIONS, otherwise);
            code.jump_if(self.ip.part(6, 2), HasAnyOf, on_wire(0x3fff), otherwise);
        }
    }

    /// The version and DSCP, without ECN or a flow label.
    pub fn load_class(self, code: &mut Assembler) {
        code.set(R0, self.ip.part(0, 2)).apply(R0, And, on_wire(self.family.pick(0xfffc, 0xffc0)));
    }

    pub fn load_ecn(self, code: &mut Assembler, register: Register) {
        code.set(register, self.ip.part(1, 1)).apply(register, ShiftRight, self.family.pick(0, 4));
        code.apply(register, And, 3);
    }

    /// Adds up an IPv4 header.
    pub fn load_sum(self, code: &mut Assembler) {
        code.set(R0, 0);
        for offset in (0..self.ip.size).step_by(4) {
            code.apply(R0, Add, self.ip.part(offset, 4));
        }
        fold(code);
    }

    /// Looks up the flow whose packets arrive by `link`, and answer those with these `ends`.
    pub fn find_reverse(self, code: &mut Assembler, flows: &Map, link: Place, ends: Ends) {
        code.store(scratch::REVERSE.link, link).store(scratch::REVERSE.protocol, self.protocol);
        reverse(code, scratch::REVERSE.ends(self.family), ends);
        code.call(Helper::MapLookupElem, &[flows.into(), Address(scratch::REVERSE.whole(self.family))]);
    }
}

/// Copies the outer headers and the inner Ethernet header, if the packet is of our tunnel.
pub fn read_outer(code: &mut Assembler, otherwise: Label) -> Headers {
    let outer = Headers::outer(scratch::OUTER);
    load(code, 0, scratch::OUTER.through(scratch::ETHERNET));
    code.jump_if(R0, IsNot, 0, otherwise);
    code.jump_if(outer.protocol, IsNot, UDP, otherwise);
    code.jump_if(outer.transport.part(2, 2), IsNot, settings::PORT, otherwise);
    code.jump_if(outer.transport.part(UDP_BYTES, 8), IsNot, settings::VXLAN_HEADER, otherwise);
    code.jump_if(outer.ether_type(), IsNot, ether_type(IpFamily::V4), otherwise);
    outer.require_plain(code, otherwise);
    outer
}

/// Has the next packet of the flow that a register points at take the kernel's path.
pub fn expire(code: &mut Assembler, found: Register) {
    code.store(flow::LARGEST.moved(scratch::FLOW, found), 0);
}

fn reverse(code: &mut Assembler, to: Ends, from: Ends) {
    for (to, from) in [(to.addresses, from.addresses), (to.ports, from.ports)] {
        let half = to.size / 2;
        code.copy(to.part(0, half), from.part(half, half));
        code.copy(to.part(half, half), from.part(0, half));
    }
}

/// Turns a sum of up to 40 bits into one of 16, as the Internet checksum does.
pub fn fold(code: &mut Assembler) {
    for _ in 0..3 {
        code.set(R1, R0).apply(R1, ShiftRight, 16).apply(R0, And, 0xffff).apply(R0, Add, R1);
    }
}

/// Writes the steps for each family, to be taken by a packet whose `ether_type` is that family's.
pub fn for_families(
    code: &mut Assembler,
    maps: &Maps,
    of_packet: Place,
    mut steps: impl FnMut(&mut Assembler, Headers, &FamilyMaps),
) {
    for own in &maps.families {
        code.when(of_packet, Is, ether_type(own.family), |code| steps(code, Headers::inner(own.family), own));
    }
}

fn load(code: &mut Assembler, offset: usize, to: Place) {
    code.call(Helper::SkbLoadBytes, &[SKB.into(), offset.into(), Address(to), to.size.into()]);
}
