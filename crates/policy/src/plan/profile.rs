//! The steps for one pod in one direction.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use ipnet::IpNet;

use super::group::{Group, Meaning};
use super::{Digest, Family, SetId};
use crate::peer::{Peer, PodGroup};
use crate::policy::Rule;
use crate::port::RulePort;
use crate::tenant::Tenant;
use crate::{Direction, Pod, PortRange};

/// Steps to try in order. The first whose tests all hold decides. If none does, the connection is allowed.
#[derive(Debug)]
pub struct Profile {
    /// Its name.
    pub digest: Digest,
    /// Whether the peer is the packet's destination or its source.
    pub direction: Direction,
    /// Its steps.
    pub steps: Vec<Step>,
    pub(super) sets: BTreeMap<SetId, Arc<Group>>,
}

/// Tests, and the verdict if they all hold.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Step {
    /// With none, it always decides.
    pub tests: Vec<Test>,
    /// The verdict.
    pub allows: bool,
}

/// A question about a connection's first packet. One about a set fails for a packet of the other family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Test {
    /// Its protocol and destination port are in the range.
    Port(PortRange),
    /// The peer is in the set: by its address, or for a set of sockets by the destination port as well.
    PeerIn(SetId),
    /// The peer's address is not in the set.
    PeerNotIn(SetId),
}

pub struct Builder<'a> {
    direction: Direction,
    families: &'a [Family],
    steps: Vec<Step>,
    sets: BTreeMap<SetId, Arc<Group>>,
}

impl<'a> Builder<'a> {
    pub fn new(direction: Direction, families: &'a [Family]) -> Self {
        Self { direction, families, steps: Vec::new(), sets: BTreeMap::new() }
    }

    /// Denies every address that may be a pod's, unless the tenant is known to admit that pod.
    pub fn keep_to(&mut self, tenant: Tenant, [ranges, reserved]: &[Arc<Group>; 2]) {
        let friends = Group::new(Meaning::Friends(tenant));
        for &family in self.families {
            let [ranges, friends, reserved] = [ranges, &friends, reserved].map(|group| self.use_set(group, family));
            let tests = vec![Test::PeerIn(ranges), Test::PeerNotIn(friends), Test::PeerNotIn(reserved)];
            self.steps.push(Step { tests, allows: false });
        }
    }

    pub fn allow(&mut self, rule: &Rule, pod: &Pod) {
        let (mut groups, mut subnets) = (Vec::new(), Vec::new());
        for peer in &rule.peers {
            match peer {
                Peer::Pods { namespaces, pods } => {
                    groups.push(PodGroup::new(&pod.meta.namespace, namespaces.as_ref(), pods))
                }
                Peer::Block(block) => subnets.extend(block.subnets()),
            }
        }
        let blocks = (!subnets.is_empty()).then(|| Group::new(Meaning::Subnets(IpNet::aggregate(&subnets))));
        let peers: Vec<_> = groups.iter().cloned().map(Meaning::Pods).map(Group::new).chain(blocks.clone()).collect();
        let any_port = rule.ports.is_empty().then_some(None);
        for port in rule.ports.iter().map(Some).chain(any_port) {
            match port {
                // Each server has its own number for the name.
                Some(RulePort::Named(name)) if self.direction == Direction::Egress => {
                    let port = Some(PortRange::whole(name.protocol));
                    let servers = |pods: &PodGroup| Group::new(Meaning::Servers(pods.clone(), name.clone()));
                    groups.iter().for_each(|pods| self.allow_if(port, &[&servers(pods)]));
                    match &blocks {
                        Some(blocks) => self.allow_if(port, &[blocks, &servers(&PodGroup::everyone())]),
                        None if rule.peers.is_empty() => self.allow_if(port, &[&servers(&PodGroup::everyone())]),
                        None => {}
                    }
                }
                _ => match port.map(|port| port.on(Some(pod))) {
                    Some(None) => {}
                    range if rule.peers.is_empty() => self.allow_if(range.flatten(), &[]),
                    range => peers.iter().for_each(|peer| self.allow_if(range.flatten(), &[peer])),
                },
            }
        }
    }

    pub fn deny_the_rest(&mut self) {
        self.steps.push(Step { tests: Vec::new(), allows: false });
    }

    /// `None` if it would allow everything.
    pub fn finish(self) -> Option<Profile> {
        let Self { direction, mut steps, sets, .. } = self;
        let mut seen = HashSet::new();
        steps.retain(|step| seen.insert(step.clone()));
        (!steps.is_empty()).then(|| Profile { digest: Digest::of(&(direction, &steps)), direction, steps, sets })
    }

    fn allow_if(&mut self, port: Option<PortRange>, groups: &[&Arc<Group>]) {
        for &family in self.families {
            let peers = groups.iter().map(|group| Test::PeerIn(self.use_set(group, family)));
            let tests = port.map(Test::Port).into_iter().chain(peers).collect();
            self.steps.push(Step { tests, allows: true });
        }
    }

    fn use_set(&mut self, group: &Arc<Group>, family: Family) -> SetId {
        self.sets.insert(group.set(family), group.clone());
        group.set(family)
    }
}
