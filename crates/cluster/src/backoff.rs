//! How long to wait before trying again.

use std::time::{Duration, Instant};

const FIRST: Duration = Duration::from_millis(100);
const LONGEST: Duration = Duration::from_secs(5);

/// The pause after this many failures in a row. It is spread, so that a cluster's nodes do not return all at once.
pub fn backoff(failures: u32) -> Duration {
    let Some(doublings) = failures.checked_sub(1) else { return Duration::ZERO };
    FIRST.saturating_mul(2u32.saturating_pow(doublings)).min(LONGEST).mul_f64(0.5 + fastrand::f64() / 2.0)
}

/// Completes at the deadline, or never if there is none.
pub async fn until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline.into()).await,
        None => std::future::pending().await,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pause_starts_at_nothing_and_is_bounded() {
        assert_eq!(backoff(0), Duration::ZERO);
        assert!((FIRST / 2..=FIRST).contains(&backoff(1)));
        assert!((LONGEST / 2..=LONGEST).contains(&backoff(u32::MAX)));
    }
}
