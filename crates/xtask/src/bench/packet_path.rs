//! The cost of packets beside flannel's path, measured by `tools/bench/packet-path`.

use std::path::Path;

use anyhow::{Context, Result};
use serde::Deserialize;

use super::table::{Row, Table, Target};
use crate::setup;

/// Each path, and the most that its round trip, its gigabyte and its new connection may cost, as shares of flannel's.
const PATHS: [(&str, [f64; 3]); 3] =
    [("one node", [0.75, 0.8, 1.1]), ("direct", [0.6, 0.65, 1.0]), ("VXLAN", [0.45, 0.5, 1.0])];
/// Each work, its name here, its unit, and how many of those a nanosecond of the work comes to.
const WORKS: [(&str, &str, &str, f64); 5] = [
    ("round-trip", "Round trip", " µs", 1e-3),
    ("block", "Gigabyte", " ms", 1e3 / (128.0 * 1024.0)),
    ("connection", "New connection", " µs", 1e-3),
    ("datagram", "Round trip of UDP", " µs", 1e-3),
    ("many-flows", "The same among 10,000 flows", " µs", 1e-3),
];

#[derive(Deserialize)]
struct Report {
    kernel: String,
    cpus: u32,
    results: Vec<Figure>,
    add_ms: f64,
    add_off_ms: f64,
}

#[derive(Deserialize)]
struct Figure {
    path: String,
    kind: String,
    work: String,
    flannel_ns: f64,
    share: f64,
}

impl Figure {
    fn row(&self) -> Option<Row> {
        let (contender, limits) = PATHS.into_iter().find(|(path, _)| *path == self.path)?;
        let position = WORKS.iter().position(|(work, ..)| *work == self.work)?;
        let (_, name, unit, scale) = WORKS[position];
        let limit = limits.get(position).filter(|_| self.kind == "ipv4");
        let (flannel, target) = (self.flannel_ns * scale, limit.map_or(Target::None, |most| Target::Share(*most)));
        let row = Row::new(&format!("{name}, {}", self.kind), unit, Some(flannel), flannel * self.share, target);
        Some(Row { contender, ..row })
    }
}

pub fn run(dist: &Path, results: &Path, quick: bool) -> Result<Table> {
    setup::cluster_tools()?;
    let Report { kernel, cpus, results, add_ms, add_off_ms } = super::run_tool("packet-path", dist, results, quick)?;
    let mut rows = results.iter().map(Figure::row).collect::<Option<Vec<_>>>().context("an unknown path or work")?;
    rows.push(Row::new("An ADD under the agent", " ms", None, add_ms, Target::None));
    rows.push(Row::new("The same with `--fast-path off`", " ms", None, add_off_ms, Target::None));
    let caption = format!("Linux {kernel}, {cpus} CPUs. CPU time of both pods and both nodes, with no network card.");
    Ok(Table { caption, baseline: "flannel", rows })
}
