//! Counts and durations of operations.

use std::fmt;
use std::time::Duration;

const PREFIX: &str = "kubelet_network_plugin_operations";

/// Something that is done for a pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each is the manager's method of that name")]
pub enum Operation {
    SetUpPod,
    TearDownPod,
    PodStatus,
}

/// The operations of one kind.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tally {
    /// How many have ended.
    pub total: u64,
    /// How many of those failed.
    pub errors: u64,
    /// How long they took together, waiting for the pod's lock included.
    pub duration: Duration,
    /// How many took at most each of [`Tally::BOUNDS`].
    pub buckets: [u64; Self::BOUNDS.len()],
}

impl Tally {
    /// In seconds.
    pub const BOUNDS: [f64; 11] = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0];
}

/// A manager's operations. It prints in Prometheus' text format, under the kubelet's names.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Metrics([Tally; 3]);

impl Metrics {
    /// The operations of one kind.
    pub fn of(&self, operation: Operation) -> &Tally {
        &self.0[operation as usize]
    }

    pub(super) fn record(&mut self, operation: Operation, took: Duration, is_ok: bool) {
        let tally = &mut self.0[operation as usize];
        tally.total += 1;
        tally.errors += u64::from(!is_ok);
        tally.duration += took;
        for (count, bound) in tally.buckets.iter_mut().zip(Tally::BOUNDS) {
            *count += u64::from(took.as_secs_f64() <= bound);
        }
    }
}

impl fmt::Display for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let labels =
            ["set_up_pod", "tear_down_pod", "get_pod_network_status"].map(|it| format!("operation_type={it:?}"));
        let rows = || labels.iter().zip(&self.0);
        writeln!(f, "# TYPE {PREFIX}_total counter")?;
        rows().try_for_each(|(label, tally)| writeln!(f, "{PREFIX}_total{{{label}}} {}", tally.total))?;
        writeln!(f, "# TYPE {PREFIX}_errors_total counter")?;
        rows().try_for_each(|(label, tally)| writeln!(f, "{PREFIX}_errors_total{{{label}}} {}", tally.errors))?;
        writeln!(f, "# TYPE {PREFIX}_duration_seconds histogram")?;
        for (label, tally) in rows() {
            let bounds = Tally::BOUNDS.iter().map(f64::to_string).chain(["+Inf".into()]);
            for (bound, count) in bounds.zip(tally.buckets.iter().chain([&tally.total])) {
                writeln!(f, "{PREFIX}_duration_seconds_bucket{{{label},le={bound:?}}} {count}")?;
            }
            writeln!(f, "{PREFIX}_duration_seconds_sum{{{label}}} {}", tally.duration.as_secs_f64())?;
            writeln!(f, "{PREFIX}_duration_seconds_count{{{label}}} {}", tally.total)?;
        }
        Ok(())
    }
}
