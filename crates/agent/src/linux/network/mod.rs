//! The node's links, routes and rules, brought in line with what is known of the cluster.

mod items;
mod notices;
pub(crate) mod ruleset;
mod site;
pub(crate) mod tunnel;

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;

use cluster::{Change, Warning};
use ipnet::IpNet;
use kernel::{IpFamily, LinkId, Netfilter, Rtnl};

use crate::peers::{Name, Peers};
use crate::plan::{self, Peer};
use crate::{Advert, Node, Path, Result, Settings};
use items::{Difference, Item, Items, Links};
use ruleset::Ruleset;
pub(crate) use site::Site;
pub use tunnel::TUNNEL;

/// A range must hold the tunnel's address, the gateway, a pod and the broadcast address.
const FEWEST_HOST_BITS: u8 = 2;

/// The network of the host on which it was opened.
#[derive(Debug)]
pub struct Network {
    settings: Settings,
    rtnl: Rtnl,
    netfilter: Netfilter,
    peers: Peers,
    /// Whether the nodes are from a list of the API server's. Older knowledge may only fill gaps.
    is_current: bool,
    applied: Option<Applied>,
    /// Whether the kernel may differ from `applied`.
    is_in_doubt: bool,
}

/// What we have asked the kernel for.
#[derive(Debug)]
struct Applied {
    site: Site,
    tunnel: Option<LinkId>,
    ruleset: Ruleset,
    peers: HashMap<Name, Peer>,
    items: Items,
}

/// What a pass did.
#[derive(Debug, Default)]
pub struct Outcome {
    /// How many things it changed in the kernel.
    pub changes: usize,
    /// Whether it looked at everything, and not only at the nodes that have changed.
    pub is_complete: bool,
    /// Whether its changes were for a change in the kernel alone, and none in the cluster or the node's addresses.
    pub is_repair: bool,
    /// Nodes that it skipped or cannot reach.
    pub warnings: Vec<Warning>,
    /// Single routes and entries that the kernel refused. The rest are in place.
    pub refusals: Vec<kernel::Error>,
}

impl Network {
    /// Connects to the calling thread's network namespace, from which the other methods must be called too.
    pub fn open(settings: Settings) -> Result<Self> {
        let peers = Peers::new(&settings.node_name, settings.backend);
        let (rtnl, netfilter) = (Rtnl::open()?, Netfilter::open()?);
        Ok(Self { settings, rtnl, netfilter, peers, is_current: false, applied: None, is_in_doubt: true })
    }

    /// Takes in news of the cluster's Nodes. The first must be a list.
    pub fn see(&mut self, change: Change<Node>) {
        self.is_in_doubt |= !self.is_current;
        self.is_current = true;
        self.peers.see(change);
    }

    /// Takes in the Nodes as they once were. Until [`Network::see`] is called, no peer is removed or changed.
    pub(crate) fn recall(&mut self, nodes: Vec<Node>) {
        self.peers.see(Change::Listed(nodes));
    }

    /// Has the next pass read the kernel, instead of trusting it.
    pub(crate) fn doubt(&mut self) {
        self.is_in_doubt = true;
    }

    /// Brings the kernel in line. A change of one peer costs the same however many there are.
    pub fn converge(&mut self) -> Result<Outcome> {
        let changed = self.peers.take_changed();
        let is_own_change = changed.contains(self.settings.node_name.as_str());
        // Should this pass fail, the next one reads everything.
        let is_in_doubt = std::mem::replace(&mut self.is_in_doubt, true);
        let site = if is_in_doubt || is_own_change { Some(self.survey()?) } else { None };
        let is_same_site = self.applied.as_ref().is_some_and(|it| site.as_ref().is_none_or(|site| *site == it.site));
        let outcome = match site.filter(|_| is_in_doubt || !is_same_site) {
            Some(site) => Outcome { is_repair: is_same_site && changed.is_empty(), ..self.converge_all(site)? },
            None => self.converge_some(&changed)?,
        };
        self.is_in_doubt = false;
        Ok(outcome)
    }

    /// What to publish, given the families that probes have proved. `None` before the first pass.
    pub fn advert(&self, proven: Vec<IpFamily>) -> Option<Advert> {
        let mut advert = self.site()?.advert.clone();
        advert.direct = proven;
        Some(advert)
    }

    /// The way to each range of each peer that is served.
    pub fn paths(&self) -> impl Iterator<Item = (&str, IpNet, Path)> {
        let peers = self.applied.iter().flat_map(|applied| &applied.peers);
        peers.flat_map(|(name, peer)| peer.paths.iter().map(|(range, path)| (&**name, *range, *path)))
    }

    pub(crate) fn site(&self) -> Option<&Site> {
        self.applied.as_ref().map(|applied| &applied.site)
    }

    pub(crate) fn peers(&self) -> &Peers {
        &self.peers
    }

    pub(crate) fn served_peers(&self) -> usize {
        self.applied.as_ref().map_or(0, |applied| applied.peers.len())
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.settings
    }

    pub(crate) fn is_current(&self) -> bool {
        self.is_current
    }

    pub(crate) fn netfilter(&self) -> &Netfilter {
        &self.netfilter
    }

    fn survey(&self) -> Result<Site> {
        Site::survey(&self.rtnl, &self.settings, plan::own(&self.peers, &self.settings.node_name, FEWEST_HOST_BITS)?)
    }

    fn converge_all(&mut self, site: Site) -> Result<Outcome> {
        let mut outcome = Outcome { is_complete: true, ..Outcome::default() };
        let ruleset = Ruleset::new(&self.settings, &site);
        let members = ruleset.read(&self.netfilter)?;
        let (tunnel, changes) = tunnel::ensure(&self.rtnl, &self.settings, &site)?;
        let endpoint = site.advert.endpoint().filter(|_| tunnel.is_some());
        let own_items = items::of_own(&site.ranges, endpoint);
        // In a large cluster, two plans at once would be the agent's peak of memory.
        self.applied = None;
        let mut applied = Applied { site, tunnel, ruleset, peers: HashMap::new(), items: Items::new() };
        for (name, _) in self.peers.iter() {
            let items = applied.plan(name, &self.peers, &mut outcome.warnings);
            applied.items.extend(items.into_iter().map(|item| (item.slot(), item)));
        }
        applied.items.extend(own_items.into_iter().map(|item| (item.slot(), item)));

        let afresh = members.is_none();
        let routes = self.rtnl.our_routes()?.into_iter().map(Item::Route);
        let neighbours = applied.tunnel.as_ref().map_or(Ok(Vec::new()), |link| self.rtnl.neighbours(link))?;
        let present = members.into_iter().flatten().chain(routes).chain(neighbours.into_iter().map(Item::Neighbour));
        let mut difference = Difference::between(present, &applied.items);
        if !self.is_current {
            difference.only_fill_gaps();
        }
        outcome.changes = changes + usize::from(afresh) + difference.len();
        outcome.refusals = self.apply(&applied, afresh, &difference)?;
        // Last, so that the node never forwards without its guards.
        for family in applied.site.ranges.iter().map(|range| IpFamily::of(range.addr())) {
            outcome.changes += usize::from(!self.rtnl.forwards(family)?);
            self.rtnl.enable_forwarding(family)?;
        }
        self.applied = Some(applied);
        Ok(outcome)
    }

    fn converge_some(&mut self, names: &BTreeSet<Name>) -> Result<Outcome> {
        let mut outcome = Outcome::default();
        let Some(mut applied) = self.applied.take() else { return Ok(outcome) };
        let (mut present, mut wanted) = (Vec::new(), Items::new());
        for name in names {
            present.extend(applied.peers.remove(name).map(|peer| applied.items_of(&peer)).unwrap_or_default());
            let items = applied.plan(name, &self.peers, &mut outcome.warnings);
            wanted.extend(items.into_iter().map(|item| (item.slot(), item)));
        }
        present.iter().for_each(|item| _ = applied.items.remove(&item.slot()));
        let difference = Difference::between(present, &wanted);
        applied.items.extend(wanted);
        outcome.changes = difference.len();
        let refusals = self.apply(&applied, false, &difference);
        self.applied = Some(applied);
        refusals.map(|refusals| Outcome { refusals, ..outcome })
    }

    /// Adds before it removes, so that traffic always has a way.
    fn apply(&self, applied: &Applied, afresh: bool, difference: &Difference) -> Result<Vec<kernel::Error>> {
        let added: Vec<_> = difference.puts.iter().map(|(item, _)| *item).collect();
        applied.ruleset.write(&self.netfilter, afresh, &difference.removals, &added)?;
        let (rtnl, tunnel) = (&self.rtnl, applied.tunnel.as_ref());
        let puts = difference.puts.iter().map(|put| match (put, tunnel) {
            ((Item::Neighbour(entry), _), Some(tunnel)) => rtnl.put_neighbour(tunnel, *entry),
            ((Item::Route(new), Some(Item::Route(old))), _) => rtnl.replace_our_route(old, new),
            ((Item::Route(route), _), _) => rtnl.add_our_route(route),
            _ => Ok(()),
        });
        let removals = difference.removals.iter().map(|item| match (item, tunnel) {
            (Item::Neighbour(entry), Some(tunnel)) => rtnl.delete_neighbour(tunnel, *entry),
            (Item::Route(route), _) => rtnl.delete_our_route(route),
            _ => Ok(()),
        });
        Ok(puts.chain(removals).filter_map(Result::err).collect())
    }
}

impl Applied {
    /// Decides how a node is served, if it is, and returns what that takes.
    fn plan(&mut self, name: &Name, peers: &Peers, warnings: &mut Vec<Warning>) -> Vec<Item> {
        let Some(peer) = plan::peer(peers, name, &self.site.advert, warnings) else { return Vec::new() };
        let items = self.items_of(&peer);
        self.peers.insert(name.clone(), peer);
        items
    }

    fn items_of(&self, peer: &Peer) -> Vec<Item> {
        let links = Links { uplink: self.site.uplink.index, tunnel: self.tunnel.as_ref().map(|link| link.index) };
        let mut items = items::of_peer(&peer.paths, peer.endpoint, peer.mac, links);
        // A family that our pods lack may be turned off on this host.
        let is_spoken = |address: IpAddr| self.site.ranges.iter().any(|it| it.addr().is_ipv4() == address.is_ipv4());
        items.retain(|item| match item.slot() {
            items::Slot::Route(range) => is_spoken(range.addr()),
            items::Slot::Host(address) => is_spoken(address),
            _ => true,
        });
        items
    }
}
