//! Hearing of changes as the kernel makes them.

use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};

use libc::{
    RTM_DELADDR, RTM_DELLINK, RTM_DELNEIGH, RTM_DELROUTE, RTM_DELRULE, RTM_NEWADDR, RTM_NEWLINK, RTM_NEWNEIGH,
    RTM_NEWNETCONF, RTM_NEWROUTE, RTM_NEWRULE, RTNLGRP_IPV4_IFADDR, RTNLGRP_IPV4_NETCONF, RTNLGRP_IPV4_ROUTE,
    RTNLGRP_IPV4_RULE, RTNLGRP_IPV6_IFADDR, RTNLGRP_IPV6_NETCONF, RTNLGRP_IPV6_ROUTE, RTNLGRP_IPV6_RULE, RTNLGRP_LINK,
    RTNLGRP_NEIGH,
};

use crate::error::{Attempt, Result};
use crate::netlink::{Payload, Socket};
use crate::rtnl::settings::stops_forwarding;
use crate::{Address, Link, LinkId, LocalRoute, MainRoute, Neighbour, Netfilter, nft};

/// A change. IPv4 routes that go because their link or address did have no event of their own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// A link has come, changed or gone.
    Link(LinkId),
    /// The link with this index has an address that is new or has been renewed.
    NewAddress(u32, IpAddr),
    /// It has lost one.
    DeletedAddress(u32, IpAddr),
    /// The main table has a new route.
    NewRoute(MainRoute),
    /// It has lost one.
    DeletedRoute(MainRoute),
    /// The link with this index has a new entry.
    NewNeighbour(u32, Neighbour),
    /// It has lost one, which may lack its MAC, and need not have been permanent.
    DeletedNeighbour(u32, Neighbour),
    /// A link's queues or filters have changed.
    TrafficControl,
    /// A routing rule has come or gone, or a [`LocalRoute`] has.
    RoutingRule,
    /// Forwarding has been turned off, for a family or for one link.
    ForwardingStopped,
    /// Something has changed in the nftables table with this name.
    Table(String),
    /// There were too many to keep, and so anything may have happened.
    Missed,
}

impl Event {
    /// Whether the nftables table with this name may have changed.
    pub fn concerns_table(&self, name: &str) -> bool {
        *self == Self::Missed || matches!(self, Self::Table(changed) if changed == name)
    }
}

/// A subscription to changes in one network namespace. Its descriptor is readable when there are any.
#[derive(Debug)]
pub struct Monitor {
    socket: Socket,
    parse: fn(u16, Payload<'_>) -> Option<Event>,
}

impl Monitor {
    /// Subscribes to links, addresses, routes, rules, neighbours, queues and forwarding.
    pub fn of_routing() -> Result<Self> {
        let ipv4 = [RTNLGRP_IPV4_IFADDR, RTNLGRP_IPV4_ROUTE, RTNLGRP_IPV4_RULE, RTNLGRP_IPV4_NETCONF];
        let ipv6 = [RTNLGRP_IPV6_IFADDR, RTNLGRP_IPV6_ROUTE, RTNLGRP_IPV6_RULE, RTNLGRP_IPV6_NETCONF];
        let socket =
            Socket::subscribe(None, &[&[RTNLGRP_LINK, RTNLGRP_NEIGH, libc::RTNLGRP_TC], &ipv4[..], &ipv6].concat());
        let socket = socket.doing(|| "subscribe to changes of links and routes".into())?;
        Ok(Self { socket, parse: parse_routing })
    }

    /// Subscribes to the changes of nftables that are not made through `own`.
    pub fn of_nftables(own: &Netfilter) -> Result<Self> {
        let socket = nft::Subscription::open(own).doing(|| "subscribe to changes of nftables".into())?;
        Ok(Self { socket, parse: nft::Subscription::parse })
    }

    /// Shows `visit` the events that are waiting, without waiting for more.
    pub fn drain(&self, mut visit: impl FnMut(Event)) -> Result<()> {
        let is_whole = self.socket.drain(|kind, payload| (self.parse)(kind, payload).into_iter().for_each(&mut visit));
        if !is_whole.doing(|| "read the kernel's events".into())? {
            visit(Event::Missed);
        }
        Ok(())
    }
}

impl AsFd for Monitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

pub(crate) fn parse_routing(kind: u16, message: Payload<'_>) -> Option<Event> {
    match kind {
        RTM_NEWLINK | RTM_DELLINK => Some(Event::Link(Link::parse(message)?.id)),
        RTM_NEWADDR => Some(Event::NewAddress(message.u32_at(4)?, Address::parse(message)?.net.addr())),
        RTM_DELADDR => Some(Event::DeletedAddress(message.u32_at(4)?, Address::parse(message)?.net.addr())),
        RTM_NEWROUTE | RTM_DELROUTE if LocalRoute::parse(message).is_some() => Some(Event::RoutingRule),
        RTM_NEWROUTE => MainRoute::parse(message).map(Event::NewRoute),
        RTM_DELROUTE => MainRoute::parse(message).map(Event::DeletedRoute),
        RTM_NEWNEIGH => Neighbour::parse(message).map(|(link, entry)| Event::NewNeighbour(link, entry)),
        RTM_DELNEIGH => Neighbour::parse_removed(message).map(|(link, entry)| Event::DeletedNeighbour(link, entry)),
        RTM_NEWRULE | RTM_DELRULE => Some(Event::RoutingRule),
        libc::RTM_NEWQDISC..=libc::RTM_DELTFILTER => Some(Event::TrafficControl),
        RTM_NEWNETCONF => stops_forwarding(message).then_some(Event::ForwardingStopped),
        _ => None,
    }
}
