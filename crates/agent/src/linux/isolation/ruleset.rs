//! The plan, in nftables.
//!
//! Pods are told apart by their links, which no packet can forge. Only forwarded packets are judged, after any Service
//! has been resolved and before any masquerade, so a pod and its own node always reach each other.

use std::time::Duration;

use kernel::nft::Statement::{self, Count, If, IfEstablished, Remember, Unless, VerdictByMap};
use kernel::nft::{
    Chain, ChainKind, Element, Family, Field, Hook, HookPoint, Mapped, Rule, Set, SetKind, Table, Test, Type, Value,
    Verdict,
};
use kernel::{IpFamily, Protocol};
use policy::plan::{self, Member, Profile, SetId, Shape};
use policy::{Direction, PortRange};

pub const TABLE: Table = Table { family: Family::Inet, name: "podwire-policy" };
/// For how long a denied flow is remembered, and so not noted again.
pub const DENIAL_MEMORY: Duration = Duration::from_secs(10);
const REMEMBERED_DENIALS: u32 = 512;
pub const HAIRPINS: &str = "hairpins";

/// The sets that do not depend on any policy.
pub fn fixed_sets() -> Vec<Set> {
    let hairpins = Set { name: HAIRPINS.into(), key: vec![Type::LinkName; 2], kind: SetKind::Plain };
    let denials = Direction::BOTH.into_iter().flat_map(denials).map(|(_, set)| set);
    Direction::BOTH.map(dispatch).into_iter().chain([hairpins]).chain(denials).collect()
}

/// From a link to its profile.
pub fn dispatch(direction: Direction) -> Set {
    Set { name: direction.to_string(), key: vec![Type::LinkName], kind: SetKind::VerdictMap }
}

/// Where denied flows are noted: for each family with their ports, and without for other protocols.
pub fn denials(direction: Direction) -> impl Iterator<Item = (Vec<Field>, Set)> {
    IpFamily::ALL.into_iter().flat_map(move |family| {
        let fields = [Field::Source(family), Field::Destination(family), Field::Protocol, Field::DestinationPort];
        [("ports", &fields[..]), ("other", &fields[..2])].map(|(what, fields)| {
            let name = format!("denied_{direction}_{what}{}", family.pick(4, 6));
            let kind = SetKind::Recent { capacity: REMEMBERED_DENIALS, lifetime: DENIAL_MEMORY };
            (fields.to_vec(), Set { name, key: fields.iter().map(|field| field.value_type()).collect(), kind })
        })
    })
}

pub fn denied(direction: Direction) -> String {
    format!("denied_{direction}")
}

/// The chains that do not depend on any policy.
pub fn fixed_chains(only_audits: bool) -> Vec<Chain> {
    let forward = Chain {
        name: "forward".into(),
        hook: Some(Hook { kind: ChainKind::Filter, point: HookPoint::Forward, priority: 0 }),
        rules: vec![
            Rule::new("already allowed", [IfEstablished, Statement::Verdict(Verdict::Accept)]),
            Rule::new("the client's profile", [VerdictByMap(vec![Field::InputLink], dispatch(Direction::Egress).name)]),
            Rule::new(
                "the server's profile",
                [VerdictByMap(vec![Field::OutputLink], dispatch(Direction::Ingress).name)],
            ),
        ],
    };
    let denied = Direction::BOTH.map(|direction| {
        let to_itself = If(Test::Member(vec![Field::InputLink, Field::OutputLink], HAIRPINS.into()));
        let mut rules = vec![Rule::new("a pod reaches itself", [to_itself, Statement::Verdict(Verdict::Return)])];
        for (fields, set) in denials(direction) {
            let tests = Protocol::ALL.map(|protocol| Test::Equals(Field::Protocol, Value::Protocol(protocol)));
            let cases = match fields.contains(&Field::Protocol) {
                true => tests.map(|test| vec![If(test)]).into(),
                false => vec![tests.map(Unless).into()],
            };
            let note = Remember(fields, set.name);
            rules.extend(
                cases
                    .into_iter()
                    .map(|tests| Rule::new("for podwire policy drops", tests.into_iter().chain([note.clone()]))),
            );
        }
        // Not a rejection: a client that is allowed a moment later gets through with its retransmission.
        rules.push(match only_audits {
            true => Rule::new("would be dropped", [Count]),
            false => Rule::new("dropped", [Count, Statement::Verdict(Verdict::Drop)]),
        });
        Chain { name: self::denied(direction), hook: None, rules }
    });
    [forward].into_iter().chain(denied).collect()
}

pub fn chain_name(profile: &Profile) -> String {
    format!("{}_{}", profile.direction, profile.digest)
}

pub fn chain(profile: &Profile) -> Chain {
    let rule = |step: &plan::Step| {
        let (purpose, verdict) = if step.allows {
            ("allowed", Verdict::Return)
        } else {
            ("denied", Verdict::Goto(denied(profile.direction)))
        };
        let tests = step.tests.iter().flat_map(|test| statements(*test, profile.direction));
        Rule::new(purpose, tests.chain([Statement::Verdict(verdict)]))
    };
    Chain { name: chain_name(profile), hook: None, rules: profile.steps.iter().map(rule).collect() }
}

fn statements(test: plan::Test, direction: Direction) -> Vec<Statement> {
    let member = |id: SetId| {
        let peer = if direction == Direction::Ingress { Field::Source } else { Field::Destination };
        let port = (id.shape == Shape::Socket).then_some(Field::DestinationPort);
        Test::Member([peer(family(id))].into_iter().chain(port).collect(), set_name(id))
    };
    match test {
        plan::Test::PeerIn(id) => vec![If(member(id))],
        plan::Test::PeerNotIn(id) => vec![Unless(member(id))],
        plan::Test::Port(range @ PortRange { protocol, first, last }) => {
            let kind = match protocol {
                policy::Protocol::Tcp => Protocol::Tcp,
                policy::Protocol::Udp => Protocol::Udp,
                policy::Protocol::Sctp => Protocol::Sctp,
            };
            let ports = (range != PortRange::whole(protocol)).then_some(Test::DestinationPortIn(first, last));
            [Test::Equals(Field::Protocol, Value::Protocol(kind))].into_iter().chain(ports).map(If).collect()
        }
    }
}

fn family(id: SetId) -> IpFamily {
    if id.family == plan::Family::V4 { IpFamily::V4 } else { IpFamily::V6 }
}

pub fn set_name(id: SetId) -> String {
    format!("peers{}_{}", family(id).pick(4, 6), id.digest)
}

pub fn set(id: SetId) -> Set {
    let key = [Type::Address(family(id))].into_iter().chain((id.shape == Shape::Socket).then_some(Type::Port));
    Set {
        name: set_name(id),
        key: key.collect(),
        kind: if id.shape == Shape::Subnet { SetKind::Subnets } else { SetKind::Plain },
    }
}

pub fn element(member: Member) -> Element {
    keyed(match member {
        Member::Address(address) => vec![Value::Address(address)],
        Member::Socket(address, port) => vec![Value::Address(address), Value::Port(port)],
        Member::Subnet(net) => vec![Value::Subnet(net)],
    })
}

pub fn keyed(key: Vec<Value>) -> Element {
    Element { key, mapped: Mapped::Nothing, comment: None }
}

/// The elements that send a link's packets to a chain, each with the name of its set.
pub fn bindings(link: &str, direction: Direction, chain: String) -> [(String, Element); 2] {
    let link = Value::LinkName(link.into());
    let jump = Element { mapped: Mapped::Verdict(Verdict::Jump(chain)), ..Element::plain(link.clone()) };
    [(dispatch(direction).name, jump), (HAIRPINS.into(), keyed(vec![link.clone(), link]))]
}
