//! The targets of the monitor and of doctor, measured by `tools/bench/node-tools`.

use std::path::Path;

use anyhow::Result;
use serde::Deserialize;

use super::table::{Row, Table, Target};
use crate::setup;

#[derive(Deserialize)]
struct Report {
    kernel: String,
    cpus: u32,
    monitor_mib: f64,
    healthy_s: f64,
    silent_s: f64,
    narrow_s: f64,
}

pub fn run(dist: &Path, results: &Path, quick: bool) -> Result<Table> {
    setup::cluster_tools()?;
    let report: Report = super::run_tool("node-tools", dist, results, quick)?;
    let row = |(measure, contender, unit, ours, limit): (&str, _, _, _, _)| Row {
        measure: measure.into(),
        contender,
        unit,
        baseline: None,
        ours,
        target: Target::AtMost(limit),
    };
    let rows = [
        ("Peak RSS", "monitor", " MB", report.monitor_mib * super::MIB_IN_MB, 10.0),
        ("A healthy node", "doctor", " s", report.healthy_s, 5.0),
        ("A peer that is silent", "doctor", " s", report.silent_s, 5.0),
        ("A path with a smaller MTU", "doctor", " s", report.narrow_s, 5.0),
    ];
    Ok(Table {
        caption: format!("Linux {}, {} CPUs.", report.kernel, report.cpus),
        baseline: "",
        rows: rows.map(row).into(),
    })
}
