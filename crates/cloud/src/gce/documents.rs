//! The parts of the API's resources that we read.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv6Addr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::ROUTE_DESCRIPTION;
use crate::{Alias, Instance, InstanceId, Route, is_label};

/// Pods get the first part of an interface's /96.
const POD_PREFIX_V6: u8 = 112;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct InstanceDocument {
    name: String,
    zone: String,
    can_ip_forward: bool,
    network_interfaces: Vec<Interface>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Interface {
    pub name: String,
    pub fingerprint: String,
    pub alias_ip_ranges: Vec<AliasDocument>,
    network: String,
    ipv6_address: Option<String>,
    ipv6_access_configs: Vec<AccessConfig>,
}

#[derive(Clone, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct AliasDocument {
    ip_cidr_range: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    subnetwork_range_name: Option<String>,
    /// Whatever else another party's alias has must go back as it came.
    #[serde(flatten)]
    rest: serde_json::Map<String, serde_json::Value>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct AccessConfig {
    external_ipv6: Option<String>,
}

impl From<&Alias> for AliasDocument {
    fn from(Alias { range, source }: &Alias) -> Self {
        Self { ip_cidr_range: range.to_string(), subnetwork_range_name: source.clone(), rest: serde_json::Map::new() }
    }
}

impl InstanceDocument {
    pub fn interface(&self) -> Option<&Interface> {
        self.network_interfaces.iter().find(|interface| interface.name == "nic0").or(self.network_interfaces.first())
    }

    pub fn to_instance(&self) -> Instance {
        let Some(interface) = self.interface() else { return Instance::default() };
        let alias = |it: &AliasDocument| {
            Some(Alias { range: range(&it.ip_cidr_range)?, source: it.subnetwork_range_name.clone() })
        };
        let external = interface.ipv6_access_configs.iter().filter_map(|config| config.external_ipv6.as_ref());
        let ipv6 =
            interface.ipv6_address.iter().chain(external).find_map(|it| it.split('/').next()?.parse::<Ipv6Addr>().ok());
        Instance {
            network: relative(&interface.network).into(),
            aliases: interface
                .alias_ip_ranges
                .iter()
                .filter_map(alias)
                .filter(|it| it.range.addr().is_ipv4())
                .collect(),
            ipv6: ipv6.map(|address| IpNet::new_assert(address.into(), POD_PREFIX_V6).trunc()),
            can_forward: self.can_ip_forward,
        }
    }
}

/// One page of a list.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Page<T: Default> {
    #[serde(default)]
    items: T,
    pub next_page_token: Option<String>,
}

pub type InstancePage = Page<BTreeMap<String, Zone>>;
pub type RoutePage = Page<Vec<RouteDocument>>;

#[derive(Deserialize)]
pub struct Zone {
    #[serde(default)]
    instances: Vec<InstanceDocument>,
}

impl InstancePage {
    pub fn into_instances(self, project: &str) -> Vec<(InstanceId, Instance)> {
        let convert = |it: InstanceDocument| {
            let zone = it.zone.rsplit('/').next().unwrap_or_default().into();
            (InstanceId { account: project.into(), zone, name: it.name.clone() }, it.to_instance())
        };
        self.items.into_values().flat_map(|zone| zone.instances).map(convert).collect()
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RouteDocument {
    name: String,
    description: String,
    network: String,
    dest_range: String,
    next_hop_instance: String,
}

impl RoutePage {
    /// The server's filter only saves bytes. What may be deleted is decided here.
    pub fn into_routes(self, network: &str, prefix: &str) -> Vec<Route> {
        let is_ours = |it: &RouteDocument| {
            it.name.starts_with(prefix)
                && is_label(&it.name)
                && it.description == ROUTE_DESCRIPTION
                && relative(&it.network) == network
        };
        let convert = |it: RouteDocument| {
            let next_hop = match relative(&it.next_hop_instance).split('/').collect::<Vec<_>>()[..] {
                ["projects", account, "zones", zone, "instances", name] => {
                    Some(InstanceId { account: account.into(), zone: zone.into(), name: name.into() })
                }
                _ => None,
            };
            Some(Route { destination: range(&it.dest_range)?, name: it.name, next_hop })
        };
        self.items.into_iter().filter(is_ours).filter_map(convert).collect()
    }
}

/// A resource's URL from `projects/` on. The API writes it under several hosts.
pub fn relative(url: &str) -> &str {
    if url.starts_with("projects/") { url } else { url.find("/projects/").map_or(url, |slash| &url[slash + 1..]) }
}

fn range(text: &str) -> Option<IpNet> {
    text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)).ok().map(|range| range.trunc())
}
