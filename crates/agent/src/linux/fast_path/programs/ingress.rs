//! Serving a packet from the cache, or else noting it.

use kernel::IpFamily;
use kernel::bpf::Condition::{Exceeds, HasAnyOf, Is, IsBelow, IsNot};
use kernel::bpf::Operand::{self, Address};
use kernel::bpf::Operation::{Add, And, Or, ShiftLeft, ShiftRight, Subtract, Xor};
use kernel::bpf::{Assembler, Helper, Label, Map, Place};

use super::layout::{KEPT, R0, R1, SKB, Stage, Way, flow, scratch, settings, skb};
use super::packet::{self, ACK, FIN, Headers, RST, SYN, TCP, UDP, UDP_BYTES, on_wire};
use super::{Maps, request};
use crate::linux::fast_path::cache::LONGEST_IDLE;

const BPF_F_RECOMPUTE_CSUM: usize = 1;
const BPF_F_PSEUDO_HDR: usize = 1 << 4;
/// For UDP, in which 0 means that there is no checksum.
const BPF_F_MARK_MANGLED_0: usize = 1 << 5;
const BPF_ADJ_ROOM_MAC: usize = 1;
const BPF_F_ADJ_ROOM_FIXED_GSO: usize = 1;
/// In IPv4, UDP, and an Ethernet header of 14 bytes.
const BPF_F_ADJ_ROOM_ENCAP: usize = 1 << 1 | 1 << 4 | 1 << 6 | 14 << 56;
/// Before Linux 6.3 this is refused, and the tunnel's link takes the header off.
const BPF_F_ADJ_ROOM_DECAP_L3_IPV6: usize = 1 << 8;
const CONGESTED: usize = 3;
const ECT_0: usize = 2;

pub fn program(maps: &Maps, requests: &Map, is_for_uplink: bool) -> Assembler {
    super::program(|code, go_on| {
        super::open_maps(code, maps, go_on);
        code.store(scratch::STAGE, 0);
        // It is someone else's business, another host's, or a VLAN's.
        code.set(R0, skb::MARK).apply(R0, Or, skb::PACKET_TYPE).apply(R0, Or, skb::HAS_VLAN);
        code.jump_if(R0, IsNot, 0, go_on);
        if is_for_uplink {
            let is_plain = code.label();
            code.jump_if(settings::TUNNEL, Is, 0, is_plain);
            let outer = packet::read_outer(code, is_plain);
            packet::for_families(code, maps, scratch::ETHERNET.part(12, 2), |code, inner, own| {
                serve_encapsulated(code, outer, inner, &own.flows, go_on);
            });
            code.jump(go_on);
            code.place(is_plain);
        }
        packet::for_families(code, maps, skb::ETHER_TYPE, |code, headers, own| {
            let [is_edge, is_unknown, is_stale] = [(); 3].map(|()| code.label());
            headers.read(code, 0, go_on);
            make_key(code, headers, skb::LINK, is_edge);
            find(code, headers, &own.flows, is_unknown);
            code.jump_if(flow::WAY, Is, Way::Requested as usize, go_on);
            require_fit(code, headers, 0, is_stale);
            rewrite(code, headers);
            send(code, headers);

            code.place(is_stale);
            note(code, headers);
            code.jump(go_on);
            code.place(is_edge);
            open_or_close(code, headers, &own.flows);
            code.jump(go_on);
            code.place(is_unknown);
            request::count(code, headers, (maps, own), requests, go_on);
        });
    })
}

/// `is_edge` is for a segment that opens or closes a connection, or has odd flags.
fn make_key(code: &mut Assembler, headers: Headers, link: Place, is_edge: Label) {
    code.store(scratch::KEY.link, link).store(scratch::KEY.protocol, headers.protocol);
    code.copy(scratch::KEY.ends(headers.family).whole, headers.ends.whole);
    code.when(headers.protocol, Is, TCP, |code| {
        code.set(R0, headers.tcp_flags()).apply(R0, And, FIN | SYN | RST | ACK).jump_if(R0, IsNot, ACK, is_edge);
    });
}

/// Conntrack sees each such segment, and the next one in both directions.
fn open_or_close(code: &mut Assembler, headers: Headers, flows: &Map) {
    let key = [flows.into(), Address(scratch::KEY.whole(headers.family))];
    code.call(Helper::MapLookupElem, &key);
    code.when(R0, IsNot, 0, |code| {
        packet::expire(code, R0);
        // The grant was for the last connection between these ports.
        code.when(headers.tcp_flags(), HasAnyOf, SYN, |code| code.call(Helper::MapDeleteElem, &key));
    });
    code.when(headers.tcp_flags(), HasAnyOf, FIN | RST, |code| {
        code.store(scratch::STAGE, Stage::Closing.of(headers.family));
    });
}

/// Copies the key's flow to the scratch space, unless its request or grant has lapsed.
fn find(code: &mut Assembler, Headers { family, .. }: Headers, flows: &Map, otherwise: Label) {
    let look_up = |code: &mut Assembler| {
        code.call(Helper::MapLookupElem, &[flows.into(), Address(scratch::KEY.whole(family))]);
        code.jump_if(R0, Is, 0, otherwise);
    };
    look_up(code);
    code.copy(flow::whole(family), flow::whole(family).moved(scratch::FLOW, R0));
    // The kernel reuses the memory of an evicted entry at once, so the copy could be part of another flow.
    look_up(code);
    code.set(KEPT, R0).jump_if(flow::STAMP.moved(scratch::FLOW, KEPT), IsNot, flow::STAMP, otherwise);
    code.jump_if(flow::GENERATION, IsBelow, settings::OLDEST_GRANT, otherwise);
    code.call(Helper::KtimeGetCoarseNs, &[]);
    code.store(scratch::NOW, R0).set(R1, flow::EXPIRY).apply(R1, Add, LONGEST_IDLE.as_nanos() as usize);
    code.jump_if(R0, Exceeds, R1, otherwise);
}

/// Goes on if the flow is fresh, and was learned from a packet like this one. `offset` is where its headers start.
fn require_fit(code: &mut Assembler, headers: Headers, offset: usize, otherwise: Label) {
    measure(code, headers, offset);
    code.jump_if(scratch::SIZE, Exceeds, flow::LARGEST, otherwise);
    code.jump_if(scratch::NOW, Exceeds, flow::EXPIRY, otherwise);
    code.jump_if(flow::GENERATION, IsNot, settings::GENERATION, otherwise);
    code.jump_if(headers.hops, IsNot, flow::HOPS, otherwise);
    headers.load_class(code);
    code.jump_if(R0, IsNot, flow::CLASS, otherwise);
}

fn measure(code: &mut Assembler, headers: Headers, offset: usize) {
    code.set(R0, skb::LENGTH).apply(R0, Subtract, offset + headers.ethernet.size);
    code.when(skb::SEGMENT_SIZE, IsNot, 0, |code| {
        code.set(R0, UDP_BYTES);
        code.when(headers.protocol, Is, TCP, |code| {
            code.set(R0, headers.transport.part(12, 1)).apply(R0, ShiftRight, 4).apply(R0, ShiftLeft, 2);
        });
        code.apply(R0, Add, skb::SEGMENT_SIZE).apply(R0, Add, headers.ip.size);
    });
    code.store(scratch::SIZE, R0);
}

/// Leaves what `egress` needs to know the packet again, and the part of its flow that is known by now.
fn note(code: &mut Assembler, headers: Headers) {
    code.copy(scratch::NOTED, headers.ip.part(0, scratch::NOTED.size));
    headers.load_class(code);
    code.store(flow::CLASS, R0).store(flow::HOPS, headers.hops).store(flow::LARGEST, scratch::SIZE);
    code.store(flow::GENERATION, settings::GENERATION).store(scratch::STAGE, Stage::Arrived.of(headers.family));
}

/// Such a flow is learned behind the tunnel's link, which is also where a packet goes that is not served here.
fn serve_encapsulated(code: &mut Assembler, outer: Headers, inner: Headers, flows: &Map, go_on: Label) {
    let [source, destination] = outer.ends.halves();
    code.jump_if(destination, IsNot, settings::ADDRESS, go_on);
    outer.load_sum(code);
    code.jump_if(R0, IsNot, 0xffff, go_on);
    inner.read(code, scratch::OUTER.size, go_on);
    // The kernel passes on what the outer header says of congestion.
    outer.load_ecn(code, R0);
    inner.load_ecn(code, R1);
    code.when(R0, IsNot, 0, |code| code.jump_if(R0, IsNot, R1, go_on));
    // Only the outer checksum would protect this datagram.
    code.when(inner.protocol, Is, UDP, |code| code.jump_if(inner.udp_checksum(), Is, 0, go_on));
    make_key(code, inner, settings::TUNNEL, go_on);
    find(code, inner, flows, go_on);
    code.jump_if(flow::WAY, IsNot, Way::Pod as usize, go_on);
    require_fit(code, inner, scratch::OUTER.size, go_on);

    // The sender must be the node that the kernel sends the answers to.
    code.jump_if(source, Is, 0, go_on);
    code.when(source, IsNot, flow::PEER, |code| {
        inner.find_reverse(code, flows, flow::LINK, flow::ends(inner.family));
        code.jump_if(R0, Is, 0, go_on);
        code.jump_if(flow::WAY.moved(scratch::FLOW, R0), IsNot, Way::Encapsulated as usize, go_on);
        let [_, peer] = Headers::outer(flow::OUTER).ends.halves();
        code.jump_if(peer.moved(scratch::FLOW, R0), IsNot, source, go_on);
        code.store(flow::PEER.moved(scratch::FLOW, KEPT), source);
    });
    let flags = BPF_F_ADJ_ROOM_FIXED_GSO | inner.family.pick(0, BPF_F_ADJ_ROOM_DECAP_L3_IPV6);
    adjust_room(code, scratch::OUTER.size.wrapping_neg(), flags);
    code.jump_if(R0, IsNot, 0, go_on);
    rewrite(code, inner);
    redirect(code, Helper::RedirectPeer, flow::LINK);
}

/// Does what routing and translation would. Checksums are adjusted, so a wrong one stays wrong.
fn rewrite(code: &mut Assembler, headers: Headers) {
    let in_packet = |place: Place| place.offset - headers.ethernet.offset;
    let store = |code: &mut Assembler, place: Place, flags: usize| {
        let arguments = [SKB.into(), in_packet(place).into(), Address(place), place.size.into(), flags.into()];
        code.call(Helper::SkbStoreBytes, &arguments);
    };
    code.set(R0, scratch::SERVED).apply(R0, Add, 1).store(scratch::SERVED, R0);
    code.copy(headers.ethernet, flow::ETHERNET);
    code.set(R0, headers.hops).apply(R0, Subtract, 1).store(headers.hops, R0);
    code.when(flow::IS_TRANSLATED, IsNot, 0, |code| {
        for (protocol, offset, flags) in [(TCP, 16, 0), (UDP, 6, BPF_F_MARK_MANGLED_0)] {
            let checksum = Operand::from(in_packet(headers.transport) + offset);
            code.when(headers.protocol, Is, protocol, |code| {
                for (sum, flags) in [(flow::ADDRESS_SUM, flags | BPF_F_PSEUDO_HDR), (flow::PORT_SUM, flags)] {
                    code.call(Helper::L4CsumReplace, &[SKB.into(), checksum, 0.into(), sum.into(), flags.into()]);
                }
            });
        }
        code.copy(headers.ends.whole, flow::ends(headers.family).whole);
        store(code, headers.ends.ports, 0);
    });
    if headers.family == IpFamily::V4 {
        let (checksum, one_hop_less) = (headers.ip.part(10, 2), on_wire(!0x0100));
        code.set(R0, checksum).apply(R0, Xor, 0xffff).apply(R0, Add, flow::ADDRESS_SUM).apply(R0, Add, one_hop_less);
        packet::fold(code);
        code.apply(R0, Xor, 0xffff).store(checksum, R0);
        store(code, headers.ethernet.through(headers.ip), 0);
    } else {
        store(code, headers.ethernet, 0);
        // A card may have added up the whole packet, and no header checksum makes up for this change.
        store(code, headers.ip, BPF_F_RECOMPUTE_CSUM);
    }
}

fn send(code: &mut Assembler, headers: Headers) {
    code.when(flow::WAY, Is, Way::Pod as usize, |code| redirect(code, Helper::RedirectPeer, flow::LINK));
    code.store(skb::PRIORITY, flow::PRIORITY);
    code.when(flow::WAY, Is, Way::Encapsulated as usize, |code| {
        let by_tunnel = code.label();
        encapsulate(code, headers, by_tunnel);
        redirect(code, Helper::Redirect, flow::LINK);
        code.place(by_tunnel);
        redirect(code, Helper::Redirect, settings::TUNNEL);
    });
    redirect(code, Helper::Redirect, flow::LINK);
}

/// The kernel refuses this for some packets, such as those of a pod's own tunnel.
fn encapsulate(code: &mut Assembler, inner: Headers, otherwise: Label) {
    let outer = Headers::outer(flow::OUTER);
    code.jump_if(skb::LENGTH, Exceeds, usize::from(u16::MAX) - flow::OUTER.size, otherwise);
    // Each segment gets the next number, and a receiver merges only packets whose numbers follow each other.
    code.set(R0, skb::SEGMENTS).when(R0, Is, 0, |code| _ = code.set(R0, 1));
    code.apply(R0, Add, flow::NEXT_ID).store(flow::NEXT_ID.moved(scratch::FLOW, KEPT), R0);
    adjust_room(code, flow::OUTER.size, BPF_F_ADJ_ROOM_FIXED_GSO | BPF_F_ADJ_ROOM_ENCAP);
    code.jump_if(R0, IsNot, 0, otherwise);

    code.set(R0, flow::NEXT_ID).to_network_order(R0).store(outer.ip.part(4, 2), R0);
    for (header, length) in [(outer.ip, outer.ip.part(2, 2)), (outer.transport, outer.transport.part(4, 2))] {
        code.set(R0, skb::LENGTH).apply(R0, Subtract, header.offset - flow::OUTER.offset);
        code.to_network_order(R0).store(length, R0);
    }
    let (class, checksum) = (outer.ip.part(1, 1), outer.ip.part(10, 2));
    inner.load_ecn(code, R1);
    code.when(R1, Is, CONGESTED, |code| _ = code.set(R1, ECT_0));
    code.set(R0, class).apply(R0, And, 0xfc).apply(R0, Or, R1).store(class, R0);
    code.store(outer.udp_checksum(), 0).store(checksum, 0);
    outer.load_sum(code);
    code.apply(R0, Xor, 0xffff).store(checksum, R0);
    let headers = flow::OUTER.through(flow::ETHERNET);
    code.call(Helper::SkbStoreBytes, &[SKB.into(), 0.into(), Address(headers), headers.size.into(), 0.into()]);
}

fn adjust_room(code: &mut Assembler, bytes: usize, flags: usize) {
    code.call(Helper::SkbAdjustRoom, &[SKB.into(), bytes.into(), BPF_ADJ_ROOM_MAC.into(), flags.into()]);
}

fn redirect(code: &mut Assembler, helper: Helper, link: Place) {
    code.call(helper, &[link.into(), 0.into()]);
    code.exit();
}
