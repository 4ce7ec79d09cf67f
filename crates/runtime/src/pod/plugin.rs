//! The trait, and what passes through it.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use cni::{AddResult, AttachmentId, Code, ContainerId, Dns, Error, Result};
use ipnet::IpNet;

use super::Host;
use crate::{Container, Runtime, sys};

/// The name of a pod's interface.
pub(super) const INTERFACE: &str = "eth0";

/// Something that gives pods their network. Calls for different pods may come at once.
pub trait NetworkPlugin: Send + Sync {
    /// The name by which it is selected: a Kubernetes qualified name, such as `cni` or `example.com/mesh`.
    fn name(&self) -> &str;

    /// Called once, before anything else.
    fn init(&mut self, setup: &Setup) -> Result<()>;

    /// Takes in news about the node.
    fn event(&self, _: &Event) {}

    /// Fails, with the reason, while pods cannot be set up.
    fn status(&self) -> Result<()> {
        Ok(())
    }

    /// Gives a pod its network. The result is empty if the plugin has nothing to tell.
    fn set_up_pod(&self, pod: &Pod) -> Result<AddResult>;

    /// Gives the pod's network to one of its containers, which has just started. Only Docker on Windows needs this.
    fn set_up_container(&self, _: &Pod, _: &ContainerId) -> Result<()> {
        Ok(())
    }

    /// Undoes a set-up, or part of one. It must succeed if there is nothing to undo.
    fn tear_down_pod(&self, pod: &Pod) -> Result<()>;

    /// The pod's addresses; none if the plugin does not know them.
    fn pod_status(&self, pod: &Pod) -> Result<PodStatus>;

    /// Fails if a pod's network is no longer as it was set up, as far as the plugin can tell.
    fn check_pod(&self, _: &Pod) -> Result<()> {
        Ok(())
    }

    /// Frees what pods that have provably gone still hold.
    fn collect_garbage(&self) -> Result<()> {
        Ok(())
    }
}

/// What a plugin is initialised with.
#[derive(Clone)]
#[non_exhaustive]
pub struct Setup {
    /// Where to ask about a pod's sandbox.
    pub host: Arc<dyn Host>,
    /// How a pod reaches itself through a Service.
    pub hairpin_mode: HairpinMode,
    /// Destinations to which pods keep their address. A family that has none here is not masqueraded.
    pub non_masquerade_cidrs: Vec<IpNet>,
    /// The pods' MTU; `None` to choose one.
    pub mtu: Option<u32>,
    /// On Windows, the Docker network that each container joins by itself, on a host where they share no sandbox.
    pub container_network: Option<String>,
    /// How long one operation may take.
    pub timeout: Duration,
    /// Takes a line for the log, about something that stops nothing.
    pub warn: fn(&dyn fmt::Display),
}

impl Setup {
    /// The kubelet's defaults, with `container_network` from the variable `CONTAINER_NETWORK`. Warnings go to standard error.
    pub fn new(host: Arc<dyn Host>) -> Self {
        Self {
            host,
            hairpin_mode: HairpinMode::default(),
            non_masquerade_cidrs: vec![IpNet::new_assert([10, 0, 0, 0].into(), 8)],
            mtu: None,
            container_network: std::env::var("CONTAINER_NETWORK").ok().filter(|name| !name.is_empty()),
            timeout: Runtime::DEFAULT_TIMEOUT,
            warn: |warning| _ = std::io::Write::write_fmt(&mut std::io::stderr(), format_args!("{warning}\n")),
        }
    }
}

/// For a plugin that keeps its [`Setup`].
pub(super) fn initialised(setup: Option<&Setup>) -> Result<&Setup> {
    setup.ok_or_else(|| Error::new(Code::NOT_AVAILABLE, "the network plugin has not been initialised"))
}

/// How a pod's packets get back to it when it calls itself through a Service or a host port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum HairpinMode {
    /// By a flag on its port of the bridge.
    #[default]
    HairpinVeth,
    /// By a promiscuous bridge, as well.
    PromiscuousBridge,
    /// Nothing is arranged.
    None,
}

impl FromStr for HairpinMode {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "hairpin-veth" => Ok(Self::HairpinVeth),
            "promiscuous-bridge" => Ok(Self::PromiscuousBridge),
            "none" => Ok(Self::None),
            _ => Err("use hairpin-veth, promiscuous-bridge or none"),
        }
    }
}

/// News about the node.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// Its pod range, or one of each family. The built-in plugins keep the first that they hear.
    PodCidrs(Vec<IpNet>),
}

/// A pod's sandbox.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Pod {
    /// Its Kubernetes namespace.
    pub namespace: String,
    /// Its name.
    pub name: String,
    /// The id of its sandbox container.
    pub id: ContainerId,
    /// Its UID, if that is known.
    pub uid: Option<String>,
    /// Its annotations, of which those about bandwidth are read.
    pub annotations: BTreeMap<String, String>,
    /// Its resolver's settings, for plugins that take them.
    pub dns: Dns,
    /// Its containers other than the sandbox, in order. They matter only with [`Setup::container_network`].
    pub containers: Vec<ContainerId>,
}

impl Pod {
    /// A pod with no annotations.
    pub fn new(namespace: impl Into<String>, name: impl Into<String>, id: ContainerId) -> Self {
        let (namespace, name) = (namespace.into(), name.into());
        Self {
            namespace,
            name,
            id,
            uid: None,
            annotations: BTreeMap::new(),
            dns: Dns::default(),
            containers: Vec::new(),
        }
    }

    /// Its interface, with the `CNI_ARGS` that plugins expect of Kubernetes.
    pub fn container(&self, netns: String) -> Result<Container> {
        let mut container =
            Container::new(AttachmentId { container_id: self.id.clone(), ifname: INTERFACE.parse()? }, netns);
        let args = [
            ("IgnoreUnknown", "1"),
            ("K8S_POD_NAMESPACE", &self.namespace),
            ("K8S_POD_NAME", &self.name),
            ("K8S_POD_INFRA_CONTAINER_ID", &self.id),
        ];
        let uid = self.uid.as_deref().map(|uid| ("K8S_POD_UID", uid));
        args.into_iter().chain(uid).try_for_each(|(key, value)| container.args.push(key, value))?;
        Ok(container)
    }
}

/// A pod's addresses.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PodStatus {
    /// The primary one first.
    pub ips: Vec<IpAddr>,
}

impl PodStatus {
    /// The primary address.
    pub fn ip(&self) -> Option<IpAddr> {
        self.ips.first().copied()
    }
}

/// Reads the addresses of `eth0` from inside a network namespace: the oldest global one of each family, IPv4 first.
pub fn addresses_in(netns: &str) -> Result<PodStatus> {
    sys::pod_addresses(netns, INTERFACE).map(|ips| PodStatus { ips })
}
