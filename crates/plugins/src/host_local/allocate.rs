//! Choosing and leasing a pod's addresses.

use std::net::IpAddr;

use cni::{AddResult, AttachmentId, Code, IpConfig};
use ipnet::IpNet;
use store::{Error, Leases, Result};

use super::config::{Pool, Settings};
use crate::call::{Call, conflict, invalid};

/// Leases one address from each pool, all or none. `record` is told of them before any is written, so that a lease
/// never exists without the means to prove it stale.
pub fn allocate(
    call: &Call<'_>,
    settings: &Settings,
    id: &AttachmentId,
    record: impl FnOnce(Vec<IpNet>) -> Result<()>,
) -> Result<AddResult> {
    if settings.pools.is_empty() {
        return Err(invalid("ipam: no IP ranges specified; set ipam.ranges, or have the runtime pass ipRanges"));
    }
    let mut leases = Leases::open(&call.node.store, call.network(), &settings.folder)?;
    if leases.first_use_since_boot() {
        // What cannot be cleared now is tried again when addresses run short.
        call.node.reclaim(call.network(), &mut leases).map_or_else(store::warn, drop);
    }
    let is_ours = |address: &IpAddr| settings.pools.iter().any(|pool| pool.ranges.range_of(*address).is_some());
    if let Some(address) = leases.held_by(id)?.into_iter().find(is_ours) {
        let AttachmentId { container_id, ifname } = id;
        let problem = format!("{address} has been allocated to {container_id}, duplicate allocation is not allowed");
        return Err(conflict(format!("{problem}; send DEL for its {ifname} first")));
    }
    let ips = choose_reclaiming(call, settings, &mut leases)?;
    record(ips.iter().map(|ip| ip.address).collect())?;

    let mut written = Vec::new();
    let outcome = ips.iter().enumerate().try_for_each(|(number, ip)| {
        leases.create(ip.address.addr(), id)?;
        written.push(ip.address.addr());
        leases.set_cursor(number, ip.address.addr())
    });
    if outcome.is_err() {
        written.into_iter().for_each(|address| leases.remove(address).unwrap_or_else(store::warn));
    }
    outcome.map(|()| AddResult {
        ips,
        routes: settings.routes.clone(),
        dns: settings.dns.clone(),
        ..AddResult::default()
    })
}

/// Picks free addresses. Only if there are none does it look for leases that are stale.
pub fn choose_reclaiming(call: &Call<'_>, settings: &Settings, leases: &mut Leases) -> Result<Vec<IpConfig>> {
    if let Ok(ips) = choose(settings, leases) {
        return Ok(ips);
    }
    leases.rescan()?;
    loop {
        let remaining = call.node.reclaim(call.network(), leases)?;
        match choose(settings, leases) {
            Err(_) if call.node.await_any_gone(&remaining)? => {}
            outcome => return outcome,
        }
    }
}

fn choose(settings: &Settings, leases: &Leases) -> Result<Vec<IpConfig>> {
    let from_pool = |(number, pool): (usize, &Pool)| {
        let is_free = |(address, _): &(IpAddr, _)| !leases.is_taken(*address);
        let free = match pool.wanted {
            Some(address) => pool.ranges.range_of(address).map(|range| (address, range)).filter(is_free),
            None => pool.ranges.addresses_after(leases.cursor(number)).find(is_free),
        };
        let (address, range) = free.ok_or_else(|| shortage(pool, leases))?;
        Ok(IpConfig { address: range.net(address), gateway: Some(range.gateway), interface: None })
    };
    settings.pools.iter().enumerate().map(from_pool).collect()
}

fn shortage(Pool { ranges, wanted }: &Pool, leases: &Leases) -> Error {
    let Some(address) = *wanted else {
        let cure =
            format!("delete pods or widen the range; the leases in {} name their holders", leases.folder().display());
        return Error::new(Code::RANGE_FULL, format!("no IP addresses available in range set: {ranges}; {cure}"));
    };
    let holder = leases.holder(address).ok().flatten().map(|holder| holder.container_id).unwrap_or_default();
    conflict(format!("requested IP address {address} is not available: container {holder:?} holds it; ask for another"))
}
