//! HNS' objects, independent of the version that spells them.

use std::fmt;
use std::net::IpAddr;

use address::Mac;
use ipnet::IpNet;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Guid, Policy};

/// How a network carries packets.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(from = "String")]
pub enum NetworkKind {
    /// On the host's own segment, behind the host's MAC.
    L2Bridge,
    /// The same, with even local packets sent by way of the segment.
    L2Tunnel,
    /// In VXLAN.
    Overlay,
    /// Any other, by its name.
    Other(String),
}

impl From<String> for NetworkKind {
    fn from(name: String) -> Self {
        let mut known = [Self::L2Bridge, Self::L2Tunnel, Self::Overlay].into_iter();
        known.find(|kind| kind.to_string().eq_ignore_ascii_case(&name)).unwrap_or(Self::Other(name))
    }
}

impl fmt::Display for NetworkKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::L2Bridge => "L2Bridge",
            Self::L2Tunnel => "L2Tunnel",
            Self::Overlay => "Overlay",
            Self::Other(name) => name,
        })
    }
}

/// A network that exists.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Network {
    /// Its id.
    pub id: Guid,
    /// Its name.
    pub name: String,
    /// Its kind.
    pub kind: NetworkKind,
    /// Its subnets.
    pub subnets: Vec<Subnet>,
    /// The host's address on its adapter, once that has come back after the network's creation.
    pub management_address: Option<IpAddr>,
    /// An overlay's MAC in the tunnel. This and the rest are known only through V2.
    pub router_mac: Option<Mac>,
    /// An overlay's UDP port, if it was given one.
    pub vxlan_port: Option<u16>,
    /// Whether the host can reach an overlay's endpoints.
    pub has_host_route: bool,
    /// An overlay's ways to other hosts.
    pub remote_subnets: Vec<RemoteSubnet>,
}

/// A network's range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subnet {
    /// The range.
    pub prefix: IpNet,
    /// Its router.
    pub gateway: Option<IpAddr>,
    /// In an overlay, its VXLAN identifier.
    pub isolation_id: Option<u32>,
}

/// A network to create.
#[derive(Clone, Debug)]
pub struct NewNetwork<'a> {
    /// Its name.
    pub name: &'a str,
    /// Its kind.
    pub kind: NetworkKind,
    /// Its range.
    pub subnet: Subnet,
    /// The adapter that it takes over.
    pub adapter: &'a str,
    /// An overlay's UDP port.
    pub vxlan_port: Option<u16>,
}

/// The way from an overlay to another host's range.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct RemoteSubnet {
    /// The range.
    pub destination_prefix: IpNet,
    /// The VXLAN identifier.
    pub isolation_id: u32,
    /// The other host's address.
    pub provider_address: IpAddr,
    /// Its MAC in the tunnel.
    #[serde(rename = "DistributedRouterMacAddress", serialize_with = "serialize_mac")]
    pub router_mac: Mac,
}

/// A container's, or the host's, port on a network.
#[derive(Clone, Debug, Default)]
pub struct Endpoint {
    /// Its id, once it exists.
    pub id: Guid,
    /// Its name.
    pub name: String,
    /// Its network.
    pub network: Guid,
    /// Its addresses. HNS chooses for a new one that has none.
    pub addresses: Vec<IpAddr>,
    /// Its routers, at most one of each family.
    pub gateways: Vec<IpAddr>,
    /// Its MAC. HNS chooses for a new one that has none.
    pub mac: Option<Mac>,
    /// Its resolver's settings.
    pub dns: Dns,
    /// Its policies, less any that this crate cannot read.
    pub policies: Vec<Policy>,
    /// The namespace that it is in.
    pub namespace: Option<Guid>,
    /// The containers that it is attached to, which only V1 tells.
    pub containers: Vec<String>,
    /// Whether it only stands for something on another host, as kube-proxy's do.
    pub is_remote: bool,
}

/// A resolver's settings.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Dns {
    /// The local domain.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub domain: String,
    /// The domains to try for a short name.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub search: Vec<String>,
    /// The servers.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub server_list: Vec<String>,
    /// Options, for which V1 has no place.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub options: Vec<String>,
}

/// A MAC as HNS spells it.
pub(crate) fn dashed(mac: Mac) -> String {
    mac.to_string().replace(':', "-").to_uppercase()
}

fn serialize_mac<S: Serializer>(mac: &Mac, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&dashed(*mac))
}

/// For a value that HNS may leave empty. One odd object of someone else's must not make a whole list unreadable.
pub(crate) fn lenient<'de, D: Deserializer<'de>, T: serde::de::DeserializeOwned>(
    from: D,
) -> Result<Option<T>, D::Error> {
    Ok(serde_json::from_value(serde_json::Value::deserialize(from)?).ok())
}
