//! Someone else's rules that drop pod or tunnel traffic.

use std::net::{IpAddr, Ipv6Addr};

use address::{NodeRange, step};
use agent::firewall::{Blockage, End, Opening, Traffic, packet};
use ipnet::IpNet;
use kernel::firewall::{FlowState, Packet, Transport};
use kernel::{IpFamily, LinkId, Netfilter};

use crate::{Outcome, Report, Severity, Snapshot, not_applicable};

/// The API server, the kubelet and a DNS cache: what pods may need of their node.
const NODE_PORTS: [u16; 3] = [6443, 10250, 53];
const SOLICITED_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 1);

pub fn check(snapshot: &Snapshot, report: &mut Report) -> Outcome {
    let ranges = snapshot.ranges.iter().filter(|_| snapshot.routes_for_pods());
    let mut all =
        Vec::from_iter(ranges.flat_map(|range| pod_traffic(snapshot, *range)).chain(tunnel_traffic(snapshot)));
    all.extend(wireguard_traffic(snapshot).into_iter().flatten());
    if all.is_empty() {
        return Err(not_applicable("this node routes for no pod range that is known, and has no tunnel"));
    }
    let netfilter = Netfilter::open()?;
    for traffic in &mut all {
        traffic.packets.iter_mut().for_each(|packet| packet.bridge = snapshot.bridge().map(|link| link.id.index));
        for Blockage { obstacle, message, cure } in traffic.blockages(&netfilter)? {
            let severity = if obstacle.is_certain { Severity::Fault } else { Severity::Unknown };
            let add = |report: &mut Report| report.add(severity, message, Some(cure));
            if matches!(traffic.opening, Opening::Tunnel(_)) { report.breaking_paths(add) } else { add(report) }
        }
    }
    report.conclude(format!("no foreign rule stops any of {} kinds of traffic", all.len()))
}

fn pod_traffic(snapshot: &Snapshot, range: IpNet) -> Vec<Traffic> {
    let (family, link, mut all) = (IpFamily::of(range.addr()), snapshot.pod_link(range), Vec::new());
    let pod = (snapshot.a_pod(range), Some(&link));
    let other = LinkId { index: u32::MAX - 1, name: format!("{:.14}x", link.name) };
    let via = |address| Some((address, Some(&snapshot.link_of(snapshot.route_to(address)?)?.id)));
    let tcp = |from, to, port| packet(Transport::Tcp, from, to, port);
    let mut add =
        |name: &str, packets, opening| all.push(Traffic { name: format!("{family} traffic {name}"), packets, opening });

    // These addresses are reserved for documentation, and stand for the world.
    let world = family.pick(IpAddr::from([203, 0, 113, 1]), IpAddr::from([0x2001, 0xdb8, 0xffff, 0, 0, 0, 0, 1]));
    if let Some(outside @ (_, uplink)) = via(world) {
        let is_masqueraded = snapshot.agent.is_some() || snapshot.key("ipMasq") == true;
        let own =
            snapshot.host_addresses(range).find(|it| is_masqueraded && uplink.is_some_and(|up| up.index == it.link));
        let first = Packet { masquerade: own.map(|it| it.net.addr()), ..tcp(pod, outside, 443) };
        add("from pods to the outside", vec![first], Opening::From(range));
    }
    // On a bridge such traffic is not routed.
    if snapshot.bridge().is_none() {
        add("between this node's pods", vec![tcp(pod, (step(pod.0, 1), Some(&other)), 80)], Opening::From(range));
    }
    let peers = snapshot.peers.iter().map(|peer| peer.range).filter(|peer| IpFamily::of(peer.addr()) == family);
    let mut far = Vec::from_iter(peers.filter_map(|peer| Some((via(NodeRange(peer).first_pod())?, peer))));
    far.sort_by_key(|((_, link), _)| link.map(|link| link.index));
    far.dedup_by_key(|((_, link), _)| *link);
    for (far, theirs) in far {
        let cluster = snapshot.options.cluster_cidr.iter().find(|all| all.contains(&theirs)).copied();
        add("from pods to other nodes' pods", vec![tcp(pod, far, 80)], Opening::From(range));
        add("from other nodes' pods to pods", vec![tcp(far, pod, 80)], Opening::To(range, cluster.unwrap_or(theirs)));
    }
    if let Some(own) = snapshot.host_addresses(range).next() {
        let packets = NODE_PORTS.map(|port| tcp(pod, (own.net.addr(), None), port));
        add("from pods to this node (ports 6443, 10250 and 53)", packets.into(), Opening::From(range));
    }
    if family == IpFamily::V6 {
        let gateway = (NodeRange(range).gateway(), None);
        for packet in neighbour_discovery(pod, gateway) {
            add(
                "by which pods and this node find each other (neighbour discovery)",
                vec![packet],
                Opening::NeighbourDiscovery,
            );
        }
    }
    all
}

/// Each side's question, and the other's answer.
fn neighbour_discovery(pod: End<'_>, gateway: End<'_>) -> Vec<Packet> {
    let exchange = |(asker, other): (End<'_>, End<'_>)| {
        let question = packet(Transport::NeighbourSolicitation, asker, (SOLICITED_NODES.into(), other.1), 0);
        [question, packet(Transport::NeighbourAdvertisement, other, asker, 0)]
    };
    let packets = [(pod, gateway), (gateway, pod)].into_iter().flat_map(exchange);
    packets.map(|packet| Packet { state: FlowState::Untracked, ..packet }).collect()
}

pub fn tunnel_traffic(snapshot: &Snapshot) -> Vec<Traffic> {
    let mut all = Vec::new();
    for (link, tunnel) in snapshot.links.iter().filter_map(|link| Some((link, link.vxlan?))) {
        let is_behind = |range: IpNet| {
            snapshot.route_to(range.addr()).and_then(|it| snapshot.link_of(it)).is_some_and(|it| it.id == link.id)
        };
        let Some(peer) = snapshot.peers.iter().find(|peer| is_behind(peer.range)) else { continue };
        let far = peer.address.unwrap_or(step(tunnel.local, 1));
        // A VPN's routes are not in the main table.
        let holder =
            snapshot.addresses.iter().find(|it| it.net.addr() == tunnel.local).and_then(|it| snapshot.link(it.link));
        let routed = snapshot.route_to(far).and_then(|route| snapshot.link_of(route));
        let Some(uplink) = holder.filter(|link| !link.is_loopback() && link.kind != "dummy").or(routed) else {
            continue;
        };
        let is_tracked = link.id.name != agent::TUNNEL || snapshot.agent.as_ref().is_some_and(|it| it.tracks_tunnel);
        all.extend(Traffic::of_tunnel(tunnel.local, (far, Some(&uplink.id)), tunnel.port, is_tracked));
    }
    all
}

pub fn wireguard_traffic(snapshot: &Snapshot) -> Option<[Traffic; 2]> {
    let node = snapshot.agent.as_ref()?.node.as_ref()?;
    let (near, port) = (*node.addresses.first()?, node.wireguard?.port.get());
    let far = snapshot.peers.iter().filter_map(|peer| peer.address).find(|far| far.is_ipv4() == near.is_ipv4())?;
    let uplink = snapshot.links.iter().find(|link| Some(&link.id.name) == node.interface.as_ref())?;
    Some(Traffic::of_tunnel(near, (far, Some(&uplink.id)), port, true))
}
