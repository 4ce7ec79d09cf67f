//! Making one flow of what the client's node and the server's say. Only the first knows the Service, and only the
//! second whether ingress has passed, so each flow is held for a moment.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::time::Duration;

use policy::{Decision, Direction, Explanation, Passes, Reason};
use tokio::time::Instant;

use super::names::{Names, Owner};
use super::{Flow, Verdict};
use crate::printable;
use crate::protocol::{Decider, Denied, Ends, Passed};

const HOLD: Duration = Duration::from_secs(1);
/// A pod can connect some seconds before its kubelet has published its address.
const HOLD_FOR_A_NAME: Duration = Duration::from_secs(6);
/// Past this many, the flows that were shown are forgotten, and may be shown again.
const MOST_REMEMBERED: usize = 1_000_000;

#[derive(Default)]
pub struct Merger {
    held: HashMap<Ends, Held>,
    shown: HashSet<(Ends, bool)>,
}

struct Held {
    since: Instant,
    time: jiff::Timestamp,
    called: Option<SocketAddr>,
    /// Whether a new connection has passed the last node that has a say.
    has_arrived: bool,
    /// Whether any is newer than the watch.
    is_new: bool,
    denial: Option<Denied>,
}

impl Merger {
    pub fn note_passed(&mut self, passed: Passed, now: Instant) {
        let held = self.hold(passed.ends, now);
        held.called = held.called.or(passed.called);
        held.has_arrived |= passed.is_last && !passed.was_open;
        held.is_new |= !passed.was_open;
    }

    pub fn note_denied(&mut self, denied: Denied, now: Instant) {
        let denial = &mut self.hold(denied.ends, now).denial;
        // One end may only audit, and the other drop.
        if denial.as_ref().is_none_or(|earlier| earlier.audit) {
            *denial = Some(denied);
        }
    }

    fn hold(&mut self, ends: Ends, since: Instant) -> &mut Held {
        let time = jiff::Timestamp::now();
        self.held.entry(ends).or_insert(Held {
            since,
            time,
            called: None,
            has_arrived: false,
            is_new: false,
            denial: None,
        })
    }

    /// The flows that have been held for long enough by `now`, or all, and have not been shown before.
    pub fn due(&mut self, names: &Names, now: Option<Instant>) -> Vec<Flow> {
        let is_due = |ends: &Ends, held: &mut Held| {
            let is_in_doubt = |address| matches!(names.owner(address), Owner::UnknownPod | Owner::FormerPod(_));
            let hold = if is_in_doubt(ends.from) || is_in_doubt(ends.to) { HOLD_FOR_A_NAME } else { HOLD };
            now.is_none_or(|now| now >= held.since + hold)
        };
        let mut due = Vec::from_iter(self.held.extract_if(is_due));
        due.sort_by_key(|(_, held)| held.since);
        if self.shown.len() > MOST_REMEMBERED {
            self.shown.clear();
        }
        let mut flows = Vec::new();
        for (ends, held) in due {
            for (verdict, audit, decider) in held.verdicts(names.judge(&ends)) {
                if self.shown.insert((ends, verdict == Verdict::Allowed)) {
                    flows.push(describe(names, &ends, &held, (verdict, audit, decider)));
                }
            }
        }
        flows
    }
}

impl Held {
    /// Each with whether it is a denial that passed. What nodes have seen goes before what the objects say.
    fn verdicts(&self, judged: Option<Explanation>) -> Vec<(Verdict, bool, Decider)> {
        let decider = || judged.as_ref().map(decider).unwrap_or_default();
        let allowed = || {
            (Verdict::Allowed, false, judged.as_ref().filter(|it| it.is_allowed).map(|_| decider()).unwrap_or_default())
        };
        match (&self.denial, &judged) {
            // Policy has changed while it was held.
            (Some(denial), Some(judged)) if self.has_arrived && judged.is_allowed && !denial.audit => {
                vec![(Verdict::Denied, false, denial.decider.clone()), allowed()]
            }
            (Some(denial), _) => vec![(Verdict::Denied, denial.audit, denial.decider.clone())],
            (None, Some(judged)) if !judged.is_allowed && judged.passes == Passes::Yes => {
                vec![(Verdict::Denied, true, decider())]
            }
            // An entry of conntrack outlasts the right to its connection.
            (None, Some(judged)) if !judged.is_allowed && !self.has_arrived && !may_be_named(judged) => {
                Vec::from_iter(self.is_new.then(|| (Verdict::Denied, false, decider())))
            }
            (None, _) => vec![allowed()],
        }
    }
}

/// Whether a domain name may have allowed it, of which only the client's node knows.
fn may_be_named(judged: &Explanation) -> bool {
    judged.ingress.is_allowed && !judged.egress.unless_looked_up.is_empty()
}

/// The end that denies, or else the last at which a policy allows.
fn decider(explanation: &Explanation) -> Decider {
    let of = |direction: Direction, decision: &Decision| {
        let (policy, rule) = match &decision.reason {
            Reason::Rule { policy, rule } | Reason::ClusterRule { policy, rule, .. } => {
                (Some(policy.clone()), Some(rule.clone()))
            }
            Reason::NoRule { isolated_by, .. } => (Some(isolated_by.join(", ")), None),
            _ if decision.is_allowed => return None,
            _ => (None, None),
        };
        Some(Decider { direction: Some(direction.to_string()), tier: decision.tier, policy, rule })
    };
    let [egress, ingress] = [(Direction::Egress, &explanation.egress), (Direction::Ingress, &explanation.ingress)];
    let order = if explanation.egress.is_allowed { [ingress, egress] } else { [egress, ingress] };
    order.into_iter().find_map(|(direction, decision)| of(direction, decision)).unwrap_or_default()
}

fn describe(names: &Names, ends: &Ends, held: &Held, (verdict, audit, decider): (Verdict, bool, Decider)) -> Flow {
    let owners = [ends.from, ends.to].map(|address| names.owner(address));
    let [(from_pod, from_node), (to_pod, to_node)] = owners.each_ref().map(|owner| match owner {
        Owner::Pod(pod) | Owner::FormerPod(pod) => (Some(*pod), pod.node.clone()),
        Owner::Node(node) => (None, Some(node.to_string())),
        Owner::UnknownPod | Owner::Outside => (None, None),
    });
    let [direction, policy, rule] =
        [decider.direction, decider.policy, decider.rule].map(|it| it.as_deref().map(printable));
    Flow {
        time: format!("{:.0}", held.time),
        verdict,
        audit,
        from: ends.from,
        from_pod: from_pod.map(|it| it.pod.clone()),
        from_workload: from_pod.map(|it| it.workload.clone()),
        from_node,
        from_labels: from_pod.map(|it| it.labels.clone()),
        to: ends.to,
        to_pod: to_pod.map(|it| it.pod.clone()),
        to_workload: to_pod.map(|it| it.workload.clone()),
        to_node,
        to_labels: to_pod.map(|it| it.labels.clone()),
        protocol: ends.protocol,
        port: ends.port,
        service: held.called.and_then(|called| names.service(called)),
        unknown_pod: owners.iter().any(|owner| matches!(owner, Owner::UnknownPod)),
        decider: Decider { direction, tier: decider.tier, policy, rule },
    }
}
