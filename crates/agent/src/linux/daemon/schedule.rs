//! What is to be done, and when.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// The agent's chores, in the order in which they run when several are due: guards first, the CNI config last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Chore {
    /// Going by the saved Nodes, since the API server has not answered.
    Recall,
    /// The slow pass over everything, for changes that the kernel gives no notice of.
    Audit,
    Network,
    Policy,
    ForwardChain,
    Pods,
    Config,
    Save,
}

/// Each chore is due at most once, so a burst of reasons for it costs one run.
#[derive(Debug, Default)]
pub struct Schedule(BTreeMap<Chore, Instant>);

impl Schedule {
    /// Has a chore run no later than `delay` from now.
    pub fn within(&mut self, delay: Duration, chore: Chore) {
        let when = Instant::now() + delay;
        self.0.entry(chore).and_modify(|due| *due = when.min(*due)).or_insert(when);
    }

    pub fn now(&mut self, chore: Chore) {
        self.within(Duration::ZERO, chore);
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.0.values().copied().min()
    }

    pub fn take_due(&mut self) -> Option<Chore> {
        let now = Instant::now();
        let chore = self.0.iter().find(|(_, due)| **due <= now).map(|(chore, _)| *chore)?;
        self.0.remove(&chore).map(|_| chore)
    }
}
