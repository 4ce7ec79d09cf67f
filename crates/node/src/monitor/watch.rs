//! Deciding when a program is to be restarted. It reads no clock and probes nothing.

use std::time::{Duration, Instant};

/// When to restart, and when to stop trying.
#[derive(Clone, Copy, Debug)]
pub struct Policy {
    /// How long a program may take to its first success, after our start or its restart.
    pub start_timeout: Duration,
    /// How many probes in a row must fail.
    pub failure_threshold: u32,
    /// The least time between the first two restarts. It doubles with each.
    pub backoff: Duration,
    /// How many restarts there may be.
    pub max_restarts: u32,
    /// After this long in good health, earlier restarts no longer count.
    pub reset_after: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Starting { since: Instant },
    Healthy { since: Instant },
    Failing { times: u32 },
}

/// What follows from a probe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Wait,
    Restart,
    /// It would be restarted, but for the limit.
    GivenUp,
}

#[derive(Debug)]
pub struct Watch {
    policy: Policy,
    state: State,
    restarts: u32,
    last_restart: Option<Instant>,
}

impl Watch {
    pub fn new(policy: Policy, now: Instant) -> Self {
        Self { policy, state: State::Starting { since: now }, restarts: 0, last_restart: None }
    }

    /// Allows for a new start, since something that the program needs has been away.
    pub fn excuse(&mut self, now: Instant) {
        self.state = State::Starting { since: now };
    }

    pub fn note(&mut self, is_healthy: bool, now: Instant) -> Verdict {
        self.state = match (self.state, is_healthy) {
            (State::Healthy { since }, true) => State::Healthy { since },
            (_, true) => State::Healthy { since: now },
            (State::Starting { since }, false) if now - since < self.policy.start_timeout => State::Starting { since },
            (State::Failing { times }, false) => State::Failing { times: times.saturating_add(1) },
            (_, false) => State::Failing { times: 1 },
        };
        let pause = self.policy.backoff.saturating_mul(2u32.saturating_pow(self.restarts.saturating_sub(1)));
        match self.state {
            State::Healthy { since } if now - since >= self.policy.reset_after => {
                (self.restarts, self.last_restart) = (0, None)
            }
            State::Failing { times } if times < self.policy.failure_threshold => {}
            State::Failing { .. } if self.restarts >= self.policy.max_restarts => return Verdict::GivenUp,
            State::Failing { .. } if self.last_restart.is_none_or(|last| now - last >= pause) => {
                (self.restarts, self.last_restart) = (self.restarts + 1, Some(now));
                self.excuse(now);
                return Verdict::Restart;
            }
            _ => {}
        }
        Verdict::Wait
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One probe a second, `+` for a success. In the answer, `R` is a restart and `G` one that the limit forbids.
    fn verdicts(probes: &str) -> String {
        let [start_timeout, backoff, reset_after] = [4, 6, 3].map(Duration::from_secs);
        let (policy, start) =
            (Policy { start_timeout, failure_threshold: 2, backoff, max_restarts: 3, reset_after }, Instant::now());
        let mut watch = Watch::new(policy, start);
        let verdict = |(second, probe)| match watch.note(probe == '+', start + Duration::from_secs(second as u64)) {
            Verdict::Wait => probe,
            Verdict::Restart => 'R',
            Verdict::GivenUp => 'G',
        };
        probes.chars().enumerate().map(verdict).collect()
    }

    #[test]
    fn a_slow_start_and_single_failures_are_left_alone() {
        assert_eq!(verdicts("----+-+-+-+"), "----+-+-+-+");
    }

    #[test]
    fn restarts_grow_apart_and_then_end() {
        assert_eq!(verdicts(&"-".repeat(30)), "-----R-----R-----------R----GG");
    }

    #[test]
    fn only_lasting_health_wipes_the_slate() {
        assert_eq!(verdicts("+--+-----++++--"), "+-R+----R++++-R");
    }
}
