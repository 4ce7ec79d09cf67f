//! Addresses in our ranges that another network has given out.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use ipnet::IpNet;
use kernel::{Hop, Rtnl};
use store::HOST_LINK_PREFIX;

use super::cni_config::NETWORK;
use crate::Result;

/// `host-local` has a folder here for each network.
const LEASES: &str = "/var/lib/cni/networks";

pub fn own_folder() -> PathBuf {
    Path::new(LEASES).join(NETWORK)
}

/// The lease files of other networks that lie in `ranges`.
pub fn files(ranges: &[IpNet]) -> Result<Vec<(IpAddr, PathBuf)>> {
    let mut leases = Vec::new();
    for network in super::list(LEASES.as_ref())?.into_iter().filter(|name| name != NETWORK) {
        let folder = Path::new(LEASES).join(network);
        for name in super::list(&folder)? {
            let address = name.parse().ok().filter(|address| ranges.iter().any(|range| range.contains(address)));
            leases.extend(address.map(|address| (address, folder.join(name))));
        }
    }
    Ok(leases)
}

/// Those that have a lease, or a route to a link that is not ours. Calico and Cilium keep no lease files.
pub fn held(rtnl: &Rtnl, ranges: &[IpNet]) -> Result<BTreeSet<IpAddr>> {
    let mut held: BTreeSet<_> = files(ranges)?.into_iter().map(|(address, _)| address).collect();
    let is_host_in_range = |net: IpNet| net == net.addr().into() && ranges.iter().any(|range| range.contains(&net));
    let own = super::list(&own_folder())?;
    for route in rtnl.main_routes(|route| is_host_in_range(route.destination))? {
        let address = route.destination.addr();
        let is_for_pods = !ranges.iter().any(|range| super::cni_config::gateway(*range) == address);
        if let Hop::Link(index) = route.hop
            && is_for_pods
            && own.binary_search(&address.to_string()).is_err()
            && rtnl.link_at(index)?.is_some_and(|link| !link.id.name.starts_with(HOST_LINK_PREFIX))
        {
            held.insert(address);
        }
    }
    Ok(held)
}
