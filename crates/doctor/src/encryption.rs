//! How far encryption has got, and whether each peer answers through it.

use std::collections::BTreeMap;

use agent::encryption::PeerState;
use agent::{Phase, WIREGUARD};

use crate::{Outcome, Report, Severity, Snapshot, list, not_applicable, on_node};

pub fn check(snapshot: &Snapshot, report: &mut Report) -> Outcome {
    let found = snapshot.agent.as_ref().and_then(|it| Some((it, it.node.as_ref()?, it.node.as_ref()?.wireguard?)));
    let (status, node, wireguard) = found.ok_or_else(|| not_applicable("it is off"))?;
    if !snapshot.links.iter().any(|link| link.id.name == WIREGUARD && link.is_up()) {
        let message = format!("link {WIREGUARD} is gone or down, so no other node's pods are reached");
        report.breaking_paths(|report| report.fault(message, on_node("podwire repair")));
    }
    let progress = "`podwire status --cluster` shows which nodes are still to be updated, or deleted if they are gone";
    match wireguard.phase {
        Phase::Strict => {}
        Phase::Stopping | Phase::Stopped => report.warn("encryption is being turned off".into(), progress),
        _ if node.clear_peer_count == 0 => report.warn("clear text is still accepted from peers".into(), progress),
        _ => report.warn(
            format!("traffic with {} nodes is still clear: {}", node.clear_peer_count, list(&node.clear_peers)),
            progress,
        ),
    }
    let mut states = BTreeMap::<_, Vec<_>>::new();
    for (peer, state) in status.peers.iter().filter_map(|peer| Some((peer, peer.wireguard?.state))) {
        states.entry(state).or_default().push(&peer.name);
        if let Some(problem) = peer.problem.as_ref().filter(|_| state == PeerState::Silent) {
            let severity = if peer.is_ready { Severity::Fault } else { Severity::Warning };
            report.about_peer(&peer.name, |report| report.relay(severity, problem));
        }
    }
    let counts = states.into_iter().map(|(state, mut names)| {
        names.dedup();
        format!("{} {}", names.len(), state.name())
    });
    report.conclude(format!("no clear text is sent or accepted; peers: {}", list(counts)))
}
