//! The VXLAN link.

use ipnet::IpNet;
use kernel::sysctl::Sysctl;
use kernel::{AddressOptions, IpFamily, Link, LinkChange, LinkId, LinkKind, NewLink, Rtnl, Vxlan};

use super::site::Site;
use crate::plan::tunnel_mac;
use crate::{Error, Result, Settings};

/// The name of the VXLAN link.
pub const TUNNEL: &str = "podwire0";

/// Makes the link as it should be, or removes it if the backend has none. Returns it, and how many changes that took.
pub fn ensure(rtnl: &Rtnl, settings: &Settings, site: &Site) -> Result<(Option<LinkId>, usize)> {
    let local = site.advert.endpoint().filter(|_| settings.backend.has_tunnel());
    let wanted = local.map(|local| Vxlan { id: settings.vxlan_id, port: settings.vxlan_port, local });
    let mut changes = 0;
    let mut found = find(rtnl)?;
    if let Some(link) = found.take_if(|link| wanted.is_none() || link.vxlan != wanted) {
        rtnl.delete_links(&[link.id])?;
        changes += 1;
    }
    let Some(wanted) = wanted else { return Ok((None, changes)) };

    let (mac, mtu) = (Some(tunnel_mac(site.ranges.iter().copied())), site.advert.mtu);
    let shape = LinkChange { mac, mtu: Some(mtu), ..LinkChange::default() };
    let link = match found {
        Some(link) => link,
        None => {
            let link = NewLink { name: TUNNEL, kind: LinkKind::Vxlan(wanted), settings: shape };
            rtnl.create_link(&link).map_err(|error| explain(error, wanted))?
        }
    };
    rtnl.set_checksum_offload(&link.id, settings.vxlan_checksum_offload)?;
    // Setting the MAC, even to what it is, would flush the link's neighbours.
    let change = LinkChange { mac: mac.filter(|_| link.mac != mac), up: Some(true), ..shape };
    if change.mac.is_some() || link.mtu != mtu || !link.is_up() {
        rtnl.change_link(&link.id, change).map_err(|error| explain(error, wanted))?;
        changes += 1;
    }
    changes += ensure_addresses(rtnl, &link, &site.ranges)?;
    Ok((Some(link.id), changes))
}

/// The link, if it exists.
pub fn find(rtnl: &Rtnl) -> Result<Option<Link>> {
    match rtnl.link(TUNNEL)? {
        Some(link) if link.kind != "vxlan" => {
            Err(Error::unfit("TunnelConflict", format!("link {TUNNEL} exists and is not VXLAN; rename or delete it")))
        }
        found => Ok(found),
    }
}

/// It holds the first address of each range, which no pod gets, so that replies to the node come through it too.
fn ensure_addresses(rtnl: &Rtnl, link: &Link, ranges: &[IpNet]) -> Result<usize> {
    let wanted: Vec<_> = ranges.iter().map(|range| IpNet::from(range.addr())).collect();
    if wanted.iter().any(|net| net.addr().is_ipv6()) && link.ipv6.is_some_and(|state| state.disabled) {
        Sysctl::of_link(IpFamily::V6, TUNNEL, "disable_ipv6").set(0)?;
    }
    let present: Vec<_> = rtnl.addresses(&link.id, None)?.iter().filter(|it| it.is_global()).map(|it| it.net).collect();
    let options = AddressOptions { no_subnet_route: true, ..AddressOptions::default() };
    let mut changes = 0;
    for net in wanted.iter().filter(|net| !present.contains(net)) {
        rtnl.add_address(&link.id, *net, options)?;
        changes += 1;
    }
    for net in present.iter().filter(|net| !wanted.contains(net)) {
        rtnl.delete_address(&link.id, *net)?;
        changes += 1;
    }
    Ok(changes)
}

fn explain(error: kernel::Error, Vxlan { id, port, .. }: Vxlan) -> Error {
    if !error.already_exists() && !error.is_address_in_use() {
        return error.into();
    }
    let problem = format!("another tunnel or program uses UDP port {port}, or VXLAN identifier {id} on it");
    Error::unfit("TunnelConflict", format!("{problem}; remove that, or set --vxlan-port on every node"))
}
