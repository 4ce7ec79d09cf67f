//! `podwire check`: every node's `doctor`, and probes between the nodes, as one report.

mod fold;
mod targets;

use std::collections::BTreeSet;
use std::time::Duration;

use agent::Node;
use cluster::{Api, Right};
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};

use crate::protocol::{Check, Question};
use crate::{Agents, Error, Finding, Result, Severity, Silence, is_windows, list_nodes};
use targets::Targets;

/// How many nodes are asked at once.
const AT_ONCE: usize = 64;
/// Up to this many nodes, each probes all others.
const MOST_IN_FULL: usize = 17;
/// Otherwise each probes this many, and is probed by as many.
const SAMPLE: usize = 8;

/// One cause, with the nodes that have it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Folded {
    /// The check.
    pub check: String,
    /// How much it matters.
    pub severity: Severity,
    /// Where the cure is to be applied. It is empty for the cluster as a whole.
    pub nodes: Vec<String>,
    /// What it is.
    pub message: String,
    /// The least that would put it right.
    pub cure: Option<String>,
}

/// What one node has said.
struct Answer<'a> {
    node: &'a str,
    probed: Vec<&'a str>,
    findings: Vec<Finding>,
    /// Whether it has made the probes that it was asked for.
    is_whole: bool,
}

impl<'a> Answer<'a> {
    fn whole(node: &'a str, probed: Vec<&'a str>, mut findings: Vec<Finding>) -> Self {
        // A path that could not be probed is not known to be sound.
        for finding in findings.iter_mut().filter(|it| it.peer.is_some() && it.severity == Severity::Skipped) {
            finding.severity = Severity::Unknown;
        }
        Self { node, probed, findings, is_whole: true }
    }
}

impl Folded {
    fn new(finding: &Finding, nodes: impl IntoIterator<Item = impl Into<String>>) -> Self {
        // The text is a node's, so it is made printable again.
        let Finding { check, severity, message, cure, .. } =
            Finding::new(&finding.check, finding.severity, &finding.message, finding.cure.as_deref());
        Self { check, severity, nodes: nodes.into_iter().map(Into::into).collect(), message, cure }
    }

    fn of_cluster(check: &str, severity: Severity, message: &str) -> Self {
        Self::new(&Finding::new(check, severity, message, None), [""; 0])
    }
}

/// Returns the findings, the worst last. `progress` is told how many nodes have answered, and of how many.
pub async fn run(api: &Api, patience: Duration, progress: &dyn Fn(usize, usize)) -> Result<Vec<Folded>> {
    let rights = ["nodes", "services"].map(|resource| Right::everywhere("list", resource));
    let agents = Agents::find(api, None, rights.into()).await?;
    let (nodes, targets) = tokio::try_join!(list_nodes(api), Targets::find(api))?;
    let (windows, linux): (Vec<_>, Vec<_>) = nodes.iter().partition(|node| is_windows(node));
    if linux.is_empty() {
        return Err(Error::Fault("the cluster has no Linux node".into()));
    }
    let running = Vec::from_iter(linux.iter().map(|it| it.name.as_str()).filter(|name| agents.on(name).is_ok()));
    let asked = stream::iter(&linux).map(|node| ask(&agents, node, peers_of(&node.name, &running), &targets, patience));
    let (mut asked, mut answers) = (asked.buffer_unordered(AT_ONCE), Vec::new());
    progress(0, linux.len());
    while let Some(answer) = asked.next().await {
        answers.push(answer);
        progress(answers.len(), linux.len());
    }
    answers.sort_by_key(|answer| answer.node);

    let mut findings = fold::fold(&answers);
    targets.review(api, &nodes, &mut findings).await;
    add_summaries(&answers, running.len(), &mut findings);
    if !windows.is_empty() {
        let finding = Finding::new("agent", Severity::Warning, "Windows nodes are not checked", None);
        findings.push(Folded::new(&finding, windows.iter().map(|node| &node.name)));
    }
    findings.sort_by_key(|finding| std::cmp::Reverse(finding.severity));
    Ok(findings)
}

/// In a large cluster they are spread evenly over the sorted names, so that most are in another rack or zone.
fn peers_of<'a>(node: &str, running: &[&'a str]) -> Vec<&'a str> {
    let (count, Some(position)) = (running.len(), running.iter().position(|it| *it == node)) else { return Vec::new() };
    let (peers, stride) = if count <= MOST_IN_FULL { (count - 1, 1) } else { (SAMPLE, (count - 1) / SAMPLE) };
    (0..peers).map(|number| running[(position + 1 + number * stride) % count]).collect()
}

async fn ask<'a>(
    agents: &Agents,
    node: &'a Node,
    probed: Vec<&'a str>,
    targets: &Targets,
    patience: Duration,
) -> Answer<'a> {
    let peers = probed.iter().map(|name| name.to_string()).collect();
    let question = Check { peers, services: targets.services.clone(), resolvers: targets.resolvers.clone() };
    let silence = match agents.ask(&node.name, &Question::Check(question), patience).await {
        Ok(findings) => return Answer::whole(&node.name, probed, findings),
        Err(silence) => silence,
    };
    let (severity, message) = match silence {
        Silence::NoAgent(_) => (Severity::Fault, silence.to_string()),
        Silence::NoAnswer(_) if node.is_not_ready => (Severity::Fault, "it is not ready, and does not answer".into()),
        Silence::NoAnswer(_) => (Severity::Unknown, silence.to_string()),
        Silence::OtherRelease => (Severity::Unknown, "its agent is of another release, so only its doctor ran".into()),
    };
    let mut findings = vec![Finding::new("agent", severity, &message, Some(silence.cure()))];
    if matches!(silence, Silence::OtherRelease) {
        findings.extend(ask_doctor(agents, &node.name, patience).await.unwrap_or_default());
    }
    Answer { node: &node.name, probed: Vec::new(), findings, is_whole: false }
}

async fn ask_doctor(agents: &Agents, node: &str, patience: Duration) -> Option<Vec<Finding>> {
    #[derive(Deserialize)]
    struct Report {
        findings: Vec<Finding>,
    }
    let finished = agents.run(node, &["doctor", "--output=json"], patience).await.ok()?;
    Some(serde_json::from_slice::<Report>(&finished.output).ok()?.findings)
}

/// Says what was looked at and found sound.
fn add_summaries(answers: &[Answer<'_>], running: usize, findings: &mut Vec<Folded>) {
    let whole = Vec::from_iter(answers.iter().filter(|answer| answer.is_whole));
    let paths: usize = whole.iter().map(|answer| answer.probed.len()).sum();
    let sample = if running > MOST_IN_FULL {
        format!("a sample of {paths} paths, {SAMPLE} from and to each node,")
    } else {
        format!("{paths} paths between nodes")
    };
    let probes = format!("probed {sample} with TCP, UDP and full-size packets in each family");
    findings.push(Folded::of_cluster(
        "scope",
        Severity::Ok,
        &format!("asked {} of {} nodes", whole.len(), answers.len()),
    ));
    findings.push(Folded::of_cluster("scope", Severity::Ok, &probes));
    let doubted = BTreeSet::from_iter(findings.iter().map(|finding| finding.check.clone()));
    for (check, summary) in [
        ("encryption", "no clear text is sent or accepted"),
        ("services", "the Service kubernetes answers"),
        ("dns", "the cluster's DNS answers"),
    ] {
        let is_sound =
            |answer: &&&Answer<'_>| answer.findings.iter().any(|it| it.check == check && it.severity == Severity::Ok);
        let count = whole.iter().filter(is_sound).count();
        if count > 0 && count == whole.len() && !doubted.contains(check) {
            findings.push(Folded::of_cluster(check, Severity::Ok, &format!("{summary} on {count} nodes")));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn a_path_that_was_not_probed_is_unknown() {
        let skipped =
            Finding { peer: Some("b".into()), ..Finding::new("peers", Severity::Skipped, "not probed", None) };
        let folded = fold::fold(&[Answer::whole("a", vec!["b"], vec![skipped])]);
        assert_eq!(Vec::from_iter(folded.iter().map(|it| it.severity)), [Severity::Unknown]);
    }

    #[test]
    fn every_node_probes_and_is_probed_as_often() {
        for (count, each) in [(1, 0), (2, 1), (17, 16), (18, SAMPLE), (500, SAMPLE)] {
            let names = Vec::from_iter((0..count).map(|number| format!("node{number}")));
            let (names, mut probed) = (Vec::from_iter(names.iter().map(String::as_str)), HashMap::<_, usize>::new());
            for name in &names {
                let peers = BTreeSet::from_iter(peers_of(name, &names));
                assert!(peers.len() == each && !peers.contains(name));
                peers.into_iter().for_each(|peer| *probed.entry(peer).or_default() += 1);
            }
            assert!(names.iter().all(|name| probed.get(name).copied().unwrap_or(0) == each));
        }
    }
}
