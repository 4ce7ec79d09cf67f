//! The runtime's targets, measured by the `runtime` crate's own benchmark and by `tools/bench/cni-calls`.

use std::path::Path;

use anyhow::Result;
use serde::Deserialize;

use super::table::{Row, Table, Target};
use crate::{cargo, setup, shell};

#[derive(Deserialize)]
struct Report {
    kernel: String,
    cpus: u32,
    podwire_ms: f64,
    cnitool_ms: f64,
}

pub fn run(dist: &Path, results: &Path, quick: bool) -> Result<Table> {
    setup::cluster_tools()?;
    let medians = shell::read(cargo::command("bench").args(["--package", "podwire-runtime", "--bench", "chain"]))?;
    let [by_hand, by_library]: [f64; 2] = serde_json::from_str(&medians)?;
    let Report { kernel, cpus, podwire_ms, cnitool_ms } = super::run_tool("cni-calls", dist, results, quick)?;
    let row = |measure: &str, contender, baseline, ours, target| Row {
        measure: measure.into(),
        contender,
        unit: " ms",
        baseline,
        ours,
        target,
    };
    let rows = vec![
        row("Added to a chain of three", "library", None, by_library - by_hand, Target::AtMost(0.3)),
        row("ADD of `bridge` and `portmap`", "command", Some(cnitool_ms), podwire_ms, Target::TimesBetter(1.0)),
    ];
    Ok(Table { caption: format!("Linux {kernel}, {cpus} CPUs. Times are medians."), baseline: "cnitool", rows })
}
