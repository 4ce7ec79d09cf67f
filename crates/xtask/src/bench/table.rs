//! Measurements beside their targets, as Markdown.

use std::fmt;

/// What a row must achieve.
#[derive(Clone, Copy)]
pub enum Target {
    /// The baseline's figure is at least this many times ours.
    TimesBetter(f64),
    /// Our figure is at most this.
    AtMost(f64),
    /// Our figure is at most this many percent above the baseline's.
    Within(f64),
    /// Our figure is at most this share of the baseline's.
    Share(f64),
    /// The figure is only reported.
    None,
}

/// One figure of ours. Smaller is always better.
pub struct Row {
    pub measure: String,
    pub contender: &'static str,
    pub unit: &'static str,
    pub baseline: Option<f64>,
    pub ours: f64,
    pub target: Target,
}

impl Row {
    pub fn new(measure: &str, unit: &'static str, baseline: Option<f64>, ours: f64, target: Target) -> Self {
        Self { measure: measure.into(), contender: "", unit, baseline, ours, target }
    }

    fn share(&self) -> Option<f64> {
        self.baseline.map(|baseline| self.ours / baseline)
    }

    fn ratio(&self) -> Option<f64> {
        self.baseline.map(|baseline| baseline / self.ours)
    }

    /// In percent of the baseline.
    fn excess(&self) -> Option<f64> {
        self.baseline.map(|baseline| (self.ours / baseline - 1.0) * 100.0)
    }

    fn holds(&self) -> bool {
        match self.target {
            Target::TimesBetter(times) => self.ratio().is_some_and(|ratio| ratio >= times),
            Target::AtMost(limit) => self.ours <= limit,
            Target::Within(percent) => self.excess().is_some_and(|excess| excess <= percent),
            Target::Share(most) => self.share().is_some_and(|share| share <= most),
            Target::None => true,
        }
    }

    /// About three significant digits, which is more than a run can repeat.
    fn figure(&self, value: f64) -> String {
        let decimals = match value {
            0.0 | 100.0.. => 0,
            10.0.. => 1,
            0.1.. => 2,
            _ => 3,
        };
        format!("{value:.decimals$}{}", self.unit)
    }
}

impl fmt::Display for Row {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let baseline = self.baseline.map(|value| self.figure(value)).unwrap_or_default();
        let share = self.share().map(|share| format!("{:.2}", (share * 100.0).ceil() / 100.0));
        let (ratio, target) = match self.target {
            // Rounding down keeps a near miss from reading as a hit.
            Target::TimesBetter(times) => {
                (self.ratio().map(|ratio| format!("{:.1}x", (ratio * 10.0).floor() / 10.0)), format!("{times}x"))
            }
            Target::AtMost(limit) => (None, format!("at most {limit}{}", self.unit)),
            Target::Within(percent) => {
                (self.excess().map(|excess| format!("{:+}%", excess.ceil() as i32)), format!("at most +{percent}%"))
            }
            Target::Share(most) => (share, format!("at most {most}")),
            Target::None => (share, "none".into()),
        };
        let (ours, ratio) = (self.figure(self.ours), ratio.unwrap_or_default());
        let holds = if self.holds() { "yes" } else { "**no**" };
        write!(out, "| {} | {} | {baseline} | {ours} | {ratio} | {target} | {holds} |", self.measure, self.contender)
    }
}

/// The outcome of a benchmark.
pub struct Table {
    /// The conditions of the run.
    pub caption: String,
    /// What podwire is compared with.
    pub baseline: &'static str,
    pub rows: Vec<Row>,
}

impl Table {
    /// How many targets do not hold.
    pub fn missed(&self) -> usize {
        self.rows.iter().filter(|row| !row.holds()).count()
    }
}

impl fmt::Display for Table {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "{}\n", self.caption)?;
        writeln!(out, "| Measure | Run as | {} | podwire | Ratio | Target | Holds |", self.baseline)?;
        writeln!(out, "|---|---|--:|--:|--:|--:|---|")?;
        self.rows.iter().try_for_each(|row| writeln!(out, "{row}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn row(baseline: Option<f64>, ours: f64, target: Target) -> Row {
        Row { measure: "ADD".into(), contender: "chained", unit: " ms", baseline, ours, target }
    }

    #[test]
    fn a_near_miss_is_not_rounded_into_a_hit() {
        let text = row(Some(15.98), 4.0, Target::TimesBetter(4.0)).to_string();
        assert_eq!(text, "| ADD | chained | 16.0 ms | 4.00 ms | 3.9x | 4x | **no** |");
        let text = row(Some(10.0), 4.51, Target::Share(0.45)).to_string();
        assert_eq!(text, "| ADD | chained | 10.0 ms | 4.51 ms | 0.46 | at most 0.45 | **no** |");
    }

    #[test]
    fn a_target_holds_at_its_bound_and_not_beyond() {
        assert!(row(Some(16.0), 4.0, Target::TimesBetter(4.0)).holds());
        assert!(!row(None, 4.0, Target::TimesBetter(4.0)).holds());
        assert!(row(None, 50.0, Target::AtMost(50.0)).holds());
        assert!(!row(Some(2000.0), 50.1, Target::AtMost(50.0)).holds());
    }
}
