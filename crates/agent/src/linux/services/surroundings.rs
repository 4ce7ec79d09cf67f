//! What the plan must know of this node, and what Services need of its kernel.

use std::net::IpAddr;
use std::thread;

use cluster::Api;
use ipnet::IpNet;
use kernel::sysctl::Sysctl;
use kernel::{Protocol, Rtnl};
use services::{Destination, Place, Surroundings};
use tracing::warn;

use super::kube_proxy::IPVS_LINK;
use crate::{Node, Peers, Result, Settings};

const DNS_PORT: u16 = 53;
const FLOWS_PER_CORE: i64 = 32_768;
const FEWEST_FLOWS: i64 = 131_072;
const TCP_TIMEOUTS: [(&str, i64); 2] = [("established", 24 * 60 * 60), ("close_wait", 60 * 60)];

pub fn survey(
    settings: &Settings,
    api: &Api,
    (own, peers): (&Node, &Peers),
    service_ranges: Vec<IpNet>,
) -> Result<Surroundings> {
    let (host, port) = api.server();
    let mut ports = vec![(Protocol::Tcp, port)];
    if host.parse::<IpAddr>().is_err() {
        ports.extend([(Protocol::Udp, DNS_PORT), (Protocol::Tcp, DNS_PORT)]);
    }
    let at = |&address| ports.iter().map(move |&(protocol, port)| Destination { address, protocol, port });
    Ok(Surroundings {
        node: own.name.clone(),
        zone: own.labels.get(Place::ZONE_LABEL).map(String::from),
        pod_ranges: own.ranges.clone(),
        addresses: own.addresses.clone(),
        node_port_addresses: node_port_addresses(settings, own)?,
        service_ranges,
        api_server: peers.api_addresses().iter().flat_map(at).collect(),
    })
}

fn node_port_addresses(Settings { nodeport_addresses: ranges, .. }: &Settings, own: &Node) -> Result<Vec<IpAddr>> {
    if ranges.is_empty() {
        return Ok(if own.addresses.is_empty() { &own.external_addresses } else { &own.addresses }.clone());
    }
    let rtnl = Rtnl::open()?;
    let ipvs = rtnl.link(IPVS_LINK)?.map(|link| link.id.index);
    let held = rtnl.all_addresses()?.into_iter().filter(|it| it.is_global() && Some(it.link) != ipvs);
    // The tunnel's and the gateway's come and go with pods.
    let is_wanted = |it: &IpAddr| {
        ranges.iter().any(|range| range.contains(it)) && !own.ranges.iter().any(|range| range.contains(it))
    };
    let mut addresses = Vec::from_iter(held.map(|it| it.net.addr()).filter(is_wanted));
    addresses.sort_unstable();
    addresses.dedup();
    Ok(addresses)
}

/// Gives connection tracking what kube-proxy would. Its table must be in use, or the settings are not there.
pub fn tune_tracking() {
    let cores = thread::available_parallelism().map_or(1, |count| count.get() as i64);
    let (most, wanted) = (Sysctl::conntrack("max"), FEWEST_FLOWS.max(cores * FLOWS_PER_CORE));
    let mut settings =
        Vec::from(TCP_TIMEOUTS.map(|(state, seconds)| (Sysctl::conntrack(&format!("tcp_timeout_{state}")), seconds)));
    settings.extend(most.get().is_some_and(|present| present < wanted).then_some((most, wanted)));
    for (setting, value) in settings {
        // A node that is itself a container cannot change the machine's.
        setting.set(value).unwrap_or_else(|error| warn!(%error, "connection tracking is left as it is"));
    }
}
