//! `podwire policy suggest`: NetworkPolicies that allow some flows, and nothing else. Pure.

mod selectors;
#[cfg(test)]
mod tests;
mod yaml;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use policy::Protocol;

use crate::flows::{Flow, Named, Verdict};
use crate::{Error, Result, few, printable};
use selectors::{Selector, Workload, Workloads, workload_of};

const DNS_PORT: u16 = 53;
/// No policy of the user's is likely to have such a name, and so to be replaced.
const PREFIX: &str = "suggested-";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Peer {
    Pods(String, Selector),
    Address(IpAddr),
}

type Ports = BTreeSet<(u16, Protocol)>;
type Rules = BTreeMap<Peer, Ports>;

/// What the policies are made from.
pub struct Evidence<'a> {
    /// The flows, of any namespace.
    pub flows: &'a [Flow],
    /// Pods that may have had none, and that must not be selected by mistake.
    pub pods: &'a [Named],
    /// For how long they were watched, as in "during 5m".
    pub period: &'a str,
    /// Why flows may be missing.
    pub gaps: &'a [String],
}

/// The policies for a namespace, as YAML.
pub fn suggest(namespace: &str, evidence: &Evidence<'_>) -> Result<String> {
    let (mut workloads, mut left_out) = (Workloads::default(), BTreeMap::<_, usize>::new());
    let in_flows = evidence.flows.iter().flat_map(|flow| ends(flow).into_iter().filter_map(|(_, pod)| pod));
    in_flows.chain(evidence.pods.iter().cloned()).for_each(|pod| workloads.add(&pod));
    let mut selectors = BTreeMap::<Workload, _>::new();
    let mut selector =
        |pod: &Named| selectors.entry(workload_of(pod)).or_insert_with_key(|it| workloads.selector(it)).0.clone();

    // By the selector of their pods: a name, and the rules of egress and of ingress.
    let (mut policies, mut used) = (BTreeMap::<Selector, (String, [Rules; 2])>::new(), 0);
    for flow in evidence.flows.iter().filter(|flow| flow.concerns(namespace)) {
        let ports = match ports(flow) {
            Ok(ports) => ports,
            Err(reason) => {
                *left_out.entry(reason).or_default() += 1;
                continue;
            }
        };
        // A pod's own node always reaches it, as for the kubelet's probes.
        if flow.from_pod.is_none() && flow.from_node.is_some() && flow.from_node == flow.to_node {
            continue;
        }
        used += 1;
        let ends = ends(flow);
        for (direction, (_, own)) in ends.iter().enumerate() {
            let Some(own) = own.as_ref().filter(|pod| workload_of(pod).0 == namespace) else { continue };
            let peer = match &ends[1 - direction] {
                (_, Some(pod)) => Peer::Pods(workload_of(pod).0, selector(pod)),
                (address, None) => Peer::Address(*address),
            };
            let (_, rules) =
                policies.entry(selector(own)).or_insert_with(|| (name_of(&own.workload), Default::default()));
            rules[direction].entry(peer).or_default().extend(&ports);
        }
    }
    if policies.is_empty() {
        let cure = "watch for longer, while its pods are at work";
        return Err(Error::Fault(format!("namespace {namespace} had no flow to allow {}; {cure}", evidence.period)));
    }

    let mut notes = vec![
        format!("These allow the {used} flows that namespace {namespace} had {}, and nothing else.", evidence.period),
        "What is rarer than that, such as a nightly job, will be denied. To try them without dropping anything:".into(),
        format!("  kubectl annotate namespace {namespace} podwire/policy-audit=true"),
        format!("  podwire flows --namespace {namespace} --denied"),
    ];
    notes.extend(left_out.iter().map(|(reason, count)| format!("Left out: {count} {reason}.")));
    notes.extend(evidence.gaps.iter().map(|gap| format!("INCOMPLETE: {gap}.")));
    for ((namespace, name), (_, twins)) in selectors.iter().filter(|(_, (_, twins))| !twins.is_empty()) {
        notes
            .push(format!("No stable label tells {name} in {namespace} from {}, so they share its rules.", few(twins)));
    }
    let comments = String::from_iter(
        notes.iter().map(|note| format!("# {}\n", printable(note).replace(['\u{2028}', '\u{2029}'], " "))),
    );
    Ok([comments].into_iter().chain(documents(namespace, policies)).collect::<Vec<_>>().join("---\n"))
}

/// The policy that closes the rest comes last, so that nothing which is allowed pauses while they are applied.
fn documents(namespace: &str, policies: BTreeMap<Selector, (String, [Rules; 2])>) -> Vec<String> {
    let last = format!("{PREFIX}default-deny");
    let (mut taken, mut documents) = (BTreeSet::from([last.clone()]), BTreeMap::new());
    for (selector, (name, rules)) in policies {
        let mut names = [name.clone()].into_iter().chain((2_u32..).map(|number| format!("{name}-{number}")));
        let name = names.find(|name| taken.insert(name.clone())).unwrap_or_default();
        documents.insert(name.clone(), yaml::policy(namespace, &name, &selector.to_string(), &rules));
    }
    documents.into_values().chain([yaml::policy(namespace, &last, "{}", &Default::default())]).collect()
}

/// The client and the server, each with its pod.
fn ends(flow: &Flow) -> [(IpAddr, Option<Named>); 2] {
    let ends = [
        (flow.from, &flow.from_pod, &flow.from_workload, &flow.from_labels),
        (flow.to, &flow.to_pod, &flow.to_workload, &flow.to_labels),
    ];
    ends.map(|(address, pod, workload, labels)| {
        let named =
            || Some(Named { pod: pod.clone()?, workload: workload.clone()?, labels: labels.clone()?, node: None });
        (address, named())
    })
}

/// The ports to open for a flow, or why it gets no rule.
fn ports(flow: &Flow) -> Result<Ports, &'static str> {
    let mut ends = ends(flow).into_iter().zip([&flow.from_pod, &flow.to_pod]);
    if flow.verdict == Verdict::Denied && !flow.audit {
        return Err("that policy has denied");
    }
    if flow.unknown_pod || ends.any(|((_, named), pod)| named.is_none() && pod.is_some()) {
        return Err("with a pod whose labels are not known");
    }
    match flow.port.filter(|port| *port != 0).zip(flow.protocol) {
        None => Err("without ports, such as pings, which a rule could allow only along with every port"),
        // A resolver turns to TCP when an answer is large.
        Some((DNS_PORT, _)) => Ok([(DNS_PORT, Protocol::Tcp), (DNS_PORT, Protocol::Udp)].into()),
        Some((port, protocol)) => Ok([(port, protocol.into())].into()),
    }
}

fn name_of(workload: &str) -> String {
    let name = workload.rsplit('/').next().unwrap_or_default().to_lowercase();
    let name = format!("{PREFIX}{:.200}", name.replace(|c: char| !c.is_ascii_alphanumeric(), "-"));
    name.trim_end_matches('-').into()
}
