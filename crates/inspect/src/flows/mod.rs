//! `podwire flows`: what all nodes pass and deny, by name.
//!
//! Each node reports what it has seen. `merge` makes one flow of what two nodes say, and `names` says whose it is.

mod merge;
mod names;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use address::Protocol;
use cluster::{Api, Execution, Labels, Output};
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::{Semaphore, mpsc};
use tokio::time::{Instant, interval, timeout};

use crate::protocol::{Decider, News, Question, VERSION};
use crate::{Agents, Result, Silence, few, is_windows, list_nodes, printable, trace};
use merge::Merger;
pub use names::Named;
use names::Names;

const START_PATIENCE: Duration = Duration::from_secs(9);
const STARTING_AT_ONCE: usize = 64;
/// A node goes on for at most this much longer than it is needed, should it not notice that its reader has gone.
const MARGIN: Duration = Duration::from_secs(600);
const TICK: Duration = Duration::from_millis(200);
const LONGEST_LINE: usize = 1 << 20;

/// What policy has made of a flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs, reason = "they need no introduction")]
pub enum Verdict {
    Allowed,
    Denied,
}

/// One line of the report. Users save these, so keys may be added and none changed.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[allow(missing_docs, reason = "the manual describes them")]
pub struct Flow {
    pub time: String,
    pub verdict: Verdict,
    #[serde(default)]
    pub audit: bool,
    pub from: IpAddr,
    pub from_pod: Option<String>,
    pub from_workload: Option<String>,
    pub from_node: Option<String>,
    pub from_labels: Option<Labels>,
    pub to: IpAddr,
    pub to_pod: Option<String>,
    pub to_workload: Option<String>,
    pub to_node: Option<String>,
    pub to_labels: Option<Labels>,
    pub protocol: Option<Protocol>,
    pub port: Option<u16>,
    pub service: Option<String>,
    /// Whether an end has a pod's address, and no pod was known to have it.
    #[serde(default)]
    pub unknown_pod: bool,
    #[serde(flatten)]
    pub decider: Decider,
}

impl Flow {
    /// Whether either end is a pod of this namespace.
    pub fn concerns(&self, namespace: &str) -> bool {
        let is_in = |pod: &String| pod.split_once('/').is_some_and(|(own, _)| own == namespace);
        self.from_pod.iter().chain(&self.to_pod).any(is_in)
    }
}

/// What a watch has come to.
pub struct Summary {
    /// Why flows may be missing.
    pub gaps: Vec<String>,
    /// Every pod that was there meanwhile.
    pub pods: Vec<Named>,
}

/// Watches for `duration`, or until `show` returns false. `started` is told how many nodes are watched, and of how many.
pub async fn watch(
    api: &Api,
    duration: Duration,
    started: &dyn Fn(usize, usize),
    show: &mut dyn FnMut(Flow) -> bool,
) -> Result<Summary> {
    let agents = Agents::find(api, None, [trace::rights("list"), trace::rights("watch")].concat()).await?;
    let nodes = list_nodes(api).await?;
    let mut names = Names::follow(api, &nodes).await?;
    let (question, turns) =
        (json!(Question::Flows((duration + MARGIN).as_secs())).to_string(), Semaphore::new(STARTING_AT_ONCE));
    let (sender, mut news) = mpsc::channel(1024);
    let (windows, linux): (Vec<_>, Vec<_>) = nodes.iter().partition(|node| is_windows(node));
    let mut gaps = BTreeMap::<String, BTreeSet<&str>>::new();
    for node in windows {
        gaps.entry("Windows nodes are not watched".into()).or_default().insert(&node.name);
    }
    let relays = join_all(linux.iter().map(async |node| {
        let Err(silence) = relay(&agents, &node.name, (&question, &turns), &sender).await;
        let _ = sender.send((&node.name, Err(silence))).await;
    }));
    let report = async {
        let (mut merger, mut ticks) = (Merger::default(), interval(TICK));
        let (mut heard, mut watching, mut end) = (BTreeSet::new(), 0, None);
        while end.is_none_or(|end| Instant::now() < end) {
            tokio::select! {
                Some((node, line)) = news.recv() => {
                    heard.extend(matches!(line, Ok(News::Watching) | Err(_)).then_some(node));
                    match line {
                        Ok(News::Watching) => watching += 1,
                        Ok(News::Passed(passed)) => merger.note_passed(passed, Instant::now()),
                        Ok(News::Denied(denied)) => merger.note_denied(denied, Instant::now()),
                        Ok(News::Gap(cause)) => _ = gaps.entry(printable(&cause)).or_default().insert(node),
                        Err(silence) => _ = gaps.entry(silence.to_string()).or_default().insert(node),
                    }
                }
                () = names.receive() => {}
                _ = ticks.tick() => {
                    if !merger.due(&names, Some(Instant::now())).into_iter().all(&mut *show) {
                        return;
                    }
                }
            }
            if end.is_none() && heard.len() == linux.len() {
                started(watching, nodes.len());
                end = Some(Instant::now() + if watching > 0 { duration } else { Duration::ZERO });
            }
        }
        merger.due(&names, None).into_iter().all(&mut *show);
    };
    tokio::select! {
        () = report => {}
        () = async { relays.await; std::future::pending().await } => {}
    }
    let gaps = gaps.into_iter().map(|(cause, nodes)| format!("flows of node {} are missing: {cause}", few(nodes)));
    Ok(Summary { gaps: gaps.collect(), pods: names.into_pods() })
}

/// Passes on a node's news for as long as there are any.
async fn relay<'a>(
    agents: &Agents,
    node: &'a str,
    (question, turns): (&str, &Semaphore),
    sender: &mpsc::Sender<(&'a str, Result<News, Silence>)>,
) -> Result<std::convert::Infallible, Silence> {
    let (turn, mut unread) = (turns.acquire().await, Vec::new());
    let start = async {
        let mut execution = agents.start(node, &["answer", VERSION, question]).await?;
        Ok::<_, Silence>((next_lines(&mut execution, &mut unread).await?, execution))
    };
    let (mut lines, mut execution) =
        timeout(START_PATIENCE, start).await.map_err(|_| Silence::late(START_PATIENCE))??;
    drop(turn);
    loop {
        for line in lines {
            let _ = sender.send((node, Ok(line))).await;
        }
        lines = next_lines(&mut execution, &mut unread).await?;
    }
}

async fn next_lines(execution: &mut Execution, unread: &mut Vec<u8>) -> Result<Vec<News>, Silence> {
    while unread.len() < LONGEST_LINE {
        match execution.next().await? {
            Output::Data(bytes) => unread.extend(bytes),
            Output::Exit(status) => return Err(Silence::of_exit(status, &execution.take_errors())),
        }
        if let Some(end) = unread.iter().rposition(|byte| *byte == b'\n') {
            let whole = Vec::from_iter(unread.drain(..=end));
            let lines = serde_json::Deserializer::from_slice(&whole).into_iter();
            return lines.collect::<Result<_, _>>().map_err(|_| Silence::OtherRelease);
        }
    }
    Err(Silence::OtherRelease)
}
