//! When an object may be written to next.

use std::time::Instant;

use crate::writes::Outcome;

/// Time-outs come and go. Only this many in a row are worth a warning.
const TOLERATED_FAILURES: u32 = 3;

/// One write at a time, with a pause after each failure.
#[derive(Debug, Default)]
pub struct Pace {
    phase: Phase,
    failures: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Ready,
    Writing,
    RestingUntil(Instant),
    /// The object has moved on from the version that we know, so a write would be in vain.
    AwaitingNews,
}

impl Pace {
    pub fn is_ready(&self, now: Instant) -> bool {
        self.phase == Phase::Ready || self.resting_until().is_some_and(|until| until <= now)
    }

    pub fn is_writing(&self) -> bool {
        self.phase == Phase::Writing
    }

    pub fn resting_until(&self) -> Option<Instant> {
        if let Phase::RestingUntil(until) = self.phase { Some(until) } else { None }
    }

    pub fn start(&mut self) {
        self.phase = Phase::Writing;
    }

    /// `is_current` is whether the write was for the latest version that we know. Returns any failure to report.
    pub fn finish<'a>(&mut self, outcome: &'a Outcome, is_current: bool, now: Instant) -> Option<&'a str> {
        if matches!(outcome, Outcome::Done | Outcome::Outdated) {
            *self = Self { phase: if is_current { Phase::AwaitingNews } else { Phase::Ready }, failures: 0 };
            return None;
        }
        self.failures = self.failures.saturating_add(1);
        self.phase = Phase::RestingUntil(now + cluster::backoff(self.failures));
        match outcome {
            Outcome::Refused(cause) => Some(cause),
            Outcome::Unknown(cause) if self.failures >= TOLERATED_FAILURES => Some(cause),
            _ => None,
        }
    }

    /// The watch has shown a newer version.
    pub fn hear_news(&mut self) {
        if self.phase == Phase::AwaitingNews {
            self.phase = Phase::Ready;
        }
    }
}
