//! A NetworkPolicy, checked.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::labels::Selector;
use crate::peer::Peer;
use crate::port::RulePort;
use crate::{Meta, Pod};

/// Each pair of a peer and a port is a step that the first packet of a connection may walk through.
const MOST_STEPS: usize = 10_000;

/// Which end of a connection a pod is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, Serialize)]
#[serde(rename_all(serialize = "lowercase"))]
pub enum Direction {
    /// The client.
    Egress,
    /// The server.
    Ingress,
}

impl Direction {
    /// In the order in which a connection meets them.
    pub const BOTH: [Self; 2] = [Self::Egress, Self::Ingress];
}

impl fmt::Display for Direction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["egress", "ingress"][*self as usize])
    }
}

/// A NetworkPolicy. Any spec can be read: one that makes no sense isolates the pods it selects, and allows nothing.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(from = "Document")]
pub struct Policy {
    /// Its name and namespace.
    pub meta: Meta,
    /// Why it allows nothing, if it cannot be compiled.
    pub fault: Option<String>,
    selector: Selector,
    rules: Rules,
}

/// By direction; `None` for one that the policy does not isolate.
type Rules = [Option<Vec<Rule>>; 2];

/// An empty list means any.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rule {
    pub peers: Vec<Peer>,
    pub ports: Vec<RulePort>,
}

#[derive(Deserialize)]
struct Document {
    metadata: Meta,
    #[serde(default)]
    spec: Value,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Spec {
    pod_selector: Option<Selector>,
    policy_types: Option<Vec<Direction>>,
    ingress: Option<Vec<Option<IngressRule>>>,
    egress: Option<Vec<Option<EgressRule>>>,
}

#[derive(Default, Deserialize)]
struct IngressRule {
    from: Option<Vec<Peer>>,
    ports: Option<Vec<RulePort>>,
}

#[derive(Default, Deserialize)]
struct EgressRule {
    to: Option<Vec<Peer>>,
    ports: Option<Vec<RulePort>>,
}

impl From<Document> for Policy {
    fn from(Document { metadata: meta, spec }: Document) -> Self {
        let checked = serde_path_to_error::deserialize::<_, Option<Spec>>(&spec);
        let checked = checked.map_err(|error| format!("spec.{:.300}", error.to_string()));
        match checked.and_then(|spec| spec.unwrap_or_default().check()) {
            Ok((selector, rules)) => Self { meta, fault: None, selector, rules },
            // What cannot be read even of these is taken in its widest sense.
            Err(fault) => {
                let types = Vec::<Direction>::deserialize(&spec["policyTypes"]).ok().filter(|types| !types.is_empty());
                let rules =
                    Direction::BOTH.map(|it| types.as_ref().is_none_or(|types| types.contains(&it)).then(Vec::new));
                Self {
                    meta,
                    fault: Some(fault),
                    selector: Selector::deserialize(&spec["podSelector"]).unwrap_or_default(),
                    rules,
                }
            }
        }
    }
}

impl Spec {
    fn check(self) -> Result<(Selector, Rules), String> {
        let rule = |peers: Option<_>, ports: Option<_>| Rule {
            peers: peers.unwrap_or_default(),
            ports: ports.unwrap_or_default(),
        };
        let egress = Vec::from_iter(
            self.egress.into_iter().flatten().map(Option::unwrap_or_default).map(|it| rule(it.to, it.ports)),
        );
        let ingress = Vec::from_iter(
            self.ingress.into_iter().flatten().map(Option::unwrap_or_default).map(|it| rule(it.from, it.ports)),
        );
        let [has_egress, has_ingress] = match self.policy_types.filter(|types| !types.is_empty()) {
            Some(types) => Direction::BOTH.map(|direction| types.contains(&direction)),
            None => [!egress.is_empty(), true],
        };
        let rules = [has_egress.then_some(egress), has_ingress.then_some(ingress)];
        let steps: usize = rules.iter().flatten().flatten().map(Rule::steps).sum();
        if steps > MOST_STEPS {
            return Err(format!(
                "it has {steps} pairs of a peer and a port, and may have {MOST_STEPS}; use endPort, or wider selectors"
            ));
        }
        Ok((self.pod_selector.unwrap_or_default(), rules))
    }
}

impl Rule {
    /// All its blocks share one set.
    fn steps(&self) -> usize {
        (self.peers.iter().filter(|peer| matches!(peer, Peer::Pods { .. })).count() + 1) * self.ports.len().max(1)
    }
}

impl Policy {
    /// Whether it isolates a pod of its namespace in this direction.
    pub fn isolates(&self, pod: &Pod, direction: Direction) -> bool {
        self.covers(direction) && self.selector.selects(&pod.meta.labels)
    }

    pub(crate) fn covers(&self, direction: Direction) -> bool {
        self.rules[direction as usize].is_some()
    }

    pub(crate) fn rules(&self, direction: Direction) -> &[Rule] {
        self.rules[direction as usize].as_deref().unwrap_or_default()
    }
}
