//! Which of the kernel's events mean that the network may no longer be as we made it. Pure.

use std::net::IpAddr;

use address::NodeRange;
use kernel::Event;

use super::items::Item;
use super::{Applied, rules};
use crate::nodes::annotation::is_host_address;

/// How much an event puts in doubt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Doubt {
    Nothing,
    /// Whether our routing rules are needed, and in their place.
    RoutingRules,
    /// Which link and addresses the node would choose. That is cheap to find out.
    Underlay,
    Everything,
}

impl Applied {
    /// Our own changes come back as events too. They agree with the plan, and so put nothing in doubt.
    pub(super) fn doubt(&self, event: &Event, internal_ips: &[IpAddr]) -> Doubt {
        let (underlay, uplink) = (&self.underlay, &self.underlay.uplink);
        let is_tunnel = |index: &u32| self.tunnels.iter().any(|link| link.index == *index);
        let wanted = |item: Item| self.items.get(&item.slot());
        let contradicts = |item: Item| wanted(item).is_some_and(|wanted| *wanted != item);
        let is_disturbed = match event {
            Event::Link(link) => {
                let is_named = link.name == uplink.name || underlay.tunnel_names().contains(&link.name);
                is_named || link.index == uplink.index || is_tunnel(&link.index)
            }
            Event::NewAddress(link, address) if is_tunnel(link) => {
                is_host_address(*address) && !underlay.ranges.iter().any(|it| NodeRange(*it).tunnel() == *address)
            }
            // IPv4 routes go with an address, and there is no event for them.
            Event::DeletedAddress(link, address) if is_tunnel(link) || *link == uplink.index && address.is_ipv4() => {
                true
            }
            Event::NewAddress(link, address) | Event::DeletedAddress(link, address) => {
                let is_candidate = *link == uplink.index || internal_ips.contains(address);
                return if is_candidate { Doubt::Underlay } else { Doubt::Nothing };
            }
            Event::NewRoute(route) => contradicts(Item::Route(*route)),
            Event::DeletedRoute(route) => wanted(Item::Route(*route)) == Some(&Item::Route(*route)),
            Event::NewNeighbour(link, entry) => contradicts(Item::Neighbour(*link, *entry)),
            Event::DeletedNeighbour(link, entry) => wanted(Item::Neighbour(*link, *entry)).is_some(),
            Event::RoutingRule => return Doubt::RoutingRules,
            Event::Table(name) => name == rules::TABLE.name,
            Event::TrafficControl => false,
            Event::ForwardingStopped | Event::Missed => true,
        };
        if is_disturbed { Doubt::Everything } else { Doubt::Nothing }
    }
}

#[cfg(test)]
mod tests {
    use kernel::LinkId;

    use super::*;
    use crate::{Settings, Underlay};

    #[test]
    fn only_an_address_that_can_take_routes_with_it_calls_for_a_pass_over_every_peer() {
        let underlay = Underlay::example(&Settings::default(), &["10.244.1.0/24"]);
        let (uplink, tunnel, other) = (underlay.uplink.index, 8, 9);
        let (layout, peers, encrypted, items, refused) = Default::default();
        let tunnels = vec![LinkId { index: tunnel, name: crate::TUNNEL.into() }];
        let applied = Applied { underlay, tunnels, layout, peers, encrypted, items, refused };
        let (new, deleted) = (Event::NewAddress as fn(_, _) -> _, Event::DeletedAddress as fn(_, _) -> _);
        for (event, link, address, doubt) in [
            (new, uplink, "2001:db8::1", Doubt::Underlay),
            (new, uplink, "192.0.2.1", Doubt::Underlay),
            (deleted, uplink, "2001:db8::9", Doubt::Underlay),
            (deleted, uplink, "192.0.2.1", Doubt::Everything),
            (new, tunnel, "10.244.1.0", Doubt::Nothing),
            (new, tunnel, "fe80::1", Doubt::Nothing),
            (new, tunnel, "10.9.9.9", Doubt::Everything),
            (deleted, tunnel, "10.244.1.0", Doubt::Everything),
            (new, other, "10.9.9.9", Doubt::Nothing),
            (new, other, "192.0.2.1", Doubt::Underlay),
        ] {
            let event = event(link, address.parse().unwrap());
            assert_eq!(applied.doubt(&event, &[[192, 0, 2, 1].into()]), doubt, "{event:?}");
        }
    }
}
