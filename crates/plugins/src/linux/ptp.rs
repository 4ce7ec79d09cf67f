//! The routed topology: each pod has a cable of its own to the node, which is its gateway on that cable.

use cni::AddResult;
use ipnet::IpNet;
use kernel::{AddressOptions, IpFamily, Route, Rtnl};
use store::Result;

use crate::system::addressing::{self, gateways};
use crate::system::pod::{Pod, Veth};
use crate::system::veth::Wiring;
use crate::system::{forwarding, settle};

/// Gives both ends of a new veth their addresses and routes.
pub fn connect(wiring: &Wiring<'_>, result: &AddResult) -> Result<()> {
    let (host, link) = (wiring.host, &wiring.veth.host);
    if addressing::has_ipv6(result) { forwarding::ignore_advertisements(link) } else { forwarding::mute_ipv6(link) }?;
    for (_, gateway) in gateways(result) {
        wiring.prepare_router(link, gateway)?;
        host.add_address(&link.id, gateway.into(), AddressOptions::default())?;
    }
    host_routes(result).iter().try_for_each(|route| host.add_route(&link.id, route))?;
    wiring.raise(result, false, &pod_routes(result))?;
    settle::ipv6(host, &link.id, gateways(result).map(|(_, gateway)| gateway))
}

/// For CHECK.
pub fn verify(host: &Rtnl, pod: &Pod, veth: &Veth, result: &AddResult) -> Result<()> {
    addressing::verify_routes(&pod.rtnl, &veth.pod.id, &pod_routes(result))?;
    addressing::verify_addresses(host, &veth.host.id, gateways(result).map(|(_, gateway)| gateway.into()))?;
    addressing::verify_routes(host, &veth.host.id, &host_routes(result))?;
    gateways(result).try_for_each(|(_, gateway)| forwarding::verify(host, IpFamily::of(gateway)))
}

fn host_routes(result: &AddResult) -> Vec<Route> {
    result.ips.iter().map(|ip| Route::to_peer(ip.address.addr())).collect()
}

/// Only the gateway is on the pod's link. Even its own subnet lies beyond that.
fn pod_routes(result: &AddResult) -> Vec<Route> {
    let mut routes = Vec::new();
    for (address, gateway) in gateways(result) {
        let source = Some(address.addr());
        routes.push(Route { source, ..Route::on_link(IpNet::from(gateway)) });
        routes.push(Route { source, ..Route::new(address, Some(gateway)) });
    }
    routes.extend(addressing::routes(result));
    routes
}
