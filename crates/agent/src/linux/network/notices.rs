//! Which of the kernel's notices mean that the network may no longer be as we made it.

use kernel::{Fate, Notice};

use super::items::Item;
use super::{Network, TUNNEL, ruleset};

impl Network {
    /// Our own changes come back as notices too. They agree with the plan, and so disturb nothing.
    pub(crate) fn is_disturbed_by(&self, notice: &Notice) -> bool {
        let Some(applied) = &self.applied else {
            // Perhaps what we were waiting for.
            return matches!(notice, Notice::Address(..) | Notice::Missed);
        };
        let is_tunnel = |index| applied.tunnel.as_ref().is_some_and(|link| link.index == index);
        let is_ours = |index| index == applied.site.uplink.index || is_tunnel(index);
        let contradicts = |fate, item: Item| match (fate, applied.items.get(&item.slot())) {
            (Fate::Gone, Some(wanted @ Item::Route(_))) => *wanted == item,
            (Fate::Gone, wanted) => wanted.is_some(),
            (Fate::Present, wanted) => wanted.is_some_and(|wanted| *wanted != item),
        };
        match notice {
            Notice::Link(_, link) => {
                is_ours(link.index) || link.name == TUNNEL || link.name == applied.site.uplink.name
            }
            Notice::Address(_, link, address) => {
                is_ours(*link)
                    || self.is_in_doubt
                    || self.peers.own().is_some_and(|own| own.addresses.contains(address))
            }
            Notice::Route(fate, route) => contradicts(*fate, Item::Route(*route)),
            Notice::Neighbour(fate, link, entry) => is_tunnel(*link) && contradicts(*fate, Item::Neighbour(*entry)),
            Notice::Table(_, name) => name == ruleset::TABLE.name,
            Notice::ForwardingStopped | Notice::Missed => true,
        }
    }
}
