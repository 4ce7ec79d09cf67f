//! The way to other nodes: the node's links, routes and rules, brought in line with what is known of the cluster.

mod encapsulation;
mod events;
pub(crate) mod flannel;
mod items;
pub(crate) mod local_routes;
mod prober;
mod reconciler;
pub(crate) mod routing_rules;
pub(crate) mod rules;
mod underlay;

use std::collections::{BTreeSet, HashMap};
use std::mem;
use std::rc::Rc;

use cluster::Warning;
use ipnet::IpNet;
use kernel::nft::{Deltas, Layout, TableSync, Wanted};
use kernel::{Event, IpFamily, Ipv4Setting, LinkId, Netfilter, Rtnl};

use crate::nodes::flannel::Role;
use crate::nodes::peers::Name;
use crate::nodes::plan::{self, Peer};
use crate::{Node, Path, Peers, Result, Settings, Wireguard};
pub(crate) use encapsulation::Encapsulation;
pub(crate) use encapsulation::vxlan::FIRST_NAT;
pub(crate) use encapsulation::wireguard;
pub use encapsulation::{TUNNEL, WIREGUARD};
use events::Doubt;
use items::{Difference, Item, Items};
pub use prober::Prober;
pub(crate) use reconciler::{NetworkReconciler, Probes, SETTLING};
pub use underlay::Underlay;

/// A range must hold the tunnel's address, the gateway, a pod and the broadcast address.
pub(crate) const FEWEST_HOST_BITS: u8 = 2;

/// The network of the host on which it was opened. It needs no API server.
#[derive(Debug)]
pub struct Network {
    settings: Settings,
    rtnl: Rtnl,
    netfilter: Rc<Netfilter>,
    table: TableSync,
    applied: Option<Applied>,
    /// The nodes that have changed since the last pass.
    changed: BTreeSet<Name>,
    /// How much of the kernel may differ from `applied`.
    doubt: Doubt,
    /// What our routing rules cover, in the families that have any.
    covered: Vec<IpNet>,
    inputs: Inputs,
    /// Whether any node needed flannel's links in the last pass.
    needed_flannel: bool,
}

/// What other parts of the agent have found out or decided.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Inputs {
    /// Whether the tunnel's flows are tracked, which some firewalls need.
    pub tracks_tunnel: bool,
    pub flannel: flannel::Hints,
    pub wireguard: Option<Wireguard>,
}

/// What we have asked the kernel for.
#[derive(Debug)]
struct Applied {
    underlay: Underlay,
    /// The encapsulation's link, WireGuard's and flannel's.
    tunnels: Vec<LinkId>,
    layout: Layout,
    peers: HashMap<Name, Peer>,
    /// The ranges that have no way out but WireGuard, of skipped nodes too.
    encrypted: HashMap<Name, Vec<IpNet>>,
    items: Items,
    /// What it has not granted, and every pass asks for again.
    refused: Difference,
}

/// What a pass did.
#[derive(Debug, Default)]
pub struct Outcome {
    /// How many things it changed in the kernel.
    pub changes: usize,
    /// Whether its changes were for a change in the kernel alone, and none in the cluster or the node's addresses.
    pub is_repair: bool,
    /// Nodes that it skipped or cannot reach.
    pub warnings: Vec<Warning>,
    /// Single routes and entries that the kernel refused. The rest are in place.
    pub refusals: Vec<kernel::Error>,
}

impl Network {
    /// Connects to the calling thread's network namespace, which must be that of `netfilter`. The other methods must
    /// be called from there too.
    pub fn open(settings: Settings, netfilter: Rc<Netfilter>) -> Result<Self> {
        let (rtnl, table, changed) = (Rtnl::open()?, TableSync::new(rules::TABLE), BTreeSet::new());
        Ok(Self {
            settings,
            rtnl,
            netfilter,
            table,
            applied: None,
            changed,
            doubt: Doubt::Everything,
            covered: Vec::new(),
            inputs: Inputs::default(),
            needed_flannel: false,
        })
    }

    /// Has the next pass read the kernel, and look at every node.
    pub fn mark_dirty(&mut self) {
        self.doubt = Doubt::Everything;
    }

    pub(crate) fn set_inputs(&mut self, inputs: Inputs) {
        if mem::replace(&mut self.inputs, inputs) != inputs {
            self.mark_dirty();
        }
    }

    /// Keeps others from changing or flushing the table from now on, where the kernel can.
    fn protect(&mut self) -> Result<()> {
        self.mark_dirty();
        Ok(self.table.protect(&self.netfilter)?)
    }

    /// Returns whether an event calls for a pass.
    fn note_event(&mut self, event: &Event, own: Option<&Node>) -> bool {
        // After a failure, an address may be what we were waiting for.
        let is_awaited = matches!(event, Event::NewAddress(..) | Event::DeletedAddress(..) | Event::Missed);
        let Some(applied) = &self.applied else { return is_awaited };
        let doubt = applied.doubt(event, own.map_or(&[], |own| &own.addresses));
        self.doubt = self.doubt.max(doubt);
        doubt > Doubt::Nothing || is_awaited && self.doubt == Doubt::Everything
    }

    /// Brings the kernel in line. A change of one peer costs the same however many there are.
    pub fn converge(&mut self, peers: &Peers) -> Result<Outcome> {
        let (changed, name) = (mem::take(&mut self.changed), self.settings.node_name.as_str());
        // Should this pass fail, the next one reads everything.
        let doubt = mem::replace(&mut self.doubt, Doubt::Everything);
        let mut surveyed = None;
        let needs_flannel = peers.on_flannel().next().is_some();
        let has_new_need = mem::replace(&mut self.needed_flannel, needs_flannel) != needs_flannel;
        if doubt >= Doubt::Underlay || changed.contains(name) || has_new_need {
            let own = plan::own(peers, name, FEWEST_HOST_BITS)?;
            surveyed = Some(Underlay::survey(&self.rtnl, &self.settings, (own, peers), self.inputs)?);
        }
        let is_same = surveyed.as_ref() == self.underlay();
        let mut outcome = Outcome::default();
        match surveyed {
            Some(underlay) if doubt == Doubt::Everything || !is_same => {
                outcome.is_repair = is_same && changed.is_empty();
                self.converge_all(underlay, peers, &mut outcome)?;
            }
            _ => self.converge_some(&changed, peers, &mut outcome)?,
        }
        if doubt > Doubt::Nothing || changed.iter().any(|name| !self.is_covered(name, peers)) {
            self.converge_routing_rules(&mut outcome)?;
        }
        self.doubt = Doubt::Nothing;
        Ok(outcome)
    }

    /// `None` before the first pass.
    pub fn underlay(&self) -> Option<&Underlay> {
        self.applied.as_ref().map(|applied| &applied.underlay)
    }

    /// The way to each range of each peer that is served.
    pub fn paths(&self) -> impl Iterator<Item = (&str, IpNet, Path)> {
        let peers = self.applied.iter().flat_map(|applied| &applied.peers);
        peers.flat_map(|(name, peer)| peer.paths.iter().map(|(range, path)| (&**name, *range, *path)))
    }

    fn served(&self) -> impl Iterator<Item = &Peer> + Clone {
        self.applied.iter().flat_map(|applied| applied.peers.values())
    }

    /// Whether our routing rules, if there are any, hold for a node's ranges.
    fn is_covered(&self, name: &str, peers: &Peers) -> bool {
        let mut ranges = peers.get(name).into_iter().flat_map(|node| &node.ranges);
        self.covered.is_empty() || ranges.all(|range| self.covered.iter().any(|net| net.contains(range)))
    }

    fn converge_routing_rules(&mut self, outcome: &mut Outcome) -> Result<()> {
        let (own, mut covered) = (self.underlay().map_or(&[][..], |underlay| &underlay.ranges), Vec::new());
        for family in IpFamily::ALL {
            let is_of_family = |range: &IpNet| IpFamily::of(range.addr()) == family;
            let all = own.iter().copied().chain(self.paths().map(|(_, range, _)| range));
            let ranges = || all.filter(|range| is_of_family(range) && own.iter().any(is_of_family)).collect();
            let (nets, changes) = routing_rules::converge(&self.rtnl, family, ranges)?;
            covered.extend(nets);
            outcome.changes += changes;
        }
        outcome.changes += local_routes::converge(&self.rtnl, own)?;
        let link = self.applied.iter().flat_map(|applied| &applied.tunnels).find(|link| link.name == WIREGUARD);
        outcome.changes += wireguard::converge_marked(&self.rtnl, link, own)?;
        self.covered = covered;
        Ok(())
    }

    fn converge_all(&mut self, underlay: Underlay, peers: &Peers, outcome: &mut Outcome) -> Result<()> {
        let has_published_flannel =
            peers.own().is_some_and(|own| own.active_lease().is_some() && own.membership().is_some());
        let leaves_flannel = underlay.flannel.role == Role::Unused && has_published_flannel && peers.is_current();
        // Ours may need its place. Otherwise the routes move first.
        let is_displaced = leaves_flannel && peers.own().is_some_and(|own| own.flannel_role() == Role::Exclusive);
        let mut link_changes = if is_displaced { flannel::remove_links(&self.rtnl)?.len() } else { 0 };
        let (tunnel, changes) = underlay.encapsulation.ensure_link(&self.rtnl, &underlay)?;
        let (mut tunnels, more_changes) = underlay.flannel.ensure_links(&self.rtnl, &underlay)?;
        tunnels.extend(tunnel);
        link_changes += changes + more_changes;
        if underlay.wireguard.is_some() {
            let (link, changes) = wireguard::Tunnel::ensure_link(&self.rtnl, &underlay)?;
            tunnels.push(link);
            link_changes += changes;
        } else {
            link_changes += encapsulation::remove_link(&self.rtnl, WIREGUARD, wireguard::DRIVER)?.iter().len();
        }
        // In a large cluster, two plans at once would be the agent's peak of memory.
        self.applied = None;
        let (layout, (served, encrypted, items, refused)) =
            (rules::layout(&self.settings, &underlay), Default::default());
        let mut applied = Applied { underlay, tunnels, layout, peers: served, encrypted, items, refused };
        for (name, _) in peers.iter() {
            let items = applied.plan(name, peers, &mut outcome.warnings);
            applied.items.extend(items);
        }
        applied.items.extend(items::of_own(&applied.underlay).into_iter().map(|item| (item.slot(), item)));
        self.table.mark_dirty();
        outcome.changes = link_changes + self.sync_table(&applied, Deltas::new(), peers)?;

        let mut present = Vec::from_iter(self.rtnl.our_routes()?.into_iter().map(Item::Route));
        for link in &applied.tunnels {
            // flannel's daemon would not put back an entry that we removed.
            let is_shared = flannel::is_link_name(&link.name)
                && (self.inputs.flannel.has_daemon || applied.underlay.flannel.role == Role::Returning);
            let entries = self.rtnl.neighbours(link)?.into_iter().map(|entry| Item::Neighbour(link.index, entry));
            present.extend(entries.filter(|item| !is_shared || applied.items.contains_key(&item.slot())));
        }
        let mut difference = Difference::between(present, &applied.items);
        if !peers.is_current() {
            difference.only_fill_gaps();
        }
        applied.refused = self.apply(&applied, difference, outcome);
        if leaves_flannel {
            outcome.changes += flannel::remove_links(&self.rtnl)?.len();
        }
        // Last, so that the node never forwards without its guards.
        for family in applied.underlay.ranges.iter().map(|range| IpFamily::of(range.addr())) {
            outcome.changes += usize::from(!self.rtnl.forwards(family)?);
            self.rtnl.enable_forwarding(family)?;
        }
        // IPv4 goes by the setting of the link by which a packet arrives, which network managers write.
        let has_ipv4 = applied.underlay.ranges.iter().any(|range| range.addr().is_ipv4());
        for link in applied.tunnels.iter().chain([&applied.underlay.uplink]).filter(|_| has_ipv4) {
            if self.rtnl.link_at(link.index)?.is_some_and(|link| !link.forwards_ipv4) {
                self.rtnl.enable(link, Ipv4Setting::Forwarding)?;
                outcome.changes += 1;
            }
        }
        self.applied = Some(applied);
        Ok(())
    }

    fn converge_some(&mut self, names: &BTreeSet<Name>, peers: &Peers, outcome: &mut Outcome) -> Result<()> {
        let Some(mut applied) = self.applied.take() else { return Ok(()) };
        let (mut present, mut wanted) = (Vec::new(), Items::new());
        for name in names {
            present.extend(applied.peers.remove(name).map(|peer| applied.items_of(&peer)).unwrap_or_default());
            present.extend(applied.encrypted.remove(name).into_iter().flatten().flat_map(wireguard::range_items));
            wanted.extend(applied.plan(name, peers, &mut outcome.warnings));
        }
        // Two nodes can share an address. They are then always among the changed together.
        present.retain(|item| applied.items.remove(&item.slot()).is_some());
        let mut difference = Difference::between(present, &wanted);
        applied.items.extend(wanted);
        difference.retry(mem::take(&mut applied.refused), &applied.items);
        outcome.changes = self.sync_table(&applied, rules::deltas(&difference), peers)?;
        applied.refused = self.apply(&applied, difference, outcome);
        self.applied = Some(applied);
        Ok(())
    }

    fn sync_table(&mut self, Applied { layout, items, .. }: &Applied, deltas: Deltas, peers: &Peers) -> Result<usize> {
        let keeps_others = !peers.is_current();
        let wanted = Wanted { layout, listing: &rules::Elements(items), deltas, keeps_others };
        Ok(self.table.sync(&self.netfilter, wanted)?)
    }

    /// Changes routes and neighbours, and returns what the kernel refused. It adds before it removes, so that traffic
    /// always has a way.
    fn apply(&self, applied: &Applied, mut difference: Difference, outcome: &mut Outcome) -> Difference {
        let (rtnl, tunnel) = (&self.rtnl, |index: &u32| applied.tunnels.iter().find(|link| link.index == *index));
        let mut is_refused = |attempt: kernel::Result<()>| {
            outcome.changes += usize::from(attempt.is_ok());
            attempt.map_err(|error| outcome.refusals.push(error)).is_err()
        };
        difference.puts.retain(|put| match put {
            (Item::Neighbour(link, entry), _) => {
                tunnel(link).is_some_and(|it| is_refused(rtnl.put_neighbour(it, *entry)))
            }
            (Item::Route(new), Some(Item::Route(old))) => is_refused(rtnl.replace_our_route(old, new)),
            (Item::Route(route), _) => is_refused(rtnl.add_our_route(route)),
            _ => false,
        });
        difference.removals.retain(|item| match item {
            Item::Neighbour(link, entry) => {
                tunnel(link).is_some_and(|it| is_refused(rtnl.delete_neighbour(it, *entry)))
            }
            Item::Route(route) => is_refused(rtnl.delete_main_route(route)),
            _ => false,
        });
        difference.puts.shrink_to_fit();
        difference
    }
}

impl Applied {
    /// Decides how a node is served, if it is, and returns what that takes.
    fn plan(&mut self, name: &Name, peers: &Peers, warnings: &mut Vec<Warning>) -> Items {
        let ours = &self.underlay.annotation;
        let mut ranges = peers.get(name).map(|node| peers.encrypted_ranges(ours, node)).unwrap_or_default();
        ranges.retain(|range| self.underlay.has_family_of(range));
        let mut items = Vec::from_iter(ranges.iter().copied().flat_map(wireguard::range_items));
        if !ranges.is_empty() {
            self.encrypted.insert(name.clone(), ranges);
        }
        if let Some(peer) = plan::peer(peers, name, ours, warnings) {
            items.extend(self.items_of(&peer));
            self.peers.insert(name.clone(), peer);
        }
        items.into_iter().map(|item| (item.slot(), item)).collect()
    }

    fn items_of(&self, peer: &Peer) -> Vec<Item> {
        items::of_peer(&self.underlay, &self.tunnels, peer)
    }
}
