//! Asking the agent about a flow, once it has had enough packets to repay the agent's work.

use kernel::bpf::Condition::{HasAnyOf, Is, IsBelow, IsNot};
use kernel::bpf::Operand::Address;
use kernel::bpf::Operation::{Add, And, Multiply, ShiftRight, Xor};
use kernel::bpf::{Assembler, Helper, Label, Map, Place};

use super::layout::{KEPT, R0, Way, flow, scratch, settings};
use super::packet::Headers;
use super::{FamilyMaps, Maps};

const PACKETS: usize = 16;
/// Flows share counters. Each has a digest of the flow that it counts for, and the count.
pub const COUNTER: Place = Place::new(KEPT, 0, 8);
pub const COUNTER_BITS: usize = 15;
/// Knuth's multiplier, which spreads neighbouring ports over the counters.
const SPREAD: usize = 0x9e37_79b1;

pub fn count(code: &mut Assembler, headers: Headers, (maps, own): (&Maps, &FamilyMaps), requests: &Map, go_on: Label) {
    let (index, digest) = (scratch::SPARE_KEY.part(0, 4), scratch::SPARE_KEY.part(4, 4));
    let (holder, count) = (COUNTER.part(0, 4), COUNTER.part(4, 4));
    let [source, destination] = headers.ends.halves();
    code.set(R0, headers.ends.ports).apply(R0, Xor, source.part(source.size - 4, 4));
    code.apply(R0, Add, destination.part(destination.size - 4, 4)).store(digest, R0);
    code.apply(R0, Multiply, SPREAD).apply(R0, ShiftRight, 32 - COUNTER_BITS).apply(R0, And, (1 << COUNTER_BITS) - 1);
    code.store(index, R0).call(Helper::MapLookupElem, &[(&maps.counters).into(), Address(index)]);
    code.jump_if(R0, Is, 0, go_on);
    code.set(KEPT, R0).when(holder, IsNot, digest, |code| {
        // One packet in eight takes a counter over, so that flows which share one each get their turn.
        code.when(count, IsNot, 0, |code| {
            code.call(Helper::GetPrandomU32, &[]);
            code.jump_if(R0, HasAnyOf, 7, go_on);
        });
        code.store(holder, digest).store(count, 0);
    });
    code.set(R0, count).apply(R0, Add, 1).store(count, R0).jump_if(R0, IsBelow, PACKETS, go_on);
    code.store(count, 0);

    for end in [source, destination] {
        let (length, address) = (scratch::SPARE_KEY.part(0, 4), scratch::SPARE_KEY.part(4, end.size));
        code.store(length, 8 * end.size).copy(address, end);
        code.call(Helper::MapLookupElem, &[(&own.ranges).into(), Address(length.through(address))]);
        code.jump_if(R0, Is, 0, go_on);
    }
    let key = scratch::KEY.whole(headers.family);
    code.call(Helper::KtimeGetCoarseNs, &[]);
    code.store(scratch::NOW, R0).store(flow::EXPIRY, R0).store(flow::GENERATION, settings::OLDEST_GRANT);
    // The agent only replaces this, so a handshake that deletes it meanwhile voids the answer.
    code.store(flow::WAY, Way::Requested as usize).store(flow::STAMP, R0);
    let entry = Address(flow::whole(headers.family));
    code.call(Helper::MapUpdateElem, &[(&own.flows).into(), Address(key), entry, 0.into()]);
    send(code, headers, requests);
    // The agent is behind, and the flow may ask again.
    code.when(R0, IsNot, 0, |code| code.call(Helper::MapDeleteElem, &[(&own.flows).into(), Address(key)]));
    code.jump(go_on);
}

pub fn send(code: &mut Assembler, headers: Headers, requests: &Map) {
    let request = scratch::NOW.through(scratch::KEY.whole(headers.family));
    code.call(Helper::RingbufOutput, &[requests.into(), Address(request), request.size.into(), 0.into()]);
}
