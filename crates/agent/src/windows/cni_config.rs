//! The config of a Windows node's pods.

use address::{IpFamily, step};
use hcn::{Api, NetworkKind, Policy};
use ipnet::IpNet;
use serde_json::{Value, json};

use super::WindowsSettings;
use super::site::Site;
use crate::Settings;

pub fn plugin(site: &Site) -> &'static str {
    if site.network.kind == NetworkKind::Overlay { "win-overlay" } else { "win-bridge" }
}

pub fn cni_config(settings: &Settings, windows: &WindowsSettings, site: &Site) -> Value {
    let is_ipv4 = |range: &IpNet| range.addr().is_ipv4();
    let mut to_host: Vec<_> = windows.service_ranges.iter().copied().filter(is_ipv4).collect();
    let spared = settings.cluster_cidr.iter().chain(&to_host).chain(&settings.non_masquerade_cidr);
    let spared: Vec<_> = spared.copied().filter(is_ipv4).collect();
    let mut range = json!({"subnet": site.range});
    if site.network.kind != NetworkKind::Overlay {
        // The host's endpoint has the address before this, and the host is reached through it.
        range["rangeStart"] = json!(step(site.range.network(), 3));
        to_host.push(IpNet::V4(site.uplink.net.addr().into()));
    }
    let masquerade = (!spared.contains(&IpFamily::V4.everything())).then(|| Policy::outbound_nat(&spared));
    let policies = masquerade.into_iter().chain(to_host.into_iter().map(Policy::route_to_host));
    let policies = policies.map(|policy| json!({"name": "EndpointPolicy", "value": policy.to_json(Api::V2)}));
    json!({
        "cniVersion": "1.0.0",
        "cniVersions": ["1.0.0", "1.1.0"],
        "name": windows.network,
        "plugins": [{
            "type": plugin(site),
            "capabilities": {"portMappings": true, "dns": true},
            "ipam": {"type": "podwire", "ranges": [[range]]},
            "policies": Vec::from_iter(policies),
        }],
    })
}
