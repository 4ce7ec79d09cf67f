//! The BPF programs. `ingress` serves a packet from the cache, notes it, or has it counted for a `request`. `egress`
//! learns from the note.
//!
//! They copy headers in and out with helpers, and keep them in a map, not on the stack. That costs a few nanoseconds,
//! and is what lets every verifier since Linux 5.15 accept them without `CAP_PERFMON`.

mod egress;
mod ingress;
pub mod layout;
mod packet;
mod request;

use kernel::IpFamily;
use kernel::bpf::Condition::Is;
use kernel::bpf::{Assembler, Direction, Helper, Label, Map, MapKind, Operand, Program, Register};

use super::links::Role;
use layout::{R0, SCRATCH, SETTINGS, SKB, flow, scratch, settings};

/// How the names of our programs and maps start.
pub const PREFIX: &str = "podwire_";
/// One for each direction of a flow.
const CAPACITY: u32 = 24_576;
const MOST_RANGES: u32 = 1024;
/// `TC_ACT_UNSPEC`: the packet goes on as if we were not there.
const GO_ON: usize = u32::MAX as usize;

/// All but the ring buffer, whose reader owns it.
#[derive(Debug)]
pub struct Maps {
    pub settings: Map,
    pub scratch: Map,
    counters: Map,
    pub families: Vec<FamilyMaps>,
}

#[derive(Debug)]
pub struct FamilyMaps {
    pub family: IpFamily,
    pub flows: Map,
    /// Those of pods and Services. No request is made for a flow with an end elsewhere.
    pub ranges: Map,
}

impl Maps {
    pub fn create(families: &[IpFamily]) -> kernel::Result<Self> {
        let map =
            |name: &str, kind, key, value, count| Map::create(&format!("{PREFIX}{name}"), kind, key, value, count);
        let of_family = |&family: &IpFamily| {
            let (key, value) = (scratch::KEY.whole(family).size, flow::whole(family).size);
            let flows = map(family.pick("flows4", "flows6"), MapKind::LeastRecentlyUsed, key, value, CAPACITY)?;
            let ranges = map(family.pick("ranges4", "ranges6"), MapKind::Prefixes, family.pick(8, 20), 1, MOST_RANGES)?;
            Ok(FamilyMaps { family, flows, ranges })
        };
        Ok(Self {
            settings: map("config", MapKind::Array, 4, settings::WHOLE.size, 1)?,
            scratch: map("scratch", MapKind::PerCpuArray, 4, scratch::WHOLE.size, 1)?,
            counters: map("counts", MapKind::Array, 4, request::COUNTER.size, 1 << request::COUNTER_BITS)?,
            families: families.iter().map(of_family).collect::<kernel::Result<_>>()?,
        })
    }
}

#[derive(Debug)]
pub struct Programs {
    ingress: Program,
    /// It also takes the tunnel's header off.
    uplink_ingress: Program,
    egress: [Program; 3],
}

impl Programs {
    pub fn load(maps: &Maps, requests: &Map) -> kernel::Result<Self> {
        let load = |name, code| Program::load(&format!("{PREFIX}{name}"), code);
        let egress = |name, role| load(name, egress::program(maps, requests, role));
        Ok(Self {
            ingress: load("in", ingress::program(maps, requests, false))?,
            uplink_ingress: load("up_in", ingress::program(maps, requests, true))?,
            egress: [egress("pod_out", Role::Pod)?, egress("vx_out", Role::Tunnel)?, egress("up_out", Role::Uplink)?],
        })
    }

    pub fn get(&self, role: Role, direction: Direction) -> &Program {
        match (direction, role) {
            (Direction::Ingress, Role::Uplink) => &self.uplink_ingress,
            (Direction::Ingress, _) => &self.ingress,
            (Direction::Egress, _) => &self.egress[role as usize],
        }
    }

    pub fn ids(&self) -> Vec<u32> {
        [&self.ingress, &self.uplink_ingress].into_iter().chain(&self.egress).map(|program| program.id).collect()
    }
}

/// Frames a program. Its steps end by jumping to the label that they are given, or by leaving it.
fn program(steps: impl FnOnce(&mut Assembler, Label)) -> Assembler {
    let mut code = Assembler::default();
    let go_on = code.label();
    code.set(SKB, Register(1));
    steps(&mut code, go_on);
    code.place(go_on);
    code.set(R0, GO_ON).exit();
    code
}

/// Points the registers at the settings, and at this CPU's scratch space.
fn open_maps(code: &mut Assembler, maps: &Maps, otherwise: Label) {
    code.set(SETTINGS, Operand::only_value(&maps.settings));
    code.call(Helper::MapLookupElem, &[(&maps.scratch).into(), Operand::Address(settings::ZERO)]);
    code.jump_if(R0, Is, 0, otherwise);
    code.set(SCRATCH, R0);
}
