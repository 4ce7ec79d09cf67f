//! The way to other nodes' pods: the route, real probes, and the path's MTU.

use std::collections::HashMap;

use address::NodeRange;
use agent::paths::{self, Certainty, Diagnosis, Examined};
use host::state::Store;
use kernel::{Link, Protocol};

use crate::snapshot::Peer;
use crate::{Halt, Outcome, Report, Severity, Snapshot, in_parallel, not_applicable, on_node, pings};

/// Nothing listens on `discard`.
const PORTS: [(Protocol, u16); 2] = [(Protocol::Udp, 9), (Protocol::Tcp, 9)];

pub fn check(snapshot: &Snapshot, report: &mut Report) -> Outcome {
    let chosen = snapshot.options.peers.as_ref();
    chosen.into_iter().flatten().for_each(|name| check_is_served(snapshot, name, report));
    if snapshot.peers.is_empty() {
        let is_known = snapshot.agent.is_some() || !snapshot.options.cluster_cidr.is_empty();
        return if is_known {
            report.conclude("there are none".into())
        } else {
            Err(not_applicable("other nodes are not known here; give --cluster-cidr"))
        };
    }
    let mut routed =
        Vec::from_iter(snapshot.peers.iter().filter_map(|peer| Some((peer, route(snapshot, peer, report)?))));
    if let Some(chosen) = chosen {
        routed.retain(|(peer, _)| chosen.contains(&peer.name));
    } else {
        fastrand::shuffle(&mut routed);
        // The links take turns, so that the one tunnel to a few peers is not missed among many.
        let mut turns = HashMap::<_, usize>::new();
        routed.sort_by_cached_key(|(peer, link)| {
            (!peer.is_suspect, *turns.entry(link.id.index).and_modify(|turn| *turn += 1).or_default())
        });
        routed.truncate(snapshot.options.sample);
    }
    let sound = probe(snapshot, &routed, &PORTS, report)?;
    report.conclude(format!(
        "{} ranges have their route, and {sound} of the {} probed answer at full size",
        snapshot.peers.len(),
        routed.len()
    ))
}

/// A range that has no path is not probed, and must not pass for sound.
fn check_is_served(snapshot: &Snapshot, name: &str, report: &mut Report) {
    let rows = Vec::from_iter(snapshot.agent.iter().flat_map(|status| &status.peers).filter(|row| row.name == name));
    let cause = match rows.iter().find(|row| ["unreachable", "skipped"].contains(&row.path)) {
        Some(row) => row.problem.as_deref().unwrap_or_default(),
        None if rows.is_empty() => "this node's agent knows no range of it; see both agents' logs",
        None => return,
    };
    let message = format!("there is no path to node {name}: {cause}");
    report.about_peer(name, |report| report.relay(Severity::Fault, &message));
}

/// The link that leads to a peer, unless its route is at fault.
pub fn route<'a>(snapshot: &'a Snapshot, peer: &Peer, report: &mut Report) -> Option<&'a Link> {
    let route = snapshot.route_to(NodeRange(peer.range).gateway());
    match (route.and_then(|route| snapshot.link_of(route)), &peer.link) {
        (Some(link), None) => return Some(link),
        (Some(link), Some(wanted)) if link.id.name == *wanted && route.is_some_and(|it| it.is_ours) => {
            return Some(link);
        }
        _ => {}
    }
    let rival = route.filter(|route| !route.is_ours && peer.range.contains(&route.destination));
    let cure =
        rival.map_or("podwire repair".into(), |it| format!("ip route delete {} metric {}", it.destination, it.metric));
    let fault = if rival.is_some() { "someone else's" } else { "missing" };
    report.fault(format!("the route to {} of node {} is {fault}", peer.range, peer.name), on_node(cure));
    None
}

/// Returns how many of them were shown to be sound.
pub fn probe(
    snapshot: &Snapshot,
    routed: &[(&Peer, &Link)],
    ports: &[(Protocol, u16)],
    report: &mut Report,
) -> Result<usize, Halt> {
    let (responsive, others): (Vec<_>, Vec<_>) = routed.iter().copied().partition(|(peer, _)| peer.is_responsive);
    let ranges = Vec::from_iter(responsive.iter().map(|(peer, _)| peer.range));
    let examined = if ranges.is_empty() { Vec::new() } else { paths::examine(&Store::from_env(), &ranges, ports)? };
    let mut sound = 0;
    for Examined { range, diagnosis } in examined {
        let Some(Diagnosis { message, certainty, .. }) = diagnosis else {
            sound += 1;
            continue;
        };
        let severity = match certainty {
            Certainty::Broken => Severity::Fault,
            Certainty::Untested => Severity::Unknown,
            Certainty::PeerIsDown => Severity::Warning,
        };
        for (peer, _) in responsive.iter().filter(|(peer, _)| peer.range == range) {
            report.about_peer(&peer.name, |report| report.relay(severity, &message));
        }
    }
    let probed = in_parallel(others, |(peer, link)| {
        let mut own = Report::new(report.check);
        let is_sound = own.about_peer(&peer.name, |own| {
            pings::probe(snapshot, peer, link, own).map_err(|halt| own.halt(halt)).unwrap_or(false)
        });
        (is_sound, own.findings)
    });
    sound += probed.iter().filter(|(is_sound, _)| *is_sound).count();
    report.findings.extend(probed.into_iter().flat_map(|(_, findings)| findings));
    Ok(sound)
}
