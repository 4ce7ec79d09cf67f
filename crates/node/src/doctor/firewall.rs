//! Someone else's rules that drop pod or tunnel traffic.

use std::net::{IpAddr, SocketAddr};

use address::step;
use ipnet::IpNet;
use kernel::firewall::{Obstacle, Packet};
use kernel::{IpFamily, LinkId, Netfilter, Protocol};

use super::{Outcome, Report, Scene, Severity, quoted};

const SOURCE_PORT: u16 = 40_000;
/// The API server, the kubelet and a DNS cache: what pods may need of their node.
const NODE_PORTS: [u16; 3] = [6443, 10250, 53];
/// Chains of other pod networks' NetworkPolicy, whose drops are meant.
const POLICY_CHAINS: [&str; 4] = ["cali", "CILIUM", "KUBE-NWPLCY", "KUBE-POD-FW"];

/// Some traffic that must pass. It does if any of its packets does.
struct Traffic {
    name: String,
    packets: Vec<Packet>,
    opening: Opening,
}

/// The narrowest match that covers it.
#[derive(Clone, Copy)]
enum Opening {
    From(IpNet),
    To(IpNet),
    Tunnel(u16),
}

pub fn check(scene: &Scene, report: &mut Report) -> Outcome {
    let (netfilter, traffic) = (Netfilter::open()?, [pod_traffic(scene), tunnel_traffic(scene)].into_iter().flatten());
    let mut count = 0;
    let records = store::Store::from_env().records().unwrap_or_default();
    let passages = records.iter().filter_map(|record| record.passage.as_ref());
    let marked = Vec::from_iter(passages.filter(|it| it.zone.is_none()).flat_map(|it| &it.addresses));
    for Traffic { name, mut packets, opening } in traffic {
        for packet in packets.iter_mut().filter(|it| it.output.is_some() && marked.contains(&&it.source.ip())) {
            packet.mark = store::PASSAGE_MARK;
        }
        let mut obstacles = packets.iter().map(|packet| netfilter.obstacles(packet)).collect::<Result<Vec<_>, _>>()?;
        obstacles.iter_mut().for_each(|found| found.retain(|it| !it.table.starts_with("podwire") && !is_policy(it)));
        count += 1;
        for obstacle in
            obstacles.first().filter(|_| obstacles.iter().all(|found| !found.is_empty())).into_iter().flatten()
        {
            let table = format!(
                "{} {}",
                obstacle.family.map_or("legacy iptables table".into(), |it| format!("table {it}")),
                obstacle.table
            );
            let culprit = obstacle
                .chain
                .as_ref()
                .map_or(format!("the policy of chain {}", obstacle.base_chain), |it| format!("a rule in chain {it}"));
            let (severity, verb) =
                if obstacle.is_certain { (Severity::Fault, "drops") } else { (Severity::Warning, "may drop") };
            report.add(
                severity,
                format!("{culprit} of {table} {verb} {name}"),
                Some(cure(&netfilter, obstacle, &packets[0], opening)),
            );
        }
    }
    if count == 0 {
        return Err("this node routes for no pod range that is known, and has no tunnel".into());
    }
    report.conclude(format!("no foreign rule stops any of {count} kinds of traffic"))
}

fn is_policy(obstacle: &Obstacle) -> bool {
    obstacle.chain.as_ref().is_some_and(|chain| POLICY_CHAINS.iter().any(|prefix| chain.starts_with(prefix)))
}

fn packet(
    protocol: Protocol,
    (from, input): (IpAddr, Option<&LinkId>),
    (to, output): (IpAddr, Option<&LinkId>),
    port: u16,
) -> Packet {
    let (source, destination) = (SocketAddr::new(from, SOURCE_PORT), SocketAddr::new(to, port));
    Packet { protocol, source, destination, input: input.cloned(), output: output.cloned(), is_tracked: true, mark: 0 }
}

fn pod_traffic(scene: &Scene) -> Vec<Traffic> {
    let mut all = Vec::new();
    for &range in scene.ranges.iter().filter(|_| scene.routes_for_pods()) {
        let (family, link) = (IpFamily::of(range.addr()), scene.pod_link(range));
        let pod = (a_pod(scene, range), Some(&link));
        let via = |address| Some((address, Some(&scene.link_of(scene.route_to(address)?)?.id)));
        let mut add = |name: &str, from, to, ports: &[u16], opening| {
            let packets = ports.iter().map(|port| packet(Protocol::Tcp, from, to, *port)).collect();
            all.push(Traffic { name: format!("{family} traffic {name}"), packets, opening });
        };
        // These addresses are reserved for documentation, and stand for the world.
        let world = family.pick(IpAddr::from([203, 0, 113, 1]), IpAddr::from([0x2001, 0xdb8, 0xffff, 0, 0, 0, 0, 1]));
        via(world)
            .into_iter()
            .for_each(|outside| add("from pods to the outside", pod, outside, &[443], Opening::From(range)));
        let peers = scene.peers.iter().filter(|peer| IpFamily::of(peer.range.addr()) == family);
        let mut far = Vec::from_iter(peers.filter_map(|peer| via(step(peer.range.network(), 2))));
        far.sort_by_key(|(_, link)| link.map(|link| link.index));
        far.dedup_by_key(|(_, link)| *link);
        for far in far {
            add("from pods to other nodes' pods", pod, far, &[80], Opening::From(range));
            add("from other nodes' pods to pods", far, pod, &[80], Opening::To(range));
        }
        let own = scene
            .addresses
            .iter()
            .find(|it| it.is_global() && IpFamily::of(it.net.addr()) == family && !range.contains(&it.net.addr()));
        own.into_iter().for_each(|own| {
            add(
                "from pods to this node (ports 6443, 10250 and 53)",
                pod,
                (own.net.addr(), None),
                &NODE_PORTS,
                Opening::From(range),
            )
        });
    }
    all
}

/// A real pod's address if there is one, since some plugins open the firewall for each.
fn a_pod(scene: &Scene, range: IpNet) -> IpAddr {
    let folder = scene.network().map(|network| scene.data_dir().join(network.name.as_str()));
    let leases = folder.and_then(|folder| files::list(&folder).ok()).unwrap_or_default();
    leases
        .iter()
        .filter_map(|name| name.parse().ok())
        .find(|it: &IpAddr| range.contains(it))
        .unwrap_or(step(range.network(), 2))
}

fn tunnel_traffic(scene: &Scene) -> Vec<Traffic> {
    let mut all = Vec::new();
    for (link, tunnel) in scene.links.iter().filter_map(|link| Some((link, link.vxlan?))) {
        let is_behind = |range: IpNet| {
            scene.route_to(range.addr()).and_then(|it| scene.link_of(it)).is_some_and(|it| it.id == link.id)
        };
        let Some(peer) = scene.peers.iter().find(|peer| is_behind(peer.range)) else { continue };
        let far = peer.address.unwrap_or(step(tunnel.local, 1));
        let Some(uplink) = scene.route_to(far).and_then(|route| scene.link_of(route)) else { continue };
        let (near, far) = ((tunnel.local, None), (far, Some(&uplink.id)));
        for (direction, from, to) in [("to this node", far, near), ("from this node", near, far)] {
            let packet =
                Packet { is_tracked: link.id.name != agent::TUNNEL, ..packet(Protocol::Udp, from, to, tunnel.port) };
            let name = format!("the tunnel's packets {direction}, on UDP port {}", tunnel.port);
            all.push(Traffic { name, packets: vec![packet], opening: Opening::Tunnel(tunnel.port) });
        }
    }
    all
}

/// In the words of whichever program keeps those rules, since it would undo any other's.
fn cure(netfilter: &Netfilter, obstacle: &Obstacle, packet: &Packet, opening: Opening) -> String {
    let (family, Obstacle { table, base_chain, .. }) = (IpFamily::of(packet.source.ip()), obstacle);
    let filter = kernel::nft::Table { family: kernel::nft::Family::Ip(family), name: "filter" };
    let is_ufw = obstacle.chain.as_ref().is_some_and(|chain| chain.starts_with("ufw"))
        || table == "filter"
            && netfilter.has_chain(filter, family.pick("ufw-user-input", "ufw6-user-input")).unwrap_or(false);
    let (ip, route) =
        (family.pick("ip", "ip6"), if packet.input.is_some() && packet.output.is_some() { "route " } else { "" });
    let (nft, iptables, ufw) = match opening {
        Opening::From(range) => (format!("{ip} saddr {range}"), format!("-s {range}"), format!("from {range}")),
        Opening::To(range) => (format!("{ip} daddr {range}"), format!("-d {range}"), format!("to {range}")),
        Opening::Tunnel(port) => {
            let out = if packet.input.is_none() { "out " } else { "" };
            (format!("udp dport {port}"), format!("-p udp --dport {port}"), format!("{out}{port}/udp"))
        }
    };
    let program = family.pick("iptables", "ip6tables");
    let is_iptables = ["filter", "mangle", "raw"].contains(&table.as_str()) && *base_chain == base_chain.to_uppercase();
    match (obstacle.family, opening) {
        (_, Opening::Tunnel(port)) if table == "firewalld" => {
            format!("firewall-cmd --permanent --add-port={port}/udp && firewall-cmd --reload")
        }
        (_, Opening::From(_) | Opening::To(_)) if table == "firewalld" => {
            let source = if let Opening::From(range) = opening { range.to_string() } else { "CLUSTER_CIDR".into() };
            format!("firewall-cmd --permanent --zone=trusted --add-source={source} && firewall-cmd --reload")
        }
        _ if is_ufw => format!("ufw {route}allow {ufw}"),
        (None, _) => format!("{program}-legacy -t {table} -I {base_chain} {iptables} -j ACCEPT"),
        (Some("ip" | "ip6"), _) if is_iptables => {
            format!("{program}-nft -t {table} -I {base_chain} {iptables} -j ACCEPT")
        }
        (Some(kind), _) => format!("nft insert rule {kind} {} {} {nft} accept", quoted(table), quoted(base_chain)),
    }
}
