//! What is wrong with the node at the moment, and who is told.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use cluster::{Readiness, Recorder, Subject, Warning};
use tracing::{info, warn};

use crate::Error;
use crate::peers::Fault;

/// However large the cluster, about this many agents send an Event about a faulty peer.
const WITNESSES: usize = 8;
/// A new Node is without its range for a moment as a matter of course, and longer if the controller is starting too.
const RANGE_GRACE: Duration = Duration::from_secs(5);

/// The things that can each have a problem. Those up to `Config` keep the agent from being ready.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Topic {
    Start,
    Network,
    Policy,
    Config,
    IgnoredPolicies,
    Routes,
    OtherConfig,
    ForwardChain,
    LegacyIptables,
    Pods,
    Probes,
    Publishing,
    Saving,
}

pub struct Problems {
    standing: BTreeMap<Topic, String>,
    recorder: Recorder,
    readiness: Readiness,
    /// When the lack of a range becomes worth a Warning.
    range_due: Instant,
    /// Our Node, once it is known.
    pub subject: Option<Subject>,
}

impl Problems {
    pub fn new(recorder: Recorder, readiness: Readiness) -> Self {
        let waiting = [(Topic::Start, "waiting for the API server"), (Topic::Config, "the CNI config is not written")];
        let standing = waiting.map(|(topic, text)| (topic, text.to_owned())).into();
        Self { standing, recorder, readiness, range_due: Instant::now(), subject: None }
    }

    /// Sets or ends a topic's problem, and returns whether that is news.
    pub fn set(&mut self, topic: Topic, problem: Option<Error>) -> bool {
        let was_ready = self.obstacle().is_none();
        let message = problem.as_ref().map(Error::to_string);
        let is_news = self.standing.get(&topic) != message.as_ref();
        match (problem.zip(message), &self.subject) {
            (None, _) => _ = self.standing.remove(&topic),
            (Some((error, message)), subject) => {
                let lacks_range = error.reason() == Fault::NoRange.reason();
                if lacks_range && is_news {
                    self.range_due = Instant::now() + RANGE_GRACE;
                }
                let is_routine = matches!(error, Error::Waiting(_));
                let is_early = is_routine || lacks_range && Instant::now() < self.range_due;
                match subject.as_ref().filter(|_| !is_early) {
                    Some(subject) => self.recorder.warn(subject.clone().warning(error.reason(), message.clone())),
                    None if is_routine || !is_news => {}
                    None if is_early => info!("{message}"),
                    None => warn!(reason = error.reason(), "{message}"),
                }
                self.standing.insert(topic, message);
            }
        }
        self.readiness.set(self.obstacle().map_or(Ok(()), |text| Err(text.clone())));
        if !was_ready && self.obstacle().is_none() {
            info!("ready for pods");
        }
        is_news
    }

    pub fn about(&self, topic: Topic) -> Option<&String> {
        self.standing.get(&topic)
    }

    pub fn has(&self, topic: Topic) -> bool {
        self.standing.contains_key(&topic)
    }

    /// Every agent sees the same faulty peer, and each logs it.
    pub fn report_peer(&mut self, warning: Warning, cluster_size: usize) {
        // That node's own agent says so if it lasts.
        let is_routine = warning.reason == Fault::NoRange.reason();
        let is_own = Some(&warning.subject) == self.subject.as_ref();
        if is_own || !is_routine && fastrand::usize(..cluster_size.max(1)) < WITNESSES {
            self.recorder.warn(warning);
        } else {
            self.recorder.log(&warning);
        }
    }

    pub fn list(&self) -> Vec<String> {
        let is_implied = |topic: &Topic| match topic {
            Topic::Policy => self.has(Topic::Start),
            Topic::Config => self.standing.range(..Topic::Config).next().is_some(),
            _ => false,
        };
        self.standing.iter().filter(|(topic, _)| !is_implied(topic)).map(|(_, text)| text.clone()).collect()
    }

    pub fn obstacle(&self) -> Option<&String> {
        self.standing.range(..=Topic::Config).next().map(|(_, text)| text)
    }
}
