//! The node's own nftables table: masquerade, and the guards on pods and on the tunnel.
//!
//! Its rules depend only on the settings and on this node's ranges. Other nodes are elements of its sets.

use ipnet::IpNet;
use kernel::nft::Statement::{self, Count, If, IfDestinationTranslated, Masquerade, Unless, Untrack};
use kernel::nft::{
    Chain, ChainKind, Element, Family, Field, Hook, HookPoint, Rule, Set, SetKind, Table, Test, Transaction, Type,
    Value, Verdict,
};
use kernel::{IpFamily, Netfilter, Protocol};
use store::HOST_LINK_PREFIX;

use super::TUNNEL;
use super::items::Item;
use super::site::Site;
use crate::{Result, Settings};

pub const TABLE: Table = Table { family: Family::Inet, name: "podwire-node" };

/// The priorities that `nft` calls `raw` and `filter`.
const BEFORE_TRACKING: i32 = -300;
const FILTER: i32 = 0;
/// After kube-proxy and host ports, which have their own reasons to masquerade.
const LAST_SOURCE_NAT: i32 = 110;
const DROP: [Statement; 2] = [Count, Statement::Verdict(Verdict::Drop)];
const ACCEPT: Statement = Statement::Verdict(Verdict::Accept);

#[derive(Debug)]
pub struct Ruleset {
    chains: Vec<Chain>,
    sets: Vec<Set>,
}

impl Ruleset {
    pub fn new(settings: &Settings, site: &Site) -> Self {
        let chain = |name: &str, kind, point, priority, rules| Chain {
            name: name.into(),
            hook: Some(Hook { kind, point, priority }),
            rules,
        };
        let filter = |name, point, priority, rules| chain(name, ChainKind::Filter, point, priority, rules);
        let from_pod = If(Test::InputLinkPrefix(HOST_LINK_PREFIX.into()));
        let mut arrival =
            vec![Rule::new("not the pod's own address", [from_pod, If(Test::ForeignSource)].into_iter().chain(DROP))];
        let masquerade = masquerade(settings, site);
        let mut chains =
            vec![chain("masquerading", ChainKind::Nat, HookPoint::Postrouting, LAST_SOURCE_NAT, masquerade)];
        if let Some(tunnel) = TunnelRules::new(settings, site) {
            arrival.push(tunnel.untrack(Test::DestinationIn));
            chains.push(filter(
                "tunnel_output",
                HookPoint::Output,
                BEFORE_TRACKING,
                vec![tunnel.untrack(Test::SourceIn)],
            ));
            chains.push(filter("tunnel_input", HookPoint::Input, FILTER, tunnel.input()));
            chains.push(filter("tunnel_forward", HookPoint::Forward, FILTER, vec![tunnel.forward()]));
        }
        chains.push(filter("arrival", HookPoint::Prerouting, BEFORE_TRACKING, arrival));

        let set = |name: &str, family, kind| Set { name: name.into(), key: vec![Type::Address(family)], kind };
        let sets = IpFamily::ALL.into_iter().flat_map(|family| {
            [set(pod_ranges(family), family, SetKind::Subnets), set(endpoints(family), family, SetKind::Plain)]
        });
        Self { chains, sets: sets.collect() }
    }

    /// What the sets hold, if the table has exactly our rules and nothing that we could not have put there.
    pub fn read(&self, netfilter: &Netfilter) -> Result<Option<Vec<Item>>> {
        let stored = netfilter.rules(TABLE, None)?;
        let count: usize = self.chains.iter().map(|chain| chain.rules.len()).sum();
        let sets = netfilter.sets(TABLE)?;
        if stored.len() != count
            || !self.chains.iter().all(|chain| chain.is_intact(&stored))
            || !self.sets.iter().all(|set| sets.contains(set))
        {
            return Ok(None);
        }
        let mut items = Vec::new();
        for set in &self.sets {
            for element in netfilter.elements(TABLE, set)? {
                match (&set.kind, &element.key[..]) {
                    (SetKind::Subnets, [Value::Subnet(range)]) => items.push(Item::PodRange(*range)),
                    (SetKind::Plain, [Value::Address(address)]) => items.push(Item::Endpoint(*address)),
                    _ => return Ok(None),
                }
            }
        }
        Ok(Some(items))
    }

    /// Changes the sets in one transaction. If `afresh`, that first replaces the whole table with an empty one.
    pub fn write(&self, netfilter: &Netfilter, afresh: bool, remove: &[Item], add: &[Item]) -> Result<()> {
        let by_set = |items: &[Item]| {
            let in_set =
                |set: &Set| items.iter().filter_map(member).filter(|it| it.0 == set.name).map(|it| it.1).collect();
            self.sets.iter().map(in_set).collect::<Vec<Vec<_>>>()
        };
        let (remove, add) = (by_set(remove), by_set(add));
        let mut transaction = Transaction::default();
        if afresh {
            transaction.delete_table(TABLE);
            transaction.declare(TABLE, &self.sets, &self.chains);
        }
        for (set, (remove, add)) in self.sets.iter().zip(remove.iter().zip(&add)) {
            transaction.delete_elements(TABLE, &set.name, remove);
            transaction.create_elements(TABLE, &set.name, add);
        }
        Ok(netfilter.commit(&transaction)?)
    }
}

fn pod_ranges(family: IpFamily) -> &'static str {
    family.pick("pod_ranges4", "pod_ranges6")
}

fn endpoints(family: IpFamily) -> &'static str {
    family.pick("nodes4", "nodes6")
}

fn member(item: &Item) -> Option<(&'static str, Element)> {
    match *item {
        Item::PodRange(range) => Some((pod_ranges(IpFamily::of(range.addr())), Element::plain(Value::Subnet(range)))),
        Item::Endpoint(address) => Some((endpoints(IpFamily::of(address)), Element::plain(Value::Address(address)))),
        Item::Neighbour(_) | Item::Route(_) => None,
    }
}

fn masquerade(settings: &Settings, site: &Site) -> Vec<Rule> {
    let is_off = settings.non_masquerade_cidr.contains(&IpFamily::V4.everything());
    let mut rules = Vec::new();
    for &range in &site.ranges {
        let family = IpFamily::of(range.addr());
        let in_pod_ranges = |field| Test::Member(vec![field], pod_ranges(family).into());
        if settings.backend.has_tunnel() {
            // The answer to any other source would not come back through the tunnel.
            let into_tunnel = If(Test::Equals(Field::OutputLink, Value::LinkName(TUNNEL.into())));
            let statements = [into_tunnel, Unless(in_pod_ranges(Field::Source(family))), Masquerade];
            rules.push(Rule::new("into the tunnel from no pod", statements));
        }
        if is_off || settings.non_masquerade_cidr.contains(&family.everything()) {
            continue;
        }
        let spared = settings.cluster_cidr.iter().chain(&settings.non_masquerade_cidr);
        for net in spared.filter(|net| IpFamily::of(net.addr()) == family) {
            rules.push(Rule::new("not masqueraded", [If(Test::DestinationIn(net.trunc())), ACCEPT]));
        }
        let statements = [If(Test::SourceIn(range)), Unless(in_pod_ranges(Field::Destination(family))), Masquerade];
        rules.push(Rule::new("leaving the pod network", statements));
    }
    rules
}

/// VXLAN proves nothing about its sender, so the outer addresses must.
struct TunnelRules {
    /// Picks out the tunnel's packets, and leaves other tunnels on the same port alone.
    is_ours: [Statement; 3],
    endpoint: IpNet,
    family: IpFamily,
}

impl TunnelRules {
    fn new(settings: &Settings, site: &Site) -> Option<Self> {
        let endpoint = site.advert.endpoint().filter(|_| settings.backend.has_tunnel())?;
        let is_ours = [
            If(Test::Equals(Field::Protocol, Value::Protocol(Protocol::Udp))),
            If(Test::Equals(Field::DestinationPort, Value::Port(settings.vxlan_port))),
            If(Test::VxlanId(settings.vxlan_id)),
        ];
        Some(Self { is_ours, endpoint: endpoint.into(), family: IpFamily::of(endpoint) })
    }

    fn rule(&self, purpose: &'static str, statements: impl IntoIterator<Item = Statement>) -> Rule {
        Rule::new(purpose, self.is_ours.iter().cloned().chain(statements))
    }

    fn is_node(&self, field: fn(IpFamily) -> Field) -> Test {
        Test::Member(vec![field(self.family)], endpoints(self.family).into())
    }

    /// An outer packet inherits the inner one's mark, for which kube-proxy would masquerade it a second time.
    fn untrack(&self, end: fn(IpNet) -> Test) -> Rule {
        self.rule("the tunnel is never translated", [If(end(self.endpoint)), Untrack])
    }

    fn input(&self) -> Vec<Rule> {
        let from_node = [If(self.is_node(Field::Source)), If(Test::DestinationIn(self.endpoint)), ACCEPT];
        vec![
            self.rule("by way of a Service", [IfDestinationTranslated].into_iter().chain(DROP)),
            self.rule("from a known node", from_node),
            self.rule("from anyone else", DROP),
        ]
    }

    /// Masquerade would give such a packet our address, which the other node trusts.
    fn forward(&self) -> Rule {
        let tests = [If(self.is_node(Field::Destination)), Unless(self.is_node(Field::Source))];
        self.rule("forged for another node", tests.into_iter().chain(DROP))
    }
}
