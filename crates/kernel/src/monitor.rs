//! Hearing of changes as the kernel makes them.

use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};

use libc::{
    RTM_DELADDR, RTM_DELLINK, RTM_DELNEIGH, RTM_DELROUTE, RTM_NEWADDR, RTM_NEWLINK, RTM_NEWNEIGH, RTM_NEWNETCONF,
    RTM_NEWROUTE, RTNLGRP_IPV4_IFADDR, RTNLGRP_IPV4_NETCONF, RTNLGRP_IPV4_ROUTE, RTNLGRP_IPV6_IFADDR,
    RTNLGRP_IPV6_NETCONF, RTNLGRP_IPV6_ROUTE, RTNLGRP_LINK, RTNLGRP_NEIGH,
};

use crate::error::{Attempt, Result};
use crate::netlink::{Payload, Socket};
use crate::rtnl::settings::stops_forwarding;
use crate::{Address, Link, LinkId, MainRoute, Neighbour, Netfilter, nft};

/// Whether a thing has come or gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// It is new, or has changed.
    Present,
    /// It has been removed.
    Gone,
}

/// A change. IPv4 routes that go because their link or address did have no notice of their own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Notice {
    /// Of a link.
    Link(Fate, LinkId),
    /// Of an address on the link with this index.
    Address(Fate, u32, IpAddr),
    /// Of a route in the main table.
    Route(Fate, MainRoute),
    /// Of an entry on the link with this index. One that has gone may lack its MAC, and need not have been permanent.
    Neighbour(Fate, u32, Neighbour),
    /// Forwarding has been turned off for a family.
    ForwardingStopped,
    /// Of something in the nftables table with this name.
    Table(Fate, String),
    /// There were too many to keep, and so anything may have happened.
    Missed,
}

/// A subscription to changes in one network namespace. Its descriptor is readable when there are any.
#[derive(Debug)]
pub struct Monitor {
    socket: Socket,
    parse: fn(u16, Payload<'_>) -> Option<Notice>,
}

impl Monitor {
    /// Subscribes to links, addresses, routes, neighbours and forwarding.
    pub fn of_routing() -> Result<Self> {
        let ipv4 = [RTNLGRP_IPV4_IFADDR, RTNLGRP_IPV4_ROUTE, RTNLGRP_IPV4_NETCONF];
        let ipv6 = [RTNLGRP_IPV6_IFADDR, RTNLGRP_IPV6_ROUTE, RTNLGRP_IPV6_NETCONF];
        let socket = Socket::subscribe(None, &[&[RTNLGRP_LINK, RTNLGRP_NEIGH], &ipv4[..], &ipv6].concat());
        let socket = socket.doing(|| "subscribe to changes of links and routes".into())?;
        Ok(Self { socket, parse: parse_routing })
    }

    /// Subscribes to the changes of nftables that are not made through `own`.
    pub fn of_nftables(own: &Netfilter) -> Result<Self> {
        let action = || "subscribe to changes of nftables".to_owned();
        let socket = Socket::subscribe(Some(rustix::net::netlink::NETFILTER), &[libc::NFNLGRP_NFTABLES as u32]);
        let socket = socket.and_then(|socket| socket.ignore(own.0.port()?).map(|()| socket));
        Ok(Self { socket: socket.doing(action)?, parse: nft::parse_notice })
    }

    /// Shows `visit` the notices that are waiting, without waiting for more.
    pub fn drain(&self, mut visit: impl FnMut(Notice)) -> Result<()> {
        let is_whole = self.socket.drain(|kind, payload| (self.parse)(kind, payload).into_iter().for_each(&mut visit));
        if !is_whole.doing(|| "read the kernel's notices".into())? {
            visit(Notice::Missed);
        }
        Ok(())
    }
}

impl AsFd for Monitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

pub(crate) fn parse_routing(kind: u16, message: Payload<'_>) -> Option<Notice> {
    let is_removal = matches!(kind, RTM_DELLINK | RTM_DELADDR | RTM_DELROUTE | RTM_DELNEIGH);
    let fate = if is_removal { Fate::Gone } else { Fate::Present };
    match kind {
        RTM_NEWLINK | RTM_DELLINK => Some(Notice::Link(fate, Link::parse(message)?.id)),
        RTM_NEWADDR | RTM_DELADDR => {
            Some(Notice::Address(fate, message.u32_at(4)?, Address::parse(message)?.net.addr()))
        }
        RTM_NEWROUTE | RTM_DELROUTE => Some(Notice::Route(fate, MainRoute::parse(message)?)),
        RTM_DELNEIGH => Neighbour::parse_removed(message).map(|(link, entry)| Notice::Neighbour(fate, link, entry)),
        RTM_NEWNEIGH => Neighbour::parse(message).map(|(link, entry)| Notice::Neighbour(fate, link, entry)),
        RTM_NEWNETCONF => stops_forwarding(message).then_some(Notice::ForwardingStopped),
        _ => None,
    }
}
