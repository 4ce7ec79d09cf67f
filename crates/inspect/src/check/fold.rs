//! Turning what each node says into one finding for each cause. Pure.

use std::collections::{BTreeMap, BTreeSet};

use super::{Answer, Folded};
use crate::{Finding, Severity};

/// What a node says of its path to a peer.
#[derive(Clone, Copy)]
struct Failure<'a> {
    node: &'a str,
    peer: &'a str,
    finding: &'a Finding,
}

/// For each node, the others that it has some kind of path with, in either direction.
type Neighbours<'a> = BTreeMap<&'a str, BTreeSet<&'a str>>;

pub fn fold(answers: &[Answer<'_>]) -> Vec<Folded> {
    let all = answers.iter().flat_map(|answer| answer.findings.iter().map(|finding| (answer.node, finding)));
    let all = Vec::from_iter(all.filter(|(_, finding)| finding.severity <= Severity::Warning));
    // What others say of a node is no news if that node has a cause of its own, or is known to be out of order.
    let is_out = |answer: &&Answer<'_>| !answer.is_whole && answer.findings[0].severity == Severity::Fault;
    let mut explained = BTreeSet::from_iter(all.iter().filter(|(_, it)| it.breaks_paths).map(|(node, _)| *node));
    let has_broken_paths =
        !explained.is_empty() || all.iter().any(|(_, it)| it.check == "peers" && it.severity == Severity::Fault);
    explained.extend(answers.iter().filter(is_out).map(|answer| answer.node));

    let (mut own, mut failures) = (BTreeMap::<_, (&Finding, BTreeSet<_>)>::new(), BTreeMap::<_, Vec<_>>::new());
    for (node, finding) in all {
        let Finding { check, severity, message, cure, .. } = finding;
        match finding.peer.as_deref() {
            Some(peer) if explained.contains(node) || explained.contains(peer) => {}
            Some(peer) => failures.entry((severity, cure)).or_default().push(Failure { node, peer, finding }),
            // Queries take those paths.
            None if check == "dns" && has_broken_paths => {}
            None => {
                _ = own.entry((check, severity, message, cure)).or_insert((finding, BTreeSet::new())).1.insert(node)
            }
        }
    }
    let probed = neighbours(answers.iter().flat_map(|answer| answer.probed.iter().map(|peer| (answer.node, *peer))));
    let own = own.into_values().map(|(finding, nodes)| Folded::new(finding, nodes));
    own.chain(failures.into_values().flat_map(|alike| blame(alike, &probed))).collect()
}

fn neighbours<'a>(paths: impl Iterator<Item = (&'a str, &'a str)>) -> Neighbours<'a> {
    let mut neighbours = Neighbours::new();
    for (one, other) in paths.flat_map(|(one, other)| [(one, other), (other, one)]) {
        neighbours.entry(one).or_default().insert(other);
    }
    neighbours
}

/// Failures that have one cure are laid to the nodes at which most paths fail. The rest are laid to both their ends.
fn blame(failures: Vec<Failure<'_>>, probed: &Neighbours<'_>) -> Vec<Folded> {
    let failing = neighbours(failures.iter().map(|it| (it.node, it.peer)));
    let is_culprit = |node: &&str| 2 * failing[node].len() > probed.get(node).map_or(0, BTreeSet::len);
    let culprits = BTreeSet::from_iter(failing.keys().copied().filter(is_culprit));
    let (mut theirs, rest): (Vec<_>, Vec<_>) =
        failures.into_iter().partition(|it| culprits.contains(it.node) || culprits.contains(it.peer));
    // A message names the peer, so the example is best one about a culprit.
    theirs.sort_by_key(|failure| !culprits.contains(failure.peer));
    let ends = rest.iter().flat_map(|failure| [failure.node, failure.peer]).collect();
    [describe(&theirs, culprits), describe(&rest, ends)].into_iter().flatten().collect()
}

fn describe(failures: &[Failure<'_>], nodes: BTreeSet<&str>) -> Option<Folded> {
    let Failure { node, finding, .. } = failures.first()?;
    let message = match BTreeSet::from_iter(failures.iter().map(|it| (it.node, it.peer))).len() {
        1 => format!("seen from node {node}, {}", finding.message),
        paths => format!("seen from node {node}, {}; {paths} paths fail in this way", finding.message),
    };
    Some(Folded::new(&Finding { message, ..Finding::clone(finding) }, nodes))
}

#[cfg(test)]
mod tests {
    use super::*;

    const NODES: [&str; 5] = ["a", "b", "c", "d", "e"];

    fn answers(is_broken: impl Fn(&str, &str) -> bool) -> Vec<Answer<'static>> {
        let answer = |node: &'static str| {
            let probed = Vec::from_iter(NODES.into_iter().filter(|peer| *peer != node));
            let silence = |peer: &&str| Finding {
                peer: Some(peer.to_string()),
                ..Finding::new("peers", Severity::Fault, &format!("{peer} is silent"), Some("open the port"))
            };
            let findings = probed.iter().filter(|peer| is_broken(node, peer)).map(silence).collect();
            Answer { node, probed, findings, is_whole: true }
        };
        NODES.map(answer).into()
    }

    fn lines(answers: &[Answer<'_>]) -> Vec<String> {
        fold(answers).iter().map(|it| format!("{}: {}", it.nodes.concat(), it.message)).collect()
    }

    #[test]
    fn failed_paths_are_laid_to_the_nodes_that_they_share() {
        let one_node = answers(|node, peer| node == "c" || peer == "c");
        assert_eq!(lines(&one_node), ["c: seen from node a, c is silent; 8 paths fail in this way"]);
        let two_nodes = answers(|_, peer| peer > "c");
        assert_eq!(lines(&two_nodes), ["de: seen from node a, d is silent; 8 paths fail in this way"]);
        assert_eq!(lines(&answers(|node, peer| (node, peer) == ("b", "d"))), ["bd: seen from node b, d is silent"]);
        assert_eq!(lines(&answers(|_, _| true)), ["abcde: seen from node a, b is silent; 20 paths fail in this way"]);
    }

    #[test]
    fn a_nodes_own_cause_stands_for_all_that_follows_from_it() {
        let mut answers = answers(|node, peer| node == "c" || peer == "c");
        let wall = Finding { breaks_paths: true, ..Finding::new("firewall", Severity::Fault, "a rule drops", None) };
        answers[2].findings.extend([wall, Finding::new("dns", Severity::Fault, "no answer", None)]);
        assert_eq!(lines(&answers), ["c: a rule drops"]);

        let missing = Finding::new("agent", Severity::Fault, "no agent", None);
        answers[2] = Answer { node: "c", probed: Vec::new(), findings: vec![missing], is_whole: false };
        assert_eq!(lines(&answers), ["c: no agent"]);
    }

    #[test]
    fn equal_findings_are_one_and_their_text_is_printable() {
        let mut answers = answers(|_, _| false);
        let finding = Finding { message: "full\x1b[2J".into(), ..Finding::new("conntrack", Severity::Fault, "", None) };
        answers[1..3].iter_mut().for_each(|answer| answer.findings.push(finding.clone()));
        assert_eq!(lines(&answers), ["bc: full\u{fffd}[2J"]);
    }
}
