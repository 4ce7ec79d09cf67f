//! Whether a pod costs the same at ten times the usual size, measured by `tools/bench/crowded-node`.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use serde::Deserialize;

use super::table::{Row, Table, Target};

/// How many percent more a call may cost on the crowded node.
const GROWTH: f64 = 30.0;
/// How long a refusal may take, in milliseconds.
const REFUSAL: f64 = 100.0;

#[derive(Deserialize)]
struct Report {
    kernel: String,
    cpus: u32,
    pods: u32,
    ports: u32,
    /// On the empty node, and on the crowded one.
    add_ms: [f64; 2],
    add_cpu_ms: [f64; 2],
    del_ms: [f64; 2],
    del_cpu_ms: [f64; 2],
    rss_mib: [f64; 2],
    refusals_ms: BTreeMap<String, f64>,
}

pub fn run(dist: &Path, results: &Path, quick: bool) -> Result<Table> {
    let report: Report = super::run_tool("crowded-node", dist, results, quick)?;
    let costs = [
        ("ADD", " ms", report.add_ms),
        ("ADD CPU", " ms", report.add_cpu_ms),
        ("DEL", " ms", report.del_ms),
        ("DEL CPU", " ms", report.del_cpu_ms),
        ("Peak RSS", " MiB", report.rss_mib),
    ];
    let row = |measure: &str, unit, baseline, ours, target| Row {
        measure: measure.into(),
        contender: "merged",
        unit,
        baseline,
        ours,
        target,
    };
    let costs =
        costs.map(|(measure, unit, [empty, ours])| row(measure, unit, Some(empty), ours, Target::Within(GROWTH)));
    let refusals = report
        .refusals_ms
        .iter()
        .map(|(what, ours)| row(&format!("Refusing {what}"), " ms", None, *ours, Target::AtMost(REFUSAL)));
    let Report { kernel, cpus, pods, ports, .. } = &report;
    Ok(Table {
        caption: format!("Linux {kernel}, {cpus} CPUs, {pods} routed pods with {ports} host ports. Times are medians."),
        baseline: "Empty node",
        rows: costs.into_iter().chain(refusals).collect(),
    })
}
