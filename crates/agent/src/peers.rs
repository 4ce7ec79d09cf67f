//! Which of the cluster's nodes can be served. Pure.
//!
//! A node claims its ranges, its addresses and any MAC that it publishes. Where two claims overlap, the senior node keeps its routes and the
//! other is skipped. That depends only on who is there now, so deleting either leaves the other served.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use allocator::Ledger;
use cluster::Change;
use ipnet::IpNet;

use crate::advert::ANNOTATION;
use crate::plan::link_local;
use crate::{Backend, Node};

pub type Name = Arc<str>;

/// Why a node is skipped.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fault {
    NoRange,
    NoAddress,
    BadAdvert(String),
    Clash { claim: IpNet, other: Name, theirs: IpNet },
}

impl Fault {
    pub fn reason(&self) -> &'static str {
        match self {
            Self::NoRange => "NoPodRange",
            Self::NoAddress => "NoNodeAddress",
            Self::BadAdvert(_) => "MalformedAnnotation",
            Self::Clash { .. } => "DuplicateAddress",
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_address = |net: &IpNet| net.prefix_len() == net.max_prefix_len();
        let named =
            |net: &IpNet| if is_address(net) { format!("address {}", net.addr()) } else { format!("range {net}") };
        match self {
            Self::NoRange => f.write_str(
                "it has no spec.podCIDRs; use `podwire manifest --allocate-node-cidrs`, or that flag of \
                 kube-controller-manager's",
            ),
            Self::NoAddress => f.write_str("it has no InternalIP; set the kubelet's --node-ip"),
            Self::BadAdvert(cause) => write!(f, "its annotation {ANNOTATION} is malformed: {cause}; remove it"),
            Self::Clash { claim: IpNet::V6(claim), other, .. } if claim.addr().is_unicast_link_local() => {
                write!(f, "its MAC in the tunnel is also that of node {other}; give one of them another pool of MACs")
            }
            Self::Clash { claim, other, theirs } => {
                write!(
                    f,
                    "its {} clashes with {} of node {other}; delete the Node that is stale",
                    named(claim),
                    named(theirs)
                )?;
                f.write_str(if is_address(claim) { ", or set --node-ip or --interface" } else { "" })
            }
        }
    }
}

/// Every node, ours included.
#[derive(Debug)]
pub struct Peers {
    own: Name,
    /// Without routes of ours, nodes' addresses do not matter.
    needs_addresses: bool,
    nodes: HashMap<Name, Node>,
    claims: Ledger<Name>,
    changed: BTreeSet<Name>,
}

impl Peers {
    pub fn new(own: &str, backend: Backend) -> Self {
        let (nodes, claims, changed) = Default::default();
        Self { own: own.into(), needs_addresses: backend != Backend::None, nodes, claims, changed }
    }

    pub fn see(&mut self, change: Change<Node>) {
        match change {
            Change::Applied(node) => self.put(node),
            Change::Deleted(node) => self.remove(&node.name),
            Change::Listed(nodes) => {
                let listed: BTreeSet<_> = nodes.iter().map(|node| node.name.as_str()).collect();
                let gone: Vec<_> = self.nodes.keys().filter(|name| !listed.contains(&***name)).cloned().collect();
                gone.iter().for_each(|name| self.remove(name));
                nodes.into_iter().for_each(|node| self.put(node));
            }
        }
    }

    /// The nodes that have changed or gone since the last call, and those whose standing that may affect.
    pub fn take_changed(&mut self) -> BTreeSet<Name> {
        std::mem::take(&mut self.changed)
    }

    pub fn has_changed(&self) -> bool {
        !self.changed.is_empty()
    }

    pub fn own(&self) -> Option<&Node> {
        self.nodes.get(&self.own)
    }

    pub fn get(&self, name: &str) -> Option<&Node> {
        self.nodes.get(name)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&Name, &Node)> {
        self.nodes.iter()
    }

    /// The served peer that has this address, or has it in a range.
    pub fn owner_of(&self, address: IpAddr) -> Option<&Node> {
        let others = self.claims.overlapping(address.into()).filter(|(_, name)| **name != self.own);
        others.filter_map(|(_, name)| self.nodes.get(name)).find(|node| self.fault(node).is_none())
    }

    /// Why we skip a node. We never give way ourselves: our pods are here, whoever else claims their range.
    pub fn fault(&self, node: &Node) -> Option<Fault> {
        self.judge(node, |node| (*node.name != *self.own, seniority(node)))
    }

    /// Why a node is skipped by those that have no quarrel with it themselves.
    pub fn fault_to_others(&self, node: &Node) -> Option<Fault> {
        self.judge(node, seniority)
    }

    fn judge<'a, R: Ord>(&'a self, node: &'a Node, rank: impl Fn(&'a Node) -> R) -> Option<Fault> {
        if node.ranges.is_empty() {
            return Some(Fault::NoRange);
        }
        if let Some(Err(cause)) = &node.advert {
            return Some(Fault::BadAdvert(cause.clone()));
        }
        if self.needs_addresses && node.underlay().is_empty() {
            return Some(Fault::NoAddress);
        }
        self.claims_of(node).into_iter().find_map(|claim| {
            let clashes = |(theirs, name): &(IpNet, &Name)| match self.nodes.get(*name) {
                // An address inside the node's own range would let its pods pass for it.
                Some(other) if other.name == node.name => *theirs != claim,
                other => other.is_some_and(|other| rank(other) < rank(node)),
            };
            let (theirs, other) = self.claims.overlapping(claim).find(clashes)?;
            Some(Fault::Clash { claim, other: other.clone(), theirs })
        })
    }

    fn claims_of(&self, node: &Node) -> Vec<IpNet> {
        let addresses = node.underlay().into_iter().filter(|_| self.needs_addresses && !node.ranges.is_empty());
        let mac = node.published().and_then(|advert| advert.tunnel_mac).map(link_local);
        node.ranges.iter().copied().chain(addresses.chain(mac).map(IpNet::from)).collect()
    }

    fn put(&mut self, node: Node) {
        if self.get(&node.name) == Some(&node) {
            return;
        }
        self.remove(&node.name);
        let name = Name::from(node.name.as_str());
        for claim in self.claims_of(&node) {
            self.note_rivals(claim);
            self.claims.claim(claim, name.clone());
        }
        self.changed.insert(name.clone());
        self.nodes.insert(name, node);
    }

    fn remove(&mut self, name: &str) {
        let Some((name, node)) = self.nodes.remove_entry(name) else { return };
        for claim in self.claims_of(&node) {
            self.claims.release(claim, &name);
            self.note_rivals(claim);
        }
        self.changed.insert(name);
    }

    fn note_rivals(&mut self, claim: IpNet) {
        self.changed.extend(self.claims.overlapping(claim).map(|(_, name)| name.clone()));
    }
}

/// Lower is more senior. An address that only an annotation vouches for never displaces a kubelet's.
fn seniority(node: &Node) -> (bool, &str, &str) {
    let is_unvouched = |address: &IpAddr| {
        node.addresses.iter().any(|vouched| vouched.is_ipv4() == address.is_ipv4() && vouched != address)
            || node.addresses.is_empty()
    };
    (node.underlay().iter().any(is_unvouched), &node.created, &node.name)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;
    use crate::Advert;

    fn node(name: &str, created: u8, range: &str, address: &str) -> Node {
        let (ranges, addresses) = (vec![range.parse::<IpNet>().unwrap().trunc()], vec![address.parse().unwrap()]);
        Node { name: name.into(), created: format!("{created:03}"), ranges, addresses, ..Node::default() }
    }

    fn claiming(mut node: Node, address: &str) -> Node {
        node.advert = Some(Ok(Advert::new(Backend::Auto, String::new(), vec![address.parse().unwrap()], 0)));
        node
    }

    fn skipped(nodes: &[Node]) -> Vec<&str> {
        let mut peers = Peers::new("own", Backend::Auto);
        peers.see(Change::Listed(nodes.into()));
        nodes.iter().filter(|node| peers.fault(node).is_some()).map(|node| node.name.as_str()).collect()
    }

    #[test]
    fn the_newer_of_two_is_skipped_unless_it_is_our_own() {
        let old = node("old", 1, "10.0.0.0/23", "192.0.2.1");
        assert_eq!(skipped(&[old.clone(), node("new", 2, "10.0.1.0/24", "192.0.2.2")]), ["new"]);
        assert_eq!(skipped(&[old.clone(), node("new", 2, "10.0.2.0/24", "192.0.2.1")]), ["new"]);
        assert_eq!(skipped(&[old, node("own", 2, "10.0.1.0/24", "192.0.2.2")]), ["old"]);
    }

    #[test]
    fn an_annotation_can_take_nothing_from_another_node() {
        let (liar, victim) =
            (node("liar", 1, "10.0.0.0/24", "192.0.2.1"), node("victim", 2, "10.0.1.0/24", "192.0.2.2"));
        for address in ["192.0.2.2/24", "10.0.1.7/24", "10.0.0.7/24"] {
            assert_eq!(skipped(&[claiming(liar.clone(), address), victim.clone()]), ["liar"], "{address}");
        }
    }

    proptest! {
        #[test]
        fn revisiting_only_the_changed_nodes_keeps_every_verdict_current(
            steps in prop::collection::vec((0..6u8, 0..4u8, 0..8u8, 22..=24u8, 0..8u8, any::<bool>()), 0..40),
        ) {
            let (mut peers, mut verdicts) = (Peers::new("n0", Backend::Auto), BTreeMap::new());
            for (name, created, block, length, host, is_deleted) in steps {
                let node = node(&format!("n{name}"), created, &format!("10.0.{block}.0/{length}"), &format!("192.0.2.{host}"));
                peers.see(if is_deleted { Change::Deleted(node) } else { Change::Applied(node) });
                for name in peers.take_changed() {
                    match peers.get(&name) {
                        Some(node) => verdicts.insert(name.clone(), peers.fault(node).is_none()),
                        None => verdicts.remove(&name),
                    };
                }
                let afresh: BTreeMap<_, _> = peers.iter().map(|(name, it)| (name.clone(), peers.fault(it).is_none())).collect();
                prop_assert_eq!(&verdicts, &afresh);

                let served = peers.iter().filter(|(name, _)| verdicts[*name]);
                let claims: Vec<_> = served.flat_map(|(_, node)| peers.claims_of(node)).collect();
                prop_assert!(claims.iter().all(|a| claims.iter().filter(|b| b.contains(a)).count() == 1));
            }
        }
    }
}
