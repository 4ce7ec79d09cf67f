//! Judging one connection, with the reasons.

use std::fmt;

use serde::Serialize;

use crate::party::End;
use crate::peer::{Peer, PodGroup, Scope};
use crate::policy::Rule;
use crate::tenant::Tenant;
use crate::world::Identity;
use crate::{Direction, Isolation, NoAnswer, Party, Pod, Policy, Port, PortRange, Protocol, World};

/// The fate of a connection.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Explanation {
    /// Whether both ends allow it.
    #[serde(rename = "allowed")]
    pub is_allowed: bool,
    /// At the client.
    pub egress: Decision,
    /// At the server.
    pub ingress: Decision,
}

/// What one end makes of a connection.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Decision {
    /// Whether it lets it pass.
    #[serde(rename = "allowed")]
    pub is_allowed: bool,
    /// Why.
    #[serde(flatten)]
    pub reason: Reason,
}

/// Why an end decides as it does.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "reason", rename_all = "kebab-case", rename_all_fields = "camelCase")]
#[non_exhaustive]
pub enum Reason {
    /// The cluster enforces nothing.
    Flat,
    /// The end is no pod, or is on the host's network.
    NotAPod,
    /// The pod talks to itself.
    Itself,
    /// The other end is the pod's own node.
    OwnNode,
    /// No policy isolates the pod in this direction.
    NotIsolated,
    /// A rule allows it.
    Rule {
        /// The policy, as `NAMESPACE/NAME`.
        policy: String,
        /// The rule's place in the spec, such as `ingress[0]`.
        rule: String,
    },
    /// The other end is not of the pod's tenant.
    OtherTenant {
        /// The two tenants, in words.
        detail: String,
    },
    /// Policies isolate the pod, and none of their rules allows it.
    NoRule {
        /// Those policies.
        isolated_by: Vec<String>,
        /// The rule that comes nearest, if they have any.
        nearest_miss: Option<Miss>,
    },
}

/// A rule that does not allow a connection.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Miss {
    /// The policy, as `NAMESPACE/NAME`.
    pub policy: String,
    /// The rule's place in the spec.
    pub rule: String,
    /// What stands in the way.
    pub obstacles: Vec<String>,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Flat => f.write_str("the isolation is flat, so nothing is enforced"),
            Self::NotAPod => f.write_str("policies apply only to pods that have a network of their own"),
            Self::Itself => f.write_str("a pod can always reach itself"),
            Self::OwnNode => f.write_str("a pod and its own node can always reach each other"),
            Self::NotIsolated => f.write_str("no policy isolates the pod in this direction"),
            Self::Rule { policy, rule } => write!(f, "by rule {rule} of policy {policy}"),
            Self::OtherTenant { detail } => f.write_str(detail),
            Self::NoRule { isolated_by, nearest_miss } => {
                write!(f, "the pod is isolated by {}, and no rule allows this", isolated_by.join(", "))?;
                let Some(Miss { policy, rule, obstacles }) = nearest_miss else { return Ok(()) };
                write!(f, "\nnearest miss: rule {rule} of policy {policy}")?;
                obstacles.iter().try_for_each(|obstacle| write!(f, "\n- {obstacle}"))
            }
        }
    }
}

/// A connection as one of its ends sees it.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub direction: Direction,
    pub own: End<'a>,
    pub other: End<'a>,
}

impl<'a> View<'a> {
    pub fn both([client, server]: [End<'a>; 2]) -> [Self; 2] {
        [
            Self { direction: Direction::Egress, own: client, other: server },
            Self { direction: Direction::Ingress, own: server, other: client },
        ]
    }

    /// The ports that a rule opens on this connection's server.
    pub fn ports_of(&self, rule: &Rule) -> Vec<PortRange> {
        let server = if self.direction == Direction::Ingress { self.own } else { self.other };
        match rule.ports[..] {
            [] => Protocol::ALL.map(PortRange::whole).into(),
            _ => rule.ports.iter().filter_map(|port| port.on(server.pod())).collect(),
        }
    }

    /// What keeps the other end from being the nearest of a rule's peers: nothing, if it is one.
    pub fn peer_obstacles(&self, policy: &Policy, rule: &Rule) -> Vec<String> {
        let all = rule.peers.iter().map(|peer| obstacles(peer, policy, self.other));
        all.min_by_key(Vec::len).unwrap_or_default()
    }
}

impl World {
    /// Judges a new connection.
    pub fn explain(&self, client: &Party, server: &Party, port: Port) -> Result<Explanation, NoAnswer> {
        let [egress, ingress] = View::both(client.ends(server)?).map(|view| {
            let reason = self.ahead_of_rules(&view).map_or_else(|reason| reason, |pod| self.by_rules(&view, pod, port));
            Decision { is_allowed: !matches!(reason, Reason::OtherTenant { .. } | Reason::NoRule { .. }), reason }
        });
        Ok(Explanation { is_allowed: egress.is_allowed && ingress.is_allowed, egress, ingress })
    }

    /// The pod whose policies decide, or else the reason that decides for every port.
    pub(crate) fn ahead_of_rules<'a>(&self, View { direction, own, other }: &View<'a>) -> Result<&'a Pod, Reason> {
        let Identity { pod, namespace } = own.identity.ok_or(Reason::NotAPod)?;
        if self.isolation() == Isolation::Flat {
            return Err(Reason::Flat);
        }
        if other.identity == own.identity {
            return Err(Reason::Itself);
        }
        if other.identity.is_none() && other.address.is_some_and(|address| pod.node_addresses.contains(&address)) {
            return Err(Reason::OwnNode);
        }
        let tenant = Tenant::of(namespace);
        if self.isolation() == Isolation::Multitenant && tenant != Tenant::Global {
            let stranger = match other.identity.map(|other| Tenant::of(&other.namespace)) {
                Some(others) => (!tenant.admits(&others)).then(|| format!("is in {others}")),
                None => other
                    .address
                    .filter(|it| self.space.contains(*it))
                    .map(|_| "has a pod's address and no tenant".into()),
            };
            if let Some(stranger) = stranger {
                return Err(Reason::OtherTenant {
                    detail: format!("the pod is in {tenant}, and the other end {stranger}"),
                });
            }
        }
        self.isolating(pod, *direction).next().map(|_| &**pod).ok_or(Reason::NotIsolated)
    }

    fn by_rules(&self, view: &View<'_>, pod: &Pod, port: Port) -> Reason {
        let (mut isolated_by, mut misses) = (Vec::new(), Vec::new());
        for policy in self.isolating(pod, view.direction) {
            let name = policy.meta.to_string();
            let faults = policy.fault.iter().map(|fault| vec![format!("the policy cannot be compiled: {fault}")]);
            misses.extend(
                faults.map(|obstacles| (0, Miss { policy: name.clone(), rule: view.direction.to_string(), obstacles })),
            );
            for (position, rule) in policy.rules(view.direction).iter().enumerate() {
                let (mut obstacles, ports) = (view.peer_obstacles(policy, rule), view.ports_of(rule));
                // A rule for the right peer is nearer than one for the right port.
                let mut distance = 2 * obstacles.len();
                if !ports.iter().any(|range| range.contains(port)) {
                    distance += 1;
                    obstacles.push(match &Vec::from_iter(ports.iter().map(PortRange::to_string))[..] {
                        [] => "the server has no port of the names that the rule lists".into(),
                        open => format!("it opens {}, and not {port}", open.join(", ")),
                    });
                }
                let (policy, rule) = (name.clone(), format!("{}[{position}]", view.direction));
                if distance == 0 {
                    return Reason::Rule { policy, rule };
                }
                misses.push((distance, Miss { policy, rule, obstacles }));
            }
            isolated_by.push(name);
        }
        Reason::NoRule { isolated_by, nearest_miss: misses.into_iter().min_by_key(|it| it.0).map(|it| it.1) }
    }
}

fn obstacles(peer: &Peer, policy: &Policy, other: End<'_>) -> Vec<String> {
    match (peer, other.identity, other.address) {
        (Peer::Block(block), _, None) => vec![format!("it is for {}, and the pod has no address yet", block.cidr.0)],
        (Peer::Block(block), _, Some(address)) if !block.cidr.0.contains(&address) => {
            vec![format!("{address} is not in {}", block.cidr.0)]
        }
        (Peer::Block(block), _, Some(address)) => {
            Vec::from_iter(block.exception_for(address).map(|except| format!("{address} is in the exception {except}")))
        }
        (Peer::Pods { .. }, None, _) => vec!["it is for pods, and the other end is none".into()],
        (Peer::Pods { namespaces, pods }, Some(Identity { pod, namespace }), _) => {
            let name = namespace.meta.name.escape_debug();
            let mut obstacles: Vec<_> = match PodGroup::new(&policy.meta.namespace, namespaces.as_ref(), pods).scope {
                Scope::Selected(it) => {
                    it.unmet(&namespace.meta.labels).map(|it| format!("namespace {name} does not match {it}")).collect()
                }
                scope if scope.contains(namespace) => Vec::new(),
                Scope::One(own) => vec![format!(
                    "with no namespaceSelector it is for namespace {}, and not {name}",
                    own.escape_debug()
                )],
            };
            obstacles.extend(pods.unmet(&pod.meta.labels).map(|it| format!("pod {} does not match {it}", pod.meta)));
            obstacles
        }
    }
}
