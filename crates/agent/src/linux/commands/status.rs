//! Reports on a node, and on a cluster. They change nothing.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::SystemTime;

use cluster::{Api, Change, Collection};
use host::agent_client::Request;
use host::state::{PodName, PortMapping, Record, Store};
use ipnet::IpNet;
use kernel::IpFamily;
use serde::Serialize;

use crate::linux::encryption::{PeerState, silence};
use crate::linux::runtime::WRONG_FOLDER_CURE;
use crate::linux::saved::Saved;
use crate::lock::AgentLock;
use crate::nodes::lease::{self, Report};
use crate::nodes::node::{ApiNode, NODES};
use crate::nodes::peers::Peers;
use crate::nodes::plan::paths_to;
use crate::{
    Backend, FastPathStatus, Folders, Health, Node, NodeAnnotation, Path, Result, ServiceStatus, WIREGUARD, Wireguard,
};

/// This node.
#[derive(Debug, Default, Serialize)]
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
    /// `None` unless a running agent serves them.
    pub services: Option<ServiceStatus>,
    /// `None` unless an agent is running.
    pub fast_path: Option<FastPathStatus>,
    /// What keeps the node from working as it should.
    pub problems: Vec<String>,
    /// What a running agent says of itself.
    #[serde(skip)]
    pub health: Option<Health>,
    /// Whether the tunnel's flows are tracked.
    #[serde(skip)]
    pub tracks_tunnel: bool,
}

/// One node, as its agent describes it.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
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
    /// Whether it lets pass what policy denies.
    pub policy_audit: bool,
    /// Its WireGuard link, while it has one.
    pub wireguard: Option<Wireguard>,
    /// How many other nodes it still reaches in clear beside that.
    pub clear_peer_count: usize,
    /// The first of those by name.
    pub clear_peers: Vec<String>,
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
    /// `direct`, `vxlan`, `wireguard`, `flannel`, `external`, `unreachable` or `skipped`.
    pub path: &'static str,
    /// The node's address on that path.
    pub via: Option<IpAddr>,
    /// Its pods' MTU, once its agent has published that.
    pub mtu: Option<u32>,
    /// Whether it runs Windows.
    pub windows: bool,
    /// What WireGuard has of it, if both nodes have a link.
    pub wireguard: Option<WireguardPeer>,
    /// Whether its agent answers pings.
    #[serde(skip)]
    pub is_responsive: bool,
    /// Whether the cluster takes it for running.
    #[serde(skip)]
    pub is_ready: bool,
    /// Why there is no path, or why it is broken.
    pub problem: Option<String>,
}

/// A peer of the WireGuard link.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct WireguardPeer {
    /// How it is doing.
    pub state: PeerState,
    /// Where packets for it go.
    pub endpoint: Option<SocketAddr>,
    /// How long ago the last handshake was.
    pub handshake_seconds_ago: Option<u64>,
}

/// Reads this node's records, and what its agent has saved.
pub fn of_node(store: &Store) -> Result<NodeStatus> {
    let mut pods: Vec<_> = store.records()?.into_iter().map(pod).collect();
    pods.sort_by(|a, b| a.addresses.cmp(&b.addresses));
    let agent_running = AgentLock::is_taken(store);
    let health = agent_running.then(|| ask_health(store)).flatten();
    let mut status = NodeStatus { agent_running, pods, health, ..NodeStatus::default() };
    if let Some(saved) = Saved::read(store)? {
        let (peers, unknown) = (saved.peers(), Node { name: saved.settings.node_name.clone(), ..Node::default() });
        let report = Report { problem: None, clear: lease::ClearPeers::of(&peers) };
        status.node = Some(line(peers.own().unwrap_or(&unknown), saved.annotation.as_ref(), report));
        if let Some(annotation) = &saved.annotation {
            status.peers = peers.others().flat_map(|node| peer_rows(&peers, annotation, node)).collect();
            status.peers.sort_by(|a, b| (&a.name, a.range).cmp(&(&b.name, b.range)));
            if annotation.wireguard.is_some() {
                add_handshakes(&mut status.peers, &peers, &saved);
            }
        }
        for peer in status.peers.iter_mut().filter(|peer| peer.problem.is_none()) {
            peer.problem = peer.range.and_then(|range| saved.broken_paths.get(&range)).cloned();
        }
        (status.problems, status.tracks_tunnel) = (saved.problems, saved.tracks_tunnel);
    }
    // The file is out of date if the disk is what is wrong.
    if let Some(Health { obstacle, problems, services, fast_path }) = &status.health {
        (status.services, status.fast_path) = (*services, fast_path.clone());
        let others = problems.iter().map(|it| &it.message).filter(|it| Some(*it) != obstacle.as_ref());
        status.problems = obstacle.iter().chain(others).cloned().collect();
    }
    Ok(status)
}

/// Only the kernel knows of them, and it tells only root.
fn add_handshakes(rows: &mut [Peer], peers: &Peers, saved: &Saved) {
    let Ok(Some(socket)) = kernel::wireguard::Wireguard::open() else { return };
    let Ok(device) = socket.device(WIREGUARD) else { return };
    let present = HashMap::<_, _>::from_iter(device.unwrap_or_default().peers.into_iter().map(|it| (it.key, it)));
    for row in rows.iter_mut().filter(|row| row.path != "skipped") {
        let Some((node, theirs)) = peers.get(&row.name).and_then(|it| Some((it, it.wireguard()?))) else { continue };
        let (peer, is_silent) = (present.get(&theirs.public_key.0), saved.silent_peers.contains(&row.name));
        let (endpoint, handshake) = (peer.and_then(|it| it.endpoint), peer.and_then(|it| it.last_handshake));
        row.wireguard = Some(WireguardPeer {
            state: PeerState::of(peer, is_silent, SystemTime::now()),
            endpoint,
            handshake_seconds_ago: handshake.map(|it| it.elapsed().unwrap_or_default().as_secs()),
        });
        if row.path == "wireguard" {
            row.via = endpoint.map(|it| it.ip()).or(row.via);
        }
        row.problem = row.problem.take().or(is_silent.then(|| silence(node)));
    }
}

/// `None` for an agent that is only just starting, or is of a release that cannot say.
fn ask_health(store: &Store) -> Option<Health> {
    match store.ask_agent(&Request::Health) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
            let obstacle = "the agent does not answer, so no pod can start and nothing follows changes; restart it";
            Some(Health { obstacle: Some(obstacle.into()), ..Health::default() })
        }
        answer => serde_json::from_str(&answer.ok()?).ok(),
    }
}

/// The runtime's folders, as this node's agent was last given them.
pub fn folders(store: &Store) -> Option<Folders> {
    Saved::read(store).ok()??.folders
}

/// Reads every Node, and every agent's Lease.
pub async fn of_cluster(api: &Api) -> cluster::Result<Vec<NodeLine>> {
    let nodes: Vec<_> = Collection::new(api, NODES).list().await?.into_iter().map(|ApiNode(node)| node).collect();
    let reports = match lease::read_all(api).await {
        Err(cluster::Error::Refused { message, .. }) => Err(message),
        outcome => Ok(outcome?),
    };
    let backend = nodes.iter().find_map(Node::published).map(|annotation| annotation.backend).unwrap_or_default();
    // Clashes are judged as a node with the most common size of range would.
    let (size, mut counts) = (|node: &Node| node.ranges.first().map(IpNet::prefix_len), HashMap::<_, usize>::new());
    nodes.iter().filter(|node| node.published().is_some()).for_each(|node| *counts.entry(size(node)).or_default() += 1);
    let typical = nodes.iter().max_by_key(|node| (counts.get(&size(node)), node.published().is_some()));
    let mut peers = Peers::new(typical.map_or("", |node| &node.name), backend);
    peers.add_api_addresses(api.server().0.parse().ok());
    peers.apply(Change::Listed(nodes));
    let describe = |(_, node): (_, &Node)| {
        let fault = peers.fault_to_others(node).map(|fault| fault.to_string());
        let clear = reports.iter().find_map(|all| Some(all.get(&node.name)?.clear.clone())).unwrap_or_default();
        line(node, node.published(), Report { problem: fault.or_else(|| agent_problem(node, &reports)), clear })
    };
    let mut lines: Vec<_> = peers.iter().map(describe).collect();
    lines.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(lines)
}

fn agent_problem(node: &Node, reports: &Result<HashMap<String, Report>, String>) -> Option<String> {
    let report = reports.as_ref().map(|reports| reports.get(&node.name).map(|it| &it.problem));
    match (report, node.published()) {
        (Ok(Some(Some(problem))), _) => Some(problem.clone()),
        (_, None) if node.flannel.is_some() => Some("it is still flannel's; see `podwire migrate`".into()),
        (_, None) => Some("no agent has set it up; see its Events".into()),
        _ if node.lacks_cni_config => Some(format!("its runtime finds no CNI config; {WRONG_FOLDER_CURE}")),
        (Ok(None), Some(it)) if it.is_responsive() => Some("its agent has no Lease; see its pod".into()),
        (Err(refusal), Some(it)) if it.is_responsive() => Some(format!("whether its agent runs is unknown: {refusal}")),
        _ if node.is_not_ready => Some("the Node is not ready; see `kubectl describe node`".into()),
        _ => None,
    }
}

fn line(node: &Node, annotation: Option<&NodeAnnotation>, Report { problem, clear }: Report) -> NodeLine {
    NodeLine {
        name: node.name.clone(),
        ranges: node.ranges.clone(),
        addresses: annotation
            .map_or_else(|| node.published_addresses(), |it| it.addresses.iter().map(IpNet::addr).collect()),
        backend: annotation.map(|annotation| annotation.backend),
        interface: annotation.map(|annotation| annotation.interface.clone()),
        mtu: annotation.map(|annotation| annotation.mtu),
        direct: annotation.map(|annotation| annotation.direct.clone()).unwrap_or_default(),
        policy_audit: annotation.is_some_and(|annotation| annotation.policy_audit),
        wireguard: annotation.and_then(|annotation| annotation.wireguard.as_deref().copied()),
        clear_peer_count: clear.count,
        clear_peers: clear.names,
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

fn peer_rows(peers: &Peers, ours: &NodeAnnotation, node: &Node) -> Vec<Peer> {
    let (name, is_ready) = (|| node.name.clone(), !node.is_not_ready);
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
            wireguard: None,
            is_responsive: false,
            is_ready,
            problem: Some(fault.to_string()),
        }];
    }
    let is_responsive = node.published().is_some_and(NodeAnnotation::is_responsive);
    let row = |(range, path): (IpNet, Path)| {
        let (via, problem) = match path {
            Path::Direct(address) | Path::Tunnel(address) | Path::Wireguard(address) | Path::Flannel(address, _) => {
                (Some(address), None)
            }
            Path::External => (None, None),
            Path::Unreachable(cause) => (None, Some(cause.to_owned())),
        };
        Peer {
            name: name(),
            range: Some(range),
            path: path.name(),
            via,
            mtu,
            windows,
            wireguard: None,
            is_responsive,
            is_ready,
            problem,
        }
    };
    paths_to(peers, ours, node).into_iter().map(row).collect()
}
