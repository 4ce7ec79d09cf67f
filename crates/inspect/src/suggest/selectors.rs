//! Selectors that pick a workload's pods, those of its next version too, and no other workload's.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use cluster::Labels;

use super::yaml::scalar;
use crate::flows::Named;

/// Labels that differ between a workload's pods or its versions, by what follows any prefix.
const CHANGING: [&str; 15] = [
    "canonical-revision",
    "chart",
    "controller-revision-hash",
    "controller-uid",
    "job-completion-index",
    "job-name",
    "pod-index",
    "pod-name",
    "pod-template-generation",
    "pod-template-hash",
    "region",
    "revision",
    "rollouts-pod-template-hash",
    "version",
    "zone",
];

/// Its namespace, and `KIND/NAME`.
pub type Workload = (String, String);

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Selector {
    labels: Labels,
    absent: BTreeSet<String>,
}

#[derive(Default)]
pub struct Workloads {
    /// The stable labels that all its pods have, and every key that any has.
    labels: BTreeMap<Workload, (Labels, BTreeSet<String>)>,
}

pub fn workload_of(pod: &Named) -> Workload {
    (pod.pod.split('/').next().unwrap_or_default().into(), pod.workload.clone())
}

impl Workloads {
    pub fn add(&mut self, pod: &Named) {
        let (common, keys) =
            self.labels.entry(workload_of(pod)).or_insert_with(|| (pod.labels.clone(), BTreeSet::new()));
        let is_stable = |key: &str| !CHANGING.contains(&key.rsplit('/').next().unwrap_or(key));
        common.retain(|key, value| is_stable(key) && pod.labels.get(key) == Some(value));
        keys.extend(pod.labels.keys().cloned());
    }

    /// Also returns the other workloads that it selects, since no label tells them apart.
    pub fn selector(&self, workload: &Workload) -> (Selector, Vec<&str>) {
        let (labels, keys) = &self.labels[workload];
        let (mut absent, mut twins) = (BTreeSet::new(), Vec::new());
        let namespace =
            self.labels.range((workload.0.clone(), String::new())..).take_while(|(it, _)| it.0 == workload.0);
        for (other, (theirs, _)) in namespace.filter(|(other, _)| *other != workload) {
            let is_selected = labels.iter().all(|(key, value)| theirs.get(key) == Some(value));
            if !is_selected || theirs.keys().any(|key| absent.contains(key)) {
                continue;
            }
            match theirs.keys().find(|key| !keys.contains(*key)) {
                Some(key) => _ = absent.insert(key.clone()),
                None => twins.push(other.1.as_str()),
            }
        }
        (Selector { labels: labels.clone(), absent }, twins)
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let labels =
            Vec::from_iter(self.labels.iter().map(|(key, value)| format!("{}: {}", scalar(key), scalar(value))));
        let absent =
            Vec::from_iter(self.absent.iter().map(|key| format!("{{key: {}, operator: DoesNotExist}}", scalar(key))));
        let mut parts = Vec::new();
        parts.extend((!labels.is_empty()).then(|| format!("matchLabels: {{{}}}", labels.join(", "))));
        parts.extend((!absent.is_empty()).then(|| format!("matchExpressions: [{}]", absent.join(", "))));
        write!(f, "{{{}}}", parts.join(", "))
    }
}
