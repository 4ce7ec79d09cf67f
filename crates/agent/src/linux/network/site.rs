//! This node's place in the underlay: its link, its addresses, and the MTU that follows.

use std::net::IpAddr;

use ipnet::IpNet;
use kernel::{Address, Hop, IpFamily, Link, LinkId, Rtnl};

use crate::{Advert, Error, Node, Result, Settings};

/// Outer IP, UDP and VXLAN headers, and the inner Ethernet header.
const TUNNEL_OVERHEAD: (u32, u32) = (50, 70);
const SMALLEST_MTU: (u32, u32) = (576, 1280);

/// All about this node that the plan for any peer depends on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Site {
    pub ranges: Vec<IpNet>,
    pub uplink: LinkId,
    /// With the proofs that the other nodes know of, which may lag behind our own.
    pub advert: Advert,
}

impl Site {
    pub fn survey(rtnl: &Rtnl, settings: &Settings, own: &Node) -> Result<Self> {
        let mut usable = rtnl.all_addresses()?;
        usable.retain(|it| {
            it.is_global() && !it.is_duplicate() && !own.ranges.iter().any(|r| r.contains(&it.net.addr()))
        });
        let uplink = find_uplink(rtnl, settings, own, &usable)?;
        usable.retain(|address| address.link == uplink.id.index);

        let mut addresses: Vec<_> = IpFamily::ALL.into_iter().filter_map(|it| choose(own, &usable, it)).collect();
        // A family in which the node has no InternalIP may not reach the others.
        addresses.sort_by_key(|net| !own.addresses.iter().any(|it| it.is_ipv4() == net.addr().is_ipv4()));
        let Some(endpoint) = addresses.first().map(IpNet::addr) else {
            let message = format!("link {} has no address; give it one, or set --interface to another", uplink.id);
            return Err(Error::unfit("NoUplink", message));
        };
        let mtu = pod_mtu(settings, own, &uplink, endpoint)?;
        let mut advert = Advert::new(settings.backend, uplink.id.name.clone(), addresses, mtu);
        advert.isolation = settings.isolation;
        if let Some(published) = own.published().filter(|it| it.backend == advert.backend) {
            let stands = |family: &IpFamily| published.address(*family) == advert.address(*family);
            advert.direct = published.direct.iter().copied().filter(stands).collect();
        }
        Ok(Self { ranges: own.ranges.clone(), uplink: uplink.id, advert })
    }
}

/// The default route comes last: on many virtual machines it leads to a NAT adapter with the same address on all.
fn find_uplink(rtnl: &Rtnl, settings: &Settings, own: &Node, addresses: &[Address]) -> Result<Link> {
    if let Some(name) = &settings.interface {
        let missing = || Error::unfit("NoUplink", format!("there is no link {name:?}; correct --interface"));
        return rtnl.link(name)?.ok_or_else(missing);
    }
    let holders = own.addresses.iter().flat_map(|wanted| addresses.iter().filter(|it| it.net.addr() == *wanted));
    let mut holders: Vec<_> = holders.filter_map(|it| rtnl.link_at(it.link).transpose()).collect::<Result<_, _>>()?;
    // kube-proxy's IPVS mode, and some routing daemons, put the node's address on such a link as well.
    holders.sort_by_key(|link| link.is_loopback() || link.kind == "dummy");
    if let Some(link) = holders.into_iter().next() {
        return Ok(link);
    }
    // The address has changed, and the kubelet has yet to say so.
    if let Some(link) = own.published().map_or(Ok(None), |advert| rtnl.link(&advert.interface))? {
        return Ok(link);
    }
    let defaults = rtnl.main_routes(|route| route.destination.prefix_len() == 0)?;
    let best = defaults.iter().min_by_key(|route| (route.destination, route.metric));
    let link = match best.map(|route| route.hop) {
        Some(Hop::Via(_, link) | Hop::Link(link)) => rtnl.link_at(link)?,
        _ => None,
    };
    let message = "no link has the node's InternalIP or a default route; set the kubelet's --node-ip, or --interface";
    link.ok_or_else(|| Error::unfit("NoUplink", message))
}

/// The InternalIP, else the address that we have been using, else the link's main one.
fn choose(own: &Node, addresses: &[Address], family: IpFamily) -> Option<IpNet> {
    let published = own.published().and_then(|advert| advert.address(family));
    let rank = |it: &&Address| (!own.addresses.contains(&it.net.addr()), Some(it.net) != published, it.is_auxiliary());
    addresses.iter().filter(|it| IpFamily::of(it.net.addr()) == family).min_by_key(rank).map(|it| it.net)
}

fn pod_mtu(settings: &Settings, own: &Node, uplink: &Link, endpoint: IpAddr) -> Result<u32> {
    let overhead = IpFamily::of(endpoint).pick(TUNNEL_OVERHEAD.0, TUNNEL_OVERHEAD.1);
    let most = uplink.mtu.min(u16::MAX.into()).saturating_sub(if settings.backend.has_tunnel() { overhead } else { 0 });
    let least = if own.range(IpFamily::V6).is_some() { SMALLEST_MTU.1 } else { SMALLEST_MTU.0 };
    let (link, mtu) = (&uplink.id, settings.mtu.unwrap_or(most));
    let message = match mtu {
        _ if mtu > most => format!("--mtu {mtu} is more than the {most} that link {link} leaves for pods; lower it"),
        _ if mtu < least => format!("pods would have an MTU of {mtu}, and need {least}; raise --mtu or that of {link}"),
        _ => return Ok(mtu),
    };
    Err(Error::unfit("InvalidMTU", message))
}
