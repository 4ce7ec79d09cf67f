//! What a migration is going to do, and what stands in its way. It changes nothing.

use agent::flannel::LABEL;
use agent::{ApiNode, NODES, Node};
use cluster::{Api, Collection};
use serde::Serialize;
use serde_json::Value;

use crate::flannel::Flannel;
use crate::pod::Pod;
use crate::{Error, Result, agents, items, text};

/// What the user has asked for.
#[derive(Debug)]
pub struct Request {
    /// Whether nodes are to go back to flannel.
    pub is_rollback: bool,
    /// None means all.
    pub nodes: Vec<String>,
    /// Flags for `podwire manifest`, which go before those that are carried over.
    pub flags: Vec<String>,
}

/// The steps, as they are shown beforehand.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Plan {
    /// flannel's DaemonSet, as `NAMESPACE/NAME`.
    pub daemon_set: String,
    /// Its backend, in words.
    pub backend: String,
    /// Whether podwire has to be installed.
    pub installs: bool,
    /// The flags that it is installed with, or that are added to its agents'.
    pub flags: Vec<String>,
    /// The nodes to move, in order.
    pub nodes: Vec<String>,
    /// The pods that a rollback leaves dependent on the agent, as `NAMESPACE/NAME`.
    pub pods_to_restart: Vec<String>,
    /// What else to know.
    pub notes: Vec<String>,
}

pub(crate) async fn all_nodes(api: &Api) -> Result<Vec<Node>> {
    let linux = Collection::new(api, NODES).with_labels("kubernetes.io/os!=windows".into());
    Ok(linux.list().await?.into_iter().map(|ApiNode(node)| node).collect())
}

impl Plan {
    pub(crate) async fn new(api: &Api, flannel: &Flannel, request: &Request) -> Result<Self> {
        let all = all_nodes(api).await?;
        if let Some(name) = request.nodes.iter().find(|name| !all.iter().any(|node| node.name == **name)) {
            return Err(Error::Fault(format!("--nodes: the cluster has no Linux node {name}")));
        }
        let given = agents::arguments(api, "podwire").await?.unwrap_or(request.flags.clone()).join("=");
        if given.contains("--encryption=wireguard") || all.iter().any(Node::has_wireguard) {
            let cure = "turn --encryption off, and on again once no node runs flannel";
            return Err(Error::Fault(format!("flannel's nodes cannot encrypt; {cure}; nothing was changed")));
        }
        let mut nodes =
            Vec::from_iter(all.iter().filter(|it| request.nodes.is_empty() || request.nodes.contains(&it.name)));
        nodes.sort_by_key(|node| request.nodes.iter().position(|name| *name == node.name));
        let backend = match flannel.backend.vni {
            Some(vni) if flannel.backend.direct_routing => {
                format!("vxlan with DirectRouting, VNI {vni}, port {}", flannel.backend.port)
            }
            Some(vni) => format!("vxlan, VNI {vni}, port {}", flannel.backend.port),
            None => "host-gw".into(),
        };
        let (flags, pods_to_restart, notes) = Default::default();
        let daemon_set = format!("{}/{}", flannel.namespace, flannel.name);
        let mut plan = Self { daemon_set, backend, installs: false, flags, nodes: Vec::new(), pods_to_restart, notes };
        if request.is_rollback {
            nodes.retain(|node| node.take_over.is_some() || node.annotation.is_some());
            for node in &nodes {
                plan.pods_to_restart.extend(dependent_pods(api, flannel, &node.name).await?);
            }
        } else {
            all.iter().try_for_each(|node| check_flannel(node, flannel))?;
            plan.choose_flags(api, flannel, request, &all).await?;
        }
        if let Some(node) = nodes.iter().find(|node| node.is_not_ready) {
            let cure = "bring it back, delete its Node, or name the others with --nodes";
            return Err(Error::Fault(format!("node {} is not ready; {cure}; nothing was changed", node.name)));
        }
        plan.nodes = nodes.into_iter().map(|node| node.name.clone()).collect();
        Ok(plan)
    }

    async fn choose_flags(&mut self, api: &Api, flannel: &Flannel, request: &Request, nodes: &[Node]) -> Result<()> {
        let installed = agents::arguments(api, "podwire").await?;
        if installed.is_some() && !request.flags.is_empty() {
            self.notes.push("podwire is installed already, so the flags after -- are not used.".into());
        }
        self.installs = installed.is_none();
        let given = installed.unwrap_or(request.flags.clone());
        let name = |flag: &str| flag.split('=').next().unwrap_or_default().to_owned();
        let mut carried = flannel.carried_flags();
        carried.retain(|flag| !given.iter().any(|other| name(other) == name(flag)));
        // Windows has only the usual port.
        if given.iter().any(|flag| flag == "--windows") || agents::arguments(api, "podwire-windows").await?.is_some() {
            carried.retain(|flag| name(flag) != "--vxlan-port");
        }
        if self.installs {
            self.flags = [carried, given.clone()].concat();
        } else if nodes.iter().all(|node| node.annotation.is_none()) {
            self.flags = carried;
        } else if !carried.is_empty() {
            self.notes.push(format!("Some nodes run podwire already, so its agents do not get {}.", carried.join(" ")));
        }
        let has_interface = self.flags.iter().chain(&given).any(|flag| name(flag) == "--interface");
        let is_elsewhere = |node: &&Node| {
            node.flannel_lease().and_then(|it| it.addresses().next()).is_some_and(|it| !node.addresses.contains(&it))
        };
        if let Some(node) = nodes.iter().find(is_elsewhere).filter(|_| !has_interface) {
            self.notes.push(format!(
                "flannel does not use the InternalIP of node {}. podwire will, unless its agents get --interface.",
                node.name
            ));
        }
        Ok(())
    }
}

/// Every node of flannel's must be one that an agent can reach.
fn check_flannel(node: &Node, flannel: &Flannel) -> Result<()> {
    let cause = match node.flannel.as_deref() {
        _ if node.annotation.is_some() || node.is_not_ready => return Ok(()),
        None if node.take_over.is_some() => return Ok(()),
        None => format!("it has no annotations of flannel's; if it is new, wait, or give it the label {LABEL}=flannel"),
        Some(Err(cause)) => cause.clone(),
        Some(Ok(lease)) if lease.vni != flannel.backend.vni => {
            "its flannel runs with an earlier config; restart that".into()
        }
        Some(Ok(lease)) if lease.is_overwritten && !lease.addresses().any(|it| node.addresses.contains(&it)) => {
            "flannel reaches it through NAT, which podwire does not".into()
        }
        Some(Ok(_)) => return Ok(()),
    };
    Err(Error::Fault(format!("node {}: {cause}; nothing was changed", node.name)))
}

/// Those that podwire has added, and that have something which flannel's plugins would not know of.
async fn dependent_pods(api: &Api, flannel: &Flannel, node: &str) -> Result<Vec<String>> {
    let object: Value = api.get(&format!("{NODES}/{node}")).await?;
    let ours = items(&object["status"]["conditions"]).iter().find(|it| it["reason"] == "PodwireIsUp");
    let Some(since) = ours.map(|condition| text(&condition["lastTransitionTime"])) else { return Ok(Vec::new()) };
    let is_dependent = |pod: &Pod| {
        pod.networked_at().is_some_and(|time| time >= since)
            && (pod.has_host_port() || pod.has_limit() || flannel.plugin_masquerades())
    };
    Ok(Pod::on_node(api, node, "", "").await?.into_iter().filter(is_dependent).map(|pod| pod.full_name()).collect())
}
