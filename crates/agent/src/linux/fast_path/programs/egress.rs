//! Learning a flow's way from a packet that the kernel has let pass.

use kernel::bpf::Condition::{HasAnyOf, Is, IsNot};
use kernel::bpf::Operand::Address;
use kernel::bpf::Operation::{Add, Subtract};
use kernel::bpf::{Assembler, Helper, Label, Map};

use super::layout::{KEPT, R0, R1, Stage, Way, flow, scratch, settings, skb};
use super::packet::{self, Headers, RST};
use super::{FamilyMaps, Maps, request};
use crate::linux::fast_path::cache::LIFETIME;
use crate::linux::fast_path::links::Role;

const BPF_EXIST: usize = 2;

pub fn program(maps: &Maps, requests: &Map, role: Role) -> Assembler {
    super::program(|code, go_on| {
        super::open_maps(code, maps, go_on);
        code.set(R1, scratch::STAGE).jump_if(R1, Is, 0, go_on);
        code.store(scratch::STAGE, 0);
        for FamilyMaps { family, flows, .. } in &maps.families {
            let headers = Headers::inner(*family);
            let mut at = |stage: Stage, steps: &dyn Fn(&mut Assembler)| {
                code.when(R1, Is, stage.of(*family), |code| {
                    steps(code);
                    code.jump(go_on);
                });
            };
            at(Stage::Closing, &|code| close(code, headers, flows, requests, go_on));
            at(Stage::Arrived, &|code| learn(code, headers, flows, role, go_on));
            if role == Role::Uplink {
                at(Stage::InTunnel, &|code| learn_outer(code, headers, flows, go_on));
            }
        }
    })
}

/// Conntrack must see the answer too, or it would time a half-closed connection wrongly. And it cannot tell whether a
/// reset is in its place, so the agent is told of one.
fn close(code: &mut Assembler, headers: Headers, flows: &Map, requests: &Map, go_on: Label) {
    let key = scratch::KEY.whole(headers.family);
    headers.read(code, 0, go_on);
    headers.find_reverse(code, flows, skb::LINK, headers.ends);
    code.set(KEPT, 0).when(R0, IsNot, 0, |code| {
        packet::expire(code, R0);
        code.set(KEPT, 1);
    });
    code.when(headers.tcp_flags(), HasAnyOf, RST, |code| {
        code.call(Helper::MapLookupElem, &[flows.into(), Address(key)]);
        code.when(R0, Is, 0, |code| code.jump_if(KEPT, Is, 0, go_on));
        code.store(scratch::NOW, 0);
        request::send(code, headers, requests);
    });
}

fn learn(code: &mut Assembler, headers: Headers, flows: &Map, role: Role, go_on: Label) {
    code.jump_if(skb::INPUT_LINK, IsNot, scratch::KEY.link, go_on);
    code.jump_if(flow::GENERATION, Is, 0, go_on);
    code.jump_if(skb::ETHER_TYPE, IsNot, packet::ether_type(headers.family), go_on);
    let has_other_ends = code.label();
    headers.read(code, 0, go_on);
    require_noted(code, headers, go_on);
    code.jump_unless_alike(headers.ends.whole, flow::ends(headers.family).whole, has_other_ends);
    code.copy(flow::ETHERNET, headers.ethernet);
    code.set(R0, scratch::NOW).apply(R0, Add, LIFETIME.as_nanos() as usize).store(flow::EXPIRY, R0);
    code.store(flow::PEER, 0);
    keep(code, headers, flows, if role == Role::Pod { Way::Pod } else { Way::Link });
    if role == Role::Tunnel {
        code.store(scratch::STAGE, Stage::InTunnel.of(headers.family));
    }
    code.jump(go_on);

    // Conntrack has refused this packet, or has another entry for the flow by now. The agent must look again.
    code.place(has_other_ends);
    code.call(Helper::MapDeleteElem, &[flows.into(), Address(scratch::KEY.whole(headers.family))]);
}

/// If the noted packet comes out of the tunnel whole and in clear, its flow can skip the tunnel's link too.
fn learn_outer(code: &mut Assembler, inner: Headers, flows: &Map, go_on: Label) {
    code.jump_if(settings::TUNNEL, IsNot, flow::LINK, go_on);
    packet::read_outer(code, go_on);
    inner.read(code, scratch::OUTER.size, go_on);
    require_noted(code, inner, go_on);
    code.jump_unless_alike(inner.ends.whole, flow::ends(inner.family).whole, go_on);
    code.copy(flow::OUTER, scratch::OUTER);
    keep(code, inner, flows, Way::Encapsulated);
}

/// Goes on if this is the noted packet, and nobody has given it a mark, a DSCP or a TTL that `ingress` would not.
fn require_noted(code: &mut Assembler, headers: Headers, otherwise: Label) {
    code.jump_if(skb::MARK, IsNot, 0, otherwise);
    code.jump_if(headers.protocol, IsNot, scratch::KEY.protocol, otherwise);
    code.jump_unless_alike(headers.ip.part(0, scratch::NOTED.size), scratch::NOTED, otherwise);
    code.set(R0, flow::HOPS).apply(R0, Subtract, 1).jump_if(R0, IsNot, headers.hops, otherwise);
}

fn keep(code: &mut Assembler, Headers { family, .. }: Headers, flows: &Map, way: Way) {
    code.call(Helper::GetPrandomU32, &[]);
    code.store(flow::STAMP, R0).store(flow::NEXT_ID, R0);
    code.store(flow::WAY, way as usize).store(flow::LINK, skb::LINK).store(flow::PRIORITY, skb::PRIORITY);
    let (key, value) = (Address(scratch::KEY.whole(family)), Address(flow::whole(family)));
    code.call(Helper::MapUpdateElem, &[flows.into(), key, value, BPF_EXIST.into()]);
}
