//! The part of the policy table that depends on no policy: the way to each pod's profile, and the notes of denials.

use std::time::Duration;

use kernel::nft::Statement::{self, Count, If, IfState, Remember, Unless, VerdictByMap};
use kernel::nft::{Chain, ChainKind, Field, Hook, HookPoint, Rule, Set, SetKind, State, Test, Type, Value, Verdict};
use kernel::{IpFamily, Protocol};
use policy::Direction;
use policy::plan::Side;

/// For how long a denied flow is remembered, and so not noted again.
pub const DENIAL_MEMORY: Duration = Duration::from_secs(10);
pub const REMEMBERED_DENIALS: u32 = 512;
/// Each isolated link, paired with itself.
pub const HAIRPINS: &str = "hairpins";
/// Linux and Windows choose a client's port from here on.
const FIRST_CLIENT_PORT: u16 = 32768;
/// IPVS has taken a Service's packets by then.
const AFTER_IPVS: i32 = 110;

/// What is done with a packet that policy forbids.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Treatment {
    Dropped,
    Audited,
}

impl Treatment {
    /// Each, in each direction.
    pub fn all() -> impl Iterator<Item = (Self, Direction)> {
        [Self::Dropped, Self::Audited].into_iter().flat_map(|it| Direction::BOTH.map(|direction| (it, direction)))
    }

    pub fn chain(self, direction: Direction) -> String {
        format!("{}_{direction}", if self == Self::Dropped { "denied" } else { "audited" })
    }

    /// Where the flows are noted: for each family with their ports, and without for other protocols.
    pub fn notes(self, direction: Direction) -> impl Iterator<Item = (Vec<Field>, Set)> {
        IpFamily::ALL.into_iter().flat_map(move |family| {
            let fields = [Field::Client(family), Field::Server(family), Field::Protocol, Field::ServerPort];
            [("ports", &fields[..]), ("other", &fields[..2])].map(|(what, fields)| {
                let name = format!("{}_{what}{}", self.chain(direction), family.pick(4, 6));
                let kind = SetKind::Recent { capacity: REMEMBERED_DENIALS, lifetime: DENIAL_MEMORY };
                (fields.to_vec(), Set { name, key: fields.iter().map(|field| field.value_type()).collect(), kind })
            })
        })
    }
}

pub fn sets() -> Vec<Set> {
    let hairpins = Set { name: HAIRPINS.into(), key: vec![Type::LinkName; 2], kind: SetKind::Plain };
    let notes = Treatment::all().flat_map(|(treatment, direction)| treatment.notes(direction)).map(|(_, set)| set);
    Side::ALL.map(dispatch).into_iter().chain([hairpins]).chain(notes).collect()
}

/// From a link to its profile.
pub fn dispatch(side: Side) -> Set {
    Set { name: side.to_string(), key: vec![Type::LinkName], kind: SetKind::VerdictMap }
}

/// With `guards_node`, it also judges what pods send to the node itself.
pub fn chains(guards_node: bool) -> Vec<Chain> {
    let (mut chains, mut first) = (Vec::new(), Vec::new());
    if guards_node {
        let tests = [If(Test::FromHost), If(Test::Reply), profile(Side::Node, Field::OutputLink)];
        first.push(Rule::new("the node's reply to a pod", tests));
        chains.push(arriving());
    }
    first.push(from_node());
    // The kernel takes whoever speaks first in a connection that it has lost track of for the client. If that is the
    // server, a forbidden connection could pass for an allowed one. The client's next packet sets it right.
    for link in [Field::InputLink, Field::OutputLink] {
        let tests = [
            IfState(State::New),
            If(Test::Equals(Field::Protocol, Value::Protocol(Protocol::Tcp))),
            Unless(Test::OpensTcp),
            If(Test::PortIn(Field::SourcePort, 0, FIRST_CLIENT_PORT - 1)),
            If(Test::PortIn(Field::DestinationPort, FIRST_CLIENT_PORT, u16::MAX)),
            If(Test::Member(vec![link, link], HAIRPINS.into())),
        ];
        first.push(rule("a server in an unknown connection", tests, Verdict::Drop));
    }
    chains.push(leaving("leaving", 0, Side::Egress, first));
    chains.push(leaving("leaving_ingress", 1, Side::Ingress, vec![from_node()]));
    chains.extend(Treatment::all().map(|(treatment, direction)| forbidden(treatment, direction)));
    chains
}

pub fn to_itself() -> Statement {
    If(Test::Member(vec![Field::InputLink, Field::OutputLink], HAIRPINS.into()))
}

fn from_node() -> Rule {
    rule("from the node itself", [If(Test::FromHost)], Verdict::Accept)
}

fn about_flow() -> Rule {
    rule("an error about a flow", [IfState(State::Related)], Verdict::Accept)
}

fn profile(side: Side, link: Field) -> Statement {
    VerdictByMap(vec![link], dispatch(side).name)
}

fn leaving(name: &str, priority: i32, side: Side, first: Vec<Rule>) -> Chain {
    let (own, in_reply) = match side {
        Side::Ingress => (Field::OutputLink, Field::InputLink),
        Side::Egress | Side::Node => (Field::InputLink, Field::OutputLink),
    };
    // The kernel has the node's own neighbour discovery come from the link that it leaves by.
    let is_discovery = [IfState(State::NoFlow), to_itself()];
    let last = [
        rule("neighbour discovery", is_discovery, Verdict::Accept),
        Rule::new("a reply", [If(Test::Reply), profile(side, in_reply)]),
        rule("a reply", [If(Test::Reply)], Verdict::Accept),
        Rule::new("the pod's profile", [profile(side, own)]),
    ];
    let hook = Some(Hook { kind: ChainKind::Filter, point: HookPoint::Postrouting, priority });
    Chain { name: name.into(), hook, rules: [about_flow()].into_iter().chain(first).chain(last).collect() }
}

fn arriving() -> Chain {
    let rules = vec![
        about_flow(),
        rule("a reply, as to a probe", [If(Test::Reply)], Verdict::Accept),
        rule("neighbour discovery", [If(Test::NeighbourDiscovery)], Verdict::Accept),
        Rule::new("the pod's profile", [profile(Side::Node, Field::InputLink)]),
    ];
    let hook = Some(Hook { kind: ChainKind::Filter, point: HookPoint::Input, priority: AFTER_IPVS });
    Chain { name: "arriving".into(), hook, rules }
}

pub fn rule(purpose: &'static str, tests: impl IntoIterator<Item = Statement>, verdict: Verdict) -> Rule {
    Rule::new(purpose, tests.into_iter().chain([Statement::Verdict(verdict)]))
}

fn forbidden(treatment: Treatment, direction: Direction) -> Chain {
    let mut rules = Vec::new();
    let with_ports = Protocol::ALL.map(|protocol| Test::Equals(Field::Protocol, Value::Protocol(protocol)));
    for (fields, set) in treatment.notes(direction) {
        let cases = match fields.contains(&Field::Protocol) {
            true => with_ports.clone().map(|test| vec![If(test)]).into(),
            false => vec![with_ports.clone().map(Unless).into()],
        };
        for tests in cases {
            let note = Remember(fields.clone(), set.name.clone());
            rules.push(Rule::new("for podwire policy drops", tests.into_iter().chain([note])));
        }
    }
    rules.push(match treatment {
        // Not a rejection: a client that is allowed a moment later gets through with its retransmission.
        Treatment::Dropped => rule("dropped", [Count], Verdict::Drop),
        // Had they been dropped, no packets would have followed the first.
        Treatment::Audited => Rule::new("would be dropped", [IfState(State::New), Count]),
    });
    Chain { name: treatment.chain(direction), hook: None, rules }
}
