//! `podwire status`.

use std::process::ExitCode;

use agent::status::{self, NodeLine, NodeStatus, Peer, Pod};
use agent::{FastPathStatus, Phase, ServiceStatus, SkippedLink};
use anyhow::{Context, Result};
use clap::Args;
use host::state::{PortMapping, Store};
use serde_json::json;

use super::on_node::OnNode;
use crate::output::{self, Format, list};

/// Show a node's range, its pods and host ports, and the paths to other nodes
///
/// It changes nothing. On a node it needs no API server.
#[derive(Debug, Args)]
pub struct Status {
    /// Show one line for each node of the cluster instead; this works from anywhere with a kubeconfig
    #[arg(long, conflicts_with_all = ["name", "node"])]
    cluster: bool,

    /// The form of the report
    #[arg(long, short, value_name = "FORMAT", value_enum, default_value_t)]
    output: Format,

    #[command(flatten)]
    node: OnNode,
}

impl Status {
    pub fn execute(self) -> Result<ExitCode> {
        if self.node.is_given() {
            return self.node.run(&["status", self.output.flag()]);
        }
        self.report().map(|()| ExitCode::SUCCESS)
    }

    fn report(self) -> Result<()> {
        if !self.cluster {
            super::not_a_node::refuse("status", None)?;
            let status = status::of_node(&Store::from_env())?;
            return match self.output {
                Format::Json => output::line(serde_json::to_string_pretty(&status)?),
                Format::Text => print_node(&status),
            };
        }
        let nodes =
            self.node.cluster.run(async |api| status::of_cluster(&api).await.context("cannot read the Nodes"))?;
        match self.output {
            Format::Json => output::line(format_args!("{:#}", json!({"nodes": nodes}))),
            Format::Text => print_nodes(&nodes).and_then(|()| print_progress(&nodes)),
        }
    }
}

fn print_node(
    NodeStatus { agent_running, node, pods, peers, services, fast_path, problems, .. }: &NodeStatus,
) -> Result<()> {
    match node {
        Some(node) => print_nodes(std::slice::from_ref(node))?,
        None => output::line("No agent has run on this host.")?,
    }
    if node.is_some() && !agent_running {
        output::line("The agent is not running. This is what it last knew.")?;
    }
    output::line("")?;
    output::table(["POD", "ADDRESSES", "NETWORK", "LINK", "HOST PORTS"], pods.iter().map(pod_row))?;
    if !peers.is_empty() {
        output::line("")?;
        output::table(["PEER", "RANGE", "PATH", "VIA", "WIREGUARD", "PROBLEM"], peers.iter().map(peer_row))?;
    }
    if let Some(ServiceStatus { services, endpoints, delay_seconds, .. }) = services {
        let delay = delay_seconds.map(|it| format!(" The last change reached the kernel in {:.1} ms.", it * 1000.0));
        output::line(format_args!(
            "\nIt serves {services} Services, with {endpoints} endpoints.{}",
            delay.unwrap_or_default()
        ))?;
    }
    fast_path.iter().try_for_each(print_fast_path)?;
    if !problems.is_empty() {
        output::line("\nProblems:")?;
    }
    problems.iter().try_for_each(|problem| output::line(format_args!("  {problem}")))
}

fn print_fast_path(FastPathStatus { reason, hook, links, skipped, packets, .. }: &FastPathStatus) -> Result<()> {
    match (reason, hook) {
        (None, Some(hook)) => output::line(format_args!(
            "\nThe fast path is on {links} links, by {hook}, and has served {packets} packets."
        ))?,
        _ => output::line(format_args!("\nEvery packet takes the kernel's path: {}.", list(reason)))?,
    }
    let line = |it: &SkippedLink| output::line(format_args!("It leaves out link {:?}: {}.", it.link, it.reason));
    skipped.iter().try_for_each(line)
}

fn print_nodes(nodes: &[NodeLine]) -> Result<()> {
    let header = ["NODE", "RANGES", "ADDRESSES", "LINK", "BACKEND", "MTU", "DIRECT", "AUDIT", "ENCRYPTION", "PROBLEM"];
    output::table(header, nodes.iter().map(node_row))?;
    if nodes.iter().any(|node| node.policy_audit) {
        output::line("A node in audit mode (--policy-audit) lets pass what policy denies, between tenants too.")?;
    }
    for NodeLine { name, clear_peer_count, clear_peers, .. } in nodes.iter().filter(|it| it.clear_peer_count > 0) {
        let more = clear_peer_count.saturating_sub(clear_peers.len());
        let more = if more > 0 { format!(", and {more} more") } else { String::new() };
        output::line(format_args!("Node {name} sends in clear to {}{more}.", clear_peers.join(", ")))?;
    }
    Ok(())
}

fn print_progress(nodes: &[NodeLine]) -> Result<()> {
    let phases = Vec::from_iter(nodes.iter().filter_map(|node| Some(node.wireguard?.phase)));
    let (strict, all) = (phases.iter().filter(|phase| **phase == Phase::Strict).count(), nodes.len());
    match phases.len() {
        0 => Ok(()),
        keys => output::line(format_args!("Of {all} nodes, {keys} have a key, and {strict} accept no clear text.")),
    }
}

fn node_row(node: &NodeLine) -> [String; 10] {
    let NodeLine { name, ranges, addresses, backend, interface, mtu, direct, policy_audit, problem, .. } = node;
    let interface = list(interface.as_ref().map(|name| name.escape_debug()));
    let audit = list(policy_audit.then_some("yes"));
    [
        name.clone(),
        list(ranges),
        list(addresses),
        interface,
        list(backend),
        list(mtu),
        list(direct),
        audit,
        list(node.wireguard.map(|it| it.phase)),
        list(problem),
    ]
}

fn pod_row(Pod { pod, container_id, network, addresses, link, host_ports }: &Pod) -> [String; 5] {
    let name = match pod {
        Some(pod) => format!("{}/{}", pod.namespace.escape_debug(), pod.name.escape_debug()),
        None => format!("{container_id:.12}"),
    };
    let port = |mapping: &PortMapping| {
        let host =
            mapping.one_address().map(|address| std::net::SocketAddr::new(address, mapping.host_port).to_string());
        format!("{}:{}/{}", host.unwrap_or(mapping.host_port.to_string()), mapping.container_port, mapping.protocol)
    };
    [name, list(addresses), network.clone(), list(link), list(host_ports.iter().map(port))]
}

fn peer_row(Peer { name, range, path, via, wireguard, problem, .. }: &Peer) -> [String; 6] {
    [name.clone(), list(range), path.to_string(), list(via), list(wireguard.map(|it| it.state.name())), list(problem)]
}
