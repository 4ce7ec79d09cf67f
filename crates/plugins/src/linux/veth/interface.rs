//! Addresses and routes on either end of a pod's veth, whatever the topology.

use std::net::IpAddr;

use cni::AddResult;
use ipnet::IpNet;
use kernel::sysctl::Sysctl;
use kernel::{AddressOptions, IpFamily, Ipv4Setting, Link, LinkChange, LinkId, Route, Rtnl};
use store::Result;

use crate::call::expect;
use crate::system::pod::{Pod, Veth};
use crate::system::{forwarding, settle};

/// A new veth, with access to both its ends.
pub struct Wiring<'a> {
    pub host: &'a Rtnl,
    pub pod: &'a Pod,
    pub veth: &'a Veth,
    /// Run IPv6 duplicate address detection in the pod.
    pub detects_duplicates: bool,
}

impl Wiring<'_> {
    /// Gives the pod's end its addresses and `routes`, brings it up, and waits until both ends pass packets.
    /// `subnet_on_link` is whether the pod may reach its subnet without a gateway.
    pub fn raise(&self, result: &AddResult, subnet_on_link: bool, routes: &[Route]) -> Result<()> {
        let (rtnl, link) = (&self.pod.rtnl, &self.veth.pod);
        if !result.ips.is_empty() {
            rtnl.enable(&link.id, Ipv4Setting::ArpNotify)?;
        }
        if has_ipv6(result) {
            self.pod.inside(|| self.tune_pod_ipv6())?;
        }
        let options = AddressOptions { detect_duplicates: self.detects_duplicates, no_subnet_route: !subnet_on_link };
        result.ips.iter().try_for_each(|ip| rtnl.add_address(&link.id, ip.address, options))?;
        rtnl.change_link(&link.id, LinkChange::UP)?;
        if self.detects_duplicates {
            // A route cannot name a source address that is still tentative.
            settle::link(rtnl, &link.id)?;
            settle::ipv6(rtnl, &link.id, result.ips.iter().map(|ip| ip.address.addr()))?;
        }
        // Routes go in first: once the link runs, the kernel holds its lock while the pod greets the whole bridge.
        routes.iter().try_for_each(|route| rtnl.add_route(&link.id, route))?;
        settle::link(self.host, &self.veth.host.id)?;
        settle::link(rtnl, &link.id).map(drop)
    }

    /// Tells the segment who holds the pod's addresses now. Call it once they are ready for use.
    pub fn announce(&self) -> Result<()> {
        let link = &self.veth.pod;
        self.pod.inside(|| Sysctl::of_link(IpFamily::V6, &link.id.name, "ndisc_notify").set_if_possible(1))?;
        // The kernel announces a link that comes up too early for a bridge to pass it on, and again if its MAC is set.
        Ok(self.pod.rtnl.change_link(&link.id, LinkChange { mac: link.mac, ..LinkChange::default() })?)
    }

    fn tune_pod_ipv6(&self) -> kernel::Result<()> {
        let link = &self.veth.pod;
        let ipv6 = |setting| Sysctl::of_link(IpFamily::V6, &link.id.name, setting);
        ipv6("accept_dad").set_if_possible(self.detects_duplicates.into())?;
        if self.detects_duplicates {
            // A hairpin port reflects the pod's own probe, which only the enhanced procedure recognises.
            ipv6("enhanced_dad").set_if_possible(1)?;
        }
        if link.ipv6.is_some_and(|state| state.disabled) {
            Sysctl::of_link(IpFamily::V6, "lo", "disable_ipv6").set(0)?;
            ipv6("disable_ipv6").set(0)?;
        }
        ipv6("keep_addr_on_down").set_if_possible(1)
    }

    /// Makes a link of the host the router for `gateway`'s family. Call it before the link has a carrier.
    pub fn prepare_router(&self, link: &Link, gateway: IpAddr) -> Result<()> {
        let family = IpFamily::of(gateway);
        if family == IpFamily::V6 {
            if !link.is_operational() {
                forwarding::skip_duplicate_detection(link)?;
            }
            if link.ipv6.is_some_and(|state| state.disabled) {
                Sysctl::of_link(family, &link.id.name, "disable_ipv6").set(0)?;
            }
        }
        Ok(self.host.enable_forwarding(family)?)
    }
}

pub fn has_ipv6(result: &AddResult) -> bool {
    result.ips.iter().any(|ip| ip.address.addr().is_ipv6())
}

/// Each address of the result that has a gateway, with it.
pub fn gateways(result: &AddResult) -> impl Iterator<Item = (IpNet, IpAddr)> {
    result.ips.iter().filter_map(|ip| Some((ip.address, ip.gateway?)))
}

/// The result's routes as the kernel takes them. One with no next hop uses the first gateway of its family.
pub fn routes(result: &AddResult) -> impl Iterator<Item = Route> {
    result.routes.iter().map(|route| {
        let in_family = |gateway: &IpAddr| gateway.is_ipv4() == route.dst.addr().is_ipv4();
        let on_link = Route::on_link(route.dst);
        let is_direct = route.scope.is_some_and(|scope| scope >= on_link.scope);
        let usual = gateways(result).map(|(_, gateway)| gateway).find(in_family).filter(|_| !is_direct);
        // A next hop of 0.0.0.0 is how configs say "on the link".
        let plain = Route::new(route.dst, route.gw.or(usual).filter(|gateway| !gateway.is_unspecified()));
        Route {
            scope: route.scope.unwrap_or(plain.scope),
            table: route.table.filter(|table| *table != 0).unwrap_or(plain.table),
            metric: route.priority.filter(|metric| *metric != 0),
            ..plain
        }
    })
}

/// For CHECK: a link has these addresses.
pub fn verify_addresses(rtnl: &Rtnl, link: &LinkId, mut wanted: impl Iterator<Item = IpNet>) -> Result<()> {
    let present = rtnl.addresses(link, None)?;
    wanted.try_for_each(|net| {
        expect(present.iter().any(|address| address.net == net), || format!("link {link} lacks the address {net}"))
    })
}

/// For CHECK: these routes go through a link. A later plugin, such as `sbr`, may have moved those of the main table.
pub fn verify_routes(rtnl: &Rtnl, link: &LinkId, wanted: &[Route]) -> Result<()> {
    let present = rtnl.routes(link)?;
    wanted.iter().try_for_each(|route| {
        let serves = |other: &Route| {
            (other.destination, other.gateway) == (route.destination, route.gateway)
                && (route.table == Route::MAIN_TABLE || route.table == other.table)
        };
        expect(present.iter().any(serves), || format!("link {link} lacks the route {route}"))
    })
}
