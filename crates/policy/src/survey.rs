//! Questions about many connections at once.

use serde::Serialize;

use crate::explain::View;
use crate::policy::Rule;
use crate::port::RulePort;
use crate::{Direction, Party, Policy, Port, PortRange, Protocol, Reason, World};

/// The ports on which one party can reach another, in order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Reach(pub Vec<PortRange>);

impl Reach {
    fn everything() -> Self {
        Self(Protocol::ALL.map(PortRange::whole).into())
    }

    fn merged(mut ranges: Vec<PortRange>) -> Self {
        ranges.sort();
        ranges.dedup_by(|next, kept| {
            let is_joined = next.protocol == kept.protocol && next.first <= kept.last.saturating_add(1);
            kept.last = if is_joined { kept.last.max(next.last) } else { kept.last };
            is_joined
        });
        Self(ranges)
    }

    /// Whether every port is open.
    pub fn is_total(&self) -> bool {
        *self == Self::everything()
    }

    /// Whether this port is.
    pub fn contains(&self, port: Port) -> bool {
        self.0.iter().any(|range| range.contains(port))
    }
}

/// What enforcing a policy does to a cluster that has enforced none.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Effect {
    /// The policy, as `NAMESPACE/NAME`.
    pub policy: String,
    /// The pods that will refuse some of the connections that come to them.
    pub ingress: Vec<String>,
    /// Those that will be refused some of their own.
    pub egress: Vec<String>,
    /// Those of the latter that may reach port 53/UDP nowhere.
    #[serde(rename = "withoutDNS")]
    pub without_dns: Vec<String>,
    /// Why it cannot be compiled.
    pub fault: Option<String>,
}

impl World {
    /// All that [`World::explain`] would allow between two parties.
    pub fn reach(&self, client: &Party, server: &Party) -> Reach {
        let Ok(ends) = client.ends(server) else { return Reach::default() };
        let [Reach(egress), Reach(ingress)] = View::both(ends).map(|view| match self.ahead_of_rules(&view) {
            Err(Reason::OtherTenant { .. }) => Reach::default(),
            Err(_) => Reach::everything(),
            Ok(pod) => {
                let rules = self.isolating(pod, view.direction).flat_map(|policy| {
                    policy.rules(view.direction).iter().filter(move |rule| view.peer_obstacles(policy, rule).is_empty())
                });
                Reach::merged(rules.flat_map(|rule| view.ports_of(rule)).collect())
            }
        });
        let common = |a: &PortRange, b: &PortRange| {
            let range = PortRange { first: a.first.max(b.first), last: a.last.min(b.last), ..*a };
            (a.protocol == b.protocol && range.first <= range.last).then_some(range)
        };
        Reach(egress.iter().flat_map(|a| ingress.iter().filter_map(move |b| common(a, b))).collect())
    }

    /// One for each policy. A pod that some rule opens to everything is not listed.
    pub fn effects(&self) -> Vec<Effect> {
        let dns = Port { protocol: Protocol::Udp, number: 53 };
        let effect = |policy: &Policy| {
            let pods = |direction, is_spared: &dyn Fn(&Rule) -> bool| {
                let selected = self
                    .pods_in(&policy.meta.namespace)
                    .filter(|pod| pod.is_policed() && policy.isolates(pod, direction));
                let bitten = selected
                    .filter(|pod| !self.isolating(pod, direction).flat_map(|it| it.rules(direction)).any(is_spared));
                bitten.map(|pod| pod.meta.to_string()).collect()
            };
            let [egress, ingress] =
                Direction::BOTH.map(|it| pods(it, &|rule| rule.peers.is_empty() && rule.ports.is_empty()));
            // Only the server could say what a name stands for.
            let may_be_dns = |port: &RulePort| port.on(None).is_none_or(|range| range.contains(dns));
            let without_dns =
                pods(Direction::Egress, &|rule| rule.ports.is_empty() || rule.ports.iter().any(may_be_dns));
            Effect { policy: policy.meta.to_string(), ingress, egress, without_dns, fault: policy.fault.clone() }
        };
        self.policies().map(effect).collect()
    }
}
