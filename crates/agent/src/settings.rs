//! What an operator can choose.

use std::fmt;
use std::net::IpAddr;
use std::num::NonZeroU16;
use std::path::PathBuf;
use std::time::Duration;

use address::IpFamily;
use ipnet::IpNet;
use policy::Isolation;
use serde::{Deserialize, Serialize};

/// How pod traffic gets from node to node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Backend {
    /// Through the tunnel, except on a segment that is known to carry pod addresses.
    #[default]
    Auto,
    /// By a route to each node, all of which must be on one segment.
    Direct,
    /// Through the tunnel.
    Vxlan,
    /// By someone else's routes, such as a cloud's.
    None,
    /// Another node's, of a later release. That node knows ours, so we reach it as ours has it.
    #[serde(other)]
    Unknown,
}

impl Backend {
    pub(crate) fn has_tunnel(self) -> bool {
        matches!(self, Self::Auto | Self::Vxlan)
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Auto => "auto",
            Self::Direct => "direct",
            Self::Vxlan => "vxlan",
            Self::None => "none",
            Self::Unknown => "unknown",
        })
    }
}

/// How pod traffic between nodes is encrypted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Encryption {
    /// It is not.
    #[default]
    None,
    /// By the kernel's WireGuard.
    Wireguard,
}

/// The agent's flags about the network. They are part of the saved state.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[allow(missing_docs, reason = "each is the flag of its name")]
pub struct Settings {
    pub node_name: String,
    pub backend: Backend,
    pub interface: Option<String>,
    pub mtu: Option<u32>,
    pub cluster_cidr: Vec<IpNet>,
    pub non_masquerade_cidr: Vec<IpNet>,
    pub vxlan_id: u32,
    pub vxlan_port: u16,
    pub vxlan_checksum_offload: bool,
    pub isolation: Isolation,
    pub policy_audit: bool,
    #[serde(skip)]
    pub cluster_dns: Vec<IpAddr>,
    #[serde(skip)]
    pub dns_grace: Duration,
    #[serde(skip)]
    pub encryption: Encryption,
    #[serde(skip)]
    pub wireguard_port: NonZeroU16,
    #[serde(skip)]
    pub services: bool,
    /// With none, the Node's own.
    #[serde(skip)]
    pub nodeport_addresses: Vec<IpNet>,
    #[serde(skip)]
    pub has_fast_path: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            node_name: String::new(),
            backend: Backend::Auto,
            interface: None,
            mtu: None,
            cluster_cidr: Vec::new(),
            non_masquerade_cidr: Vec::new(),
            // The only port, and the lowest identifier, that Windows accepts.
            vxlan_id: 4096,
            vxlan_port: 4789,
            vxlan_checksum_offload: true,
            isolation: Isolation::default(),
            policy_audit: false,
            cluster_dns: Vec::new(),
            dns_grace: Duration::from_secs(120),
            encryption: Encryption::None,
            wireguard_port: NonZeroU16::new(51820).expect("it is not 0"),
            services: false,
            nodeport_addresses: Vec::new(),
            has_fast_path: true,
        }
    }
}

impl Settings {
    /// The destinations of a family to which pods keep their address, besides the nodes' ranges.
    pub(crate) fn unmasqueraded(&self, family: IpFamily) -> Vec<IpNet> {
        let is_off = |family: IpFamily| self.non_masquerade_cidr.contains(&family.everything());
        if is_off(IpFamily::V4) || is_off(family) {
            return vec![family.everything()];
        }
        self.non_masquerade_cidr.iter().filter(|net| IpFamily::of(net.addr()) == family).map(IpNet::trunc).collect()
    }
}

/// Where the container runtime looks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Folders {
    /// For plugins.
    pub bin: PathBuf,
    /// For configs.
    pub conf: PathBuf,
}
