//! What a plugin may ask its runtime.

use std::net::IpAddr;

use cni::{Code, ContainerId, Error, Result};
use serde::{Deserialize, Serialize};

/// A runtime's knowledge of its sandboxes.
pub trait Host: Send + Sync {
    /// The path of a sandbox's network namespace. It is an error if the sandbox is not running.
    ///
    /// On Windows it is the namespace's GUID, or with Docker the network mode of the sandbox or of any other container.
    fn netns(&self, id: &ContainerId) -> Result<String>;

    /// The node's ports that are to lead to it.
    fn port_mappings(&self, id: &ContainerId) -> Result<Vec<PortMapping>>;

    /// The addresses that the runtime itself has given it, for when the plugin knows none.
    fn addresses(&self, _: &ContainerId) -> Result<Vec<IpAddr>> {
        Ok(Vec::new())
    }
}

/// A port of the node that leads to a pod, as the `portMappings` capability has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PortMapping {
    /// The node's port. A mapping with 0 is passed over.
    pub host_port: u16,
    /// The pod's port.
    pub container_port: u16,
    /// The protocol.
    pub protocol: Protocol,
    /// The node's address; `None` for all.
    #[serde(rename = "hostIP", skip_serializing_if = "Option::is_none")]
    pub host_ip: Option<IpAddr>,
}

/// A transport protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs, reason = "they need no introduction")]
pub enum Protocol {
    Tcp,
    Udp,
    Sctp,
}

impl std::str::FromStr for Protocol {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        serde_json::from_value(text.to_ascii_lowercase().into()).map_err(|_| "use tcp, udp or sctp")
    }
}

/// The same answers for every sandbox, for a program that handles one.
#[derive(Clone, Debug, Default)]
pub struct FixedHost {
    /// The network namespace; empty if there is none.
    pub netns: String,
    /// The ports.
    pub ports: Vec<PortMapping>,
}

impl Host for FixedHost {
    fn netns(&self, id: &ContainerId) -> Result<String> {
        let missing = || Error::new(Code::INVALID_NETNS, format!("no network namespace is known for sandbox {id}"));
        Some(self.netns.clone()).filter(|path| !path.is_empty()).ok_or_else(missing)
    }

    fn port_mappings(&self, _: &ContainerId) -> Result<Vec<PortMapping>> {
        Ok(self.ports.clone())
    }
}
