//! The kernel objects that a plan comes to. Pure.

use std::collections::HashMap;
use std::net::IpAddr;

use ipnet::IpNet;
use kernel::{Hop, Mac, MainRoute, Neighbour};

use crate::Path;
use crate::plan::link_local;

/// One thing in the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Item {
    /// A range to which pods keep their source address.
    PodRange(IpNet),
    /// An address from which tunnel packets are accepted.
    Endpoint(IpAddr),
    /// An entry of the tunnel.
    Neighbour(Neighbour),
    Route(MainRoute),
}

/// The place of an [`Item`]. No two nodes that are served want the same one. They sort in the order of adding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Slot {
    PodRange(IpNet),
    Endpoint(IpAddr),
    Remote(Mac),
    Host(IpAddr),
    Route(IpNet),
}

pub type Items = HashMap<Slot, Item>;

impl Item {
    pub fn slot(&self) -> Slot {
        match *self {
            Self::PodRange(range) => Slot::PodRange(range),
            Self::Endpoint(address) => Slot::Endpoint(address),
            Self::Neighbour(Neighbour::Remote(mac, _)) => Slot::Remote(mac),
            Self::Neighbour(Neighbour::Host(address, _)) => Slot::Host(address),
            Self::Route(route) => Slot::Route(route.destination),
        }
    }
}

/// The indexes of the links that routes go through.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Links {
    pub uplink: u32,
    pub tunnel: Option<u32>,
}

/// Without the route, a packet for an address that no pod has would go back out to the default gateway.
pub fn of_own(ranges: &[IpNet], endpoint: Option<IpAddr>) -> Vec<Item> {
    let per_range = |range: &IpNet| [Item::PodRange(*range), Item::Route(MainRoute::ours(*range, Hop::Unreachable))];
    ranges.iter().flat_map(per_range).chain(endpoint.map(Item::Endpoint)).collect()
}

/// A peer that is reached directly is still a known end of the tunnel, so that a change of path loses nothing.
pub fn of_peer(paths: &[(IpNet, Path)], endpoint: Option<IpAddr>, mac: Mac, links: Links) -> Vec<Item> {
    let mut items = Vec::from_iter(endpoint.filter(|_| links.tunnel.is_some()).map(Item::Endpoint));
    for &(range, path) in paths {
        items.push(Item::PodRange(range));
        match (path, links.tunnel) {
            (Path::Direct(address), _) => {
                items.push(Item::Route(MainRoute::ours(range, Hop::Via(address, links.uplink))))
            }
            (Path::Tunnel(endpoint), Some(tunnel)) => {
                // IPv6 takes no router that lies inside its own route.
                let gateway = if range.addr().is_ipv4() { range.addr() } else { link_local(mac) };
                items.push(Item::Neighbour(Neighbour::Remote(mac, endpoint)));
                items.push(Item::Neighbour(Neighbour::Host(gateway, mac)));
                items.push(Item::Route(MainRoute::ours(range, Hop::Via(gateway, tunnel))));
            }
            _ => {}
        }
    }
    items
}

/// What it takes to get from one state of the kernel to another.
#[derive(Debug, Default)]
pub struct Difference {
    /// Each with what it replaces, in the order in which to add them: a route after what it depends on.
    pub puts: Vec<(Item, Option<Item>)>,
    /// In the order in which to remove them.
    pub removals: Vec<Item>,
}

impl Difference {
    pub fn between(present: impl IntoIterator<Item = Item>, wanted: &Items) -> Self {
        let (mut difference, mut found) = (Self::default(), Items::new());
        for item in present {
            // An interrupted change can leave two routes to one place. The right one stays.
            let spare = match (wanted.get(&item.slot()), found.get(&item.slot())) {
                (None, _) => Some(item),
                (Some(right), Some(other)) if other == right => Some(item).filter(|item| item != right),
                (Some(_), _) => found.insert(item.slot(), item).filter(|other| *other != item),
            };
            difference.removals.extend(spare);
        }
        let missing = wanted.iter().filter(|(slot, item)| found.get(slot) != Some(item));
        difference.puts = missing.map(|(slot, item)| (*item, found.get(slot).copied())).collect();
        difference.puts.sort_unstable_by_key(|(item, _)| item.slot());
        difference.removals.sort_unstable_by_key(|item| std::cmp::Reverse(item.slot()));
        difference
    }

    /// Keeps only what fills a gap.
    pub fn only_fill_gaps(&mut self) {
        self.puts.retain(|(_, replaced)| replaced.is_none());
        self.removals.clear();
    }

    pub fn len(&self) -> usize {
        self.puts.len() + self.removals.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::tunnel_mac;

    #[test]
    fn tunnel_macs_never_change() {
        let mac = |ranges: &[&str]| tunnel_mac(ranges.iter().map(|range| range.parse().unwrap())).to_string();
        assert_eq!(mac(&["fd00::/64", "10.244.1.0/24"]), "02:70:0a:f4:01:00");
        assert_eq!(mac(&["fd00::/64"]), "8e:36:36:8b:c0:f7");
    }

    #[test]
    fn of_two_routes_to_one_place_the_right_one_stays() {
        let via = |host: u8| {
            Item::Route(MainRoute::ours("10.0.0.0/24".parse().unwrap(), Hop::Via([192, 0, 2, host].into(), 2)))
        };
        let wanted = Items::from([(via(1).slot(), via(1))]);
        for present in [[via(1), via(2)], [via(2), via(1)]] {
            let Difference { puts, removals } = Difference::between(present, &wanted);
            assert_eq!((puts, removals), (vec![], vec![via(2)]));
        }
    }
}
