//! Reports on a node, and on a cluster. They change nothing.

use std::net::IpAddr;

use cluster::{Api, Change, Collection};
use ipnet::IpNet;
use kernel::IpFamily;
use serde::Serialize;
use store::{PodName, PortMapping, Record, Store};

use crate::charge::Charge;
use crate::node::{NODES, Versioned};
use crate::peers::Peers;
use crate::plan::paths_to;
use crate::system::saved::Saved;
use crate::{Advert, Backend, Node, Path, Result};

/// This node.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeStatus {
    /// Whether an agent is running. If not, what follows is what one last knew.
    pub agent_running: bool,
    /// `None` if no agent has run here.
    pub node: Option<NodeLine>,
    /// Every attachment that podwire's plugins have made.
    pub pods: Vec<Pod>,
    /// The other nodes.
    pub peers: Vec<Peer>,
    /// What keeps the node from working as it should.
    pub problems: Vec<String>,
}

/// One node, as its agent describes it.
#[derive(Debug, Serialize)]
pub struct NodeLine {
    /// Its name.
    pub name: String,
    /// Its pods' ranges.
    pub ranges: Vec<IpNet>,
    /// The addresses at which other nodes reach it.
    pub addresses: Vec<IpAddr>,
    /// `None` until its agent has published it, as are the next two.
    pub backend: Option<Backend>,
    /// The link to the other nodes.
    pub interface: Option<String>,
    /// Its pods' MTU.
    pub mtu: Option<u32>,
    /// The families in which its segment is known to carry pod addresses.
    pub direct: Vec<IpFamily>,
    /// Why other nodes skip it, or why it has no network.
    pub problem: Option<String>,
}

/// One interface of one container.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Pod {
    /// The Kubernetes pod, if the runtime named one.
    pub pod: Option<PodName>,
    /// The container.
    #[serde(rename = "containerID")]
    pub container_id: String,
    /// The network.
    pub network: String,
    /// Its leased addresses.
    pub addresses: Vec<IpAddr>,
    /// The node's end of its link.
    pub link: Option<String>,
    /// The node's ports that lead to it.
    pub host_ports: Vec<PortMapping>,
}

/// One range of another node, or a node that is skipped.
#[derive(Debug, Serialize)]
pub struct Peer {
    /// The node.
    pub name: String,
    /// The range.
    pub range: Option<IpNet>,
    /// `direct`, `vxlan`, `external`, `unreachable` or `skipped`.
    pub path: &'static str,
    /// The node's address on that path.
    pub via: Option<IpAddr>,
    /// Its pods' MTU, once its agent has published that.
    pub mtu: Option<u32>,
    /// Whether it runs Windows.
    pub windows: bool,
    /// Why there is no path.
    pub problem: Option<String>,
}

/// Reads this node's records, and what its agent has saved.
pub fn of_node(store: &Store) -> Result<NodeStatus> {
    let mut pods: Vec<_> = store.records()?.into_iter().map(pod).collect();
    pods.sort_by(|a, b| a.addresses.cmp(&b.addresses));
    let agent_running = Charge::is_taken(store);
    let mut status = NodeStatus { agent_running, node: None, pods, peers: Vec::new(), problems: Vec::new() };
    let Some(Saved { settings, advert, problems, nodes, .. }) = Saved::read(store)? else { return Ok(status) };
    let mut peers = Peers::new(&settings.node_name, settings.backend);
    peers.see(Change::Listed(nodes));
    let unknown = Node { name: settings.node_name.clone(), ..Node::default() };
    status.node = Some(line(peers.own().unwrap_or(&unknown), advert.as_ref(), None));
    status.problems = problems;
    if let Some(advert) = &advert {
        let others = peers.iter().map(|(_, node)| node).filter(|node| node.name != settings.node_name);
        status.peers = others.flat_map(|node| peer_rows(&peers, advert, node)).collect();
        status.peers.sort_by(|a, b| (&a.name, a.range).cmp(&(&b.name, b.range)));
    }
    Ok(status)
}

/// Reads every Node.
pub async fn of_cluster(api: &Api) -> cluster::Result<Vec<NodeLine>> {
    let nodes: Vec<_> = Collection::new(api, NODES).list().await?.into_iter().map(|it: Versioned| it.node).collect();
    let backend = nodes.iter().find_map(Node::published).map(|advert| advert.backend).unwrap_or_default();
    let mut peers = Peers::new("", backend);
    peers.see(Change::Listed(nodes));
    let describe = |(_, node): (_, &Node)| {
        let silent = || node.advert.is_none().then(|| "no agent has set it up; see its Events".to_owned());
        line(node, node.published(), peers.fault_to_others(node).map(|fault| fault.to_string()).or_else(silent))
    };
    let mut lines: Vec<_> = peers.iter().map(describe).collect();
    lines.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(lines)
}

fn line(node: &Node, advert: Option<&Advert>, problem: Option<String>) -> NodeLine {
    NodeLine {
        name: node.name.clone(),
        ranges: node.ranges.clone(),
        addresses: advert.map_or_else(|| node.underlay(), |it| it.addresses.iter().map(IpNet::addr).collect()),
        backend: advert.map(|advert| advert.backend),
        interface: advert.map(|advert| advert.interface.clone()),
        mtu: advert.map(|advert| advert.mtu),
        direct: advert.map(|advert| advert.direct.clone()).unwrap_or_default(),
        problem,
    }
}

fn pod(record: Record) -> Pod {
    Pod {
        container_id: record.id.container_id.to_string(),
        network: record.network.to_string(),
        addresses: record.addresses.iter().map(IpNet::addr).collect(),
        host_ports: record.ports.iter().flat_map(|ports| ports.mappings.clone()).collect(),
        pod: record.pod,
        link: record.host_link,
    }
}

fn peer_rows(peers: &Peers, ours: &Advert, node: &Node) -> Vec<Peer> {
    let name = || node.name.clone();
    let (mtu, windows) = (node.published().map(|it| it.mtu), node.published().is_some_and(|it| it.windows));
    if let Some(fault) = peers.fault(node) {
        let range = node.ranges.first().copied();
        return vec![Peer {
            name: name(),
            range,
            path: "skipped",
            via: None,
            mtu,
            windows,
            problem: Some(fault.to_string()),
        }];
    }
    let row = |(range, path): (IpNet, Path)| {
        let (via, problem) = match path {
            Path::Direct(address) | Path::Tunnel(address) => (Some(address), None),
            Path::External => (None, None),
            Path::Unreachable(cause) => (None, Some(cause.to_owned())),
        };
        Peer { name: name(), range: Some(range), path: path.name(), via, mtu, windows, problem }
    };
    paths_to(ours, node).into_iter().map(row).collect()
}
