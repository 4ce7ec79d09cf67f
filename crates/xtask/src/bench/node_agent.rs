//! The agent's targets, measured by `tools/bench/node-agent`.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde::Deserialize;

use super::MIB_IN_MB;
use super::table::{Row, Table, Target};
use crate::setup;

#[derive(Deserialize)]
struct Report {
    kernel: String,
    cpus: u32,
    nodes: u32,
    results: serde_json::Value,
}

pub fn run(dist: &Path, results: &Path, quick: bool) -> Result<Table> {
    setup::cluster_tools()?;
    let Report { kernel, cpus, nodes, results } = super::run_tool("node-agent", dist, results, quick)?;
    let figure = |path: &str| {
        results.pointer(path).and_then(|value| value.as_f64()).with_context(|| format!("the report has no {path}"))
    };
    let at_most = |measure: &str, contender, unit, ours, limit| Row {
        measure: measure.into(),
        contender,
        unit,
        baseline: None,
        ours,
        target: Target::AtMost(limit),
    };
    let mut rows = vec![
        at_most("Peak RSS", "small", " MB", figure("/small/peak_rss_mib")? * MIB_IN_MB, 15.0),
        at_most("Peak RSS", "large", " MB", figure("/large/peak_rss_mib")? * MIB_IN_MB, 30.0),
        at_most("Idle CPU", "small", "%", figure("/small/idle_cpu_percent")?, 0.1),
        at_most("All peers programmed", "large", " ms", figure("/large/program_ms")?, 1000.0),
        at_most("A node joins", "small", " ms", figure("/small/join_ms")?, 100.0),
        at_most("A node joins", "large", " ms", figure("/large/join_ms")?, 100.0),
        at_most("A deleted tunnel is back", "small", " ms", figure("/small/tunnel_repair_ms")?, 2000.0),
        at_most("A flushed host port is back", "small", " ms", figure("/small/ruleset_repair_ms")?, 2000.0),
    ];
    let image = fs::metadata(dist.join("podwire-image.tar"))?.len() as f64 / 1e6;
    rows.push(at_most("Image, compressed", "", " MB", image, 10.0));
    let caption = format!("Linux {kernel}, {cpus} CPUs. The small cluster has 2 nodes, and the large one {nodes}.");
    Ok(Table { caption, baseline: "", rows })
}
