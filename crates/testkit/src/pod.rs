//! A pod as its runtime knows it.

use std::net::IpAddr;

use serde_json::{Value, json};

use crate::{Family, Netns, items, text};

/// One attachment: what a runtime tells plugins about a pod, and what they answered. It dereferences to the
/// pod's [`Netns`].
#[derive(Clone, Debug)]
pub struct Pod {
    /// `CNI_CONTAINERID`.
    pub id: String,
    /// `CNI_IFNAME`.
    pub ifname: String,
    /// `CNI_NETNS`.
    pub netns_path: String,
    /// `CNI_ARGS`.
    pub args: String,
    /// Values for `runtimeConfig`, by capability.
    pub capabilities: Value,
    /// The result of ADD, or null before it.
    pub result: Value,
    netns: Netns,
}

impl Pod {
    pub(crate) fn new(id: &str, netns_path: &str, netns: Netns) -> Self {
        Self {
            id: id.to_owned(),
            ifname: "eth0".to_owned(),
            netns_path: netns_path.to_owned(),
            args: String::new(),
            capabilities: json!({}),
            result: Value::Null,
            netns,
        }
    }

    /// Gives the value of a capability, for the plugins that declare it.
    pub fn with(mut self, capability: &str, value: Value) -> Self {
        self.capabilities[capability] = value;
        self
    }

    /// Sets `CNI_ARGS`.
    pub fn with_args(self, args: &str) -> Self {
        Self { args: args.to_owned(), ..self }
    }

    /// Another interface of the same pod, not yet attached.
    pub fn interface(&self, ifname: &str) -> Self {
        Self { ifname: ifname.to_owned(), ..Self::new(&self.id, &self.netns_path, self.netns.clone()) }
    }

    /// The pod as a late DEL describes it: with no namespace and no result.
    pub fn forgotten(&self) -> Self {
        Self { netns_path: String::new(), result: Value::Null, ..self.clone() }
    }

    /// The result's first address of a family.
    #[track_caller]
    pub fn address(&self, family: Family) -> IpAddr {
        let addresses = items(&self.result["ips"]).iter().map(|ip| text(&ip["address"]));
        addresses
            .filter_map(|address| address.split('/').next()?.parse().ok())
            .find(|address| Family::of(*address) == family)
            .unwrap_or_else(|| panic!("no {family:?} address in {}", self.result))
    }

    /// The name of the host's end of the pod's veth pair, which the result lists just before the pod's.
    #[track_caller]
    pub fn host_link(&self) -> &str {
        let pair = items(&self.result["interfaces"]).windows(2).find(|pair| pair[1]["name"] == self.ifname);
        text(&pair.unwrap_or_else(|| panic!("no veth pair in {}", self.result))[0]["name"])
    }
}

impl std::ops::Deref for Pod {
    type Target = Netns;

    fn deref(&self) -> &Netns {
        &self.netns
    }
}
