//! The targets of the cloud modes, measured by `tools/bench/cloud-ranges`.

use std::path::Path;

use anyhow::Result;
use serde::Deserialize;

use super::table::{Row, Table, Target};
use crate::setup;

#[derive(Deserialize)]
struct Report {
    kernel: String,
    cpus: u32,
    nodes: u32,
    operation_s: u32,
    ready_s: f64,
    reads: f64,
}

pub fn run(dist: &Path, results: &Path, quick: bool) -> Result<Table> {
    setup::cluster_tools()?;
    let Report { kernel, cpus, nodes, operation_s, ready_s, reads } =
        super::run_tool("cloud-ranges", dist, results, quick)?;
    let row = |measure, unit, ours, limit| Row {
        measure,
        contender: "",
        unit,
        baseline: None,
        ours,
        target: Target::AtMost(limit),
    };
    let rows = vec![
        row(format!("{nodes} waiting nodes are ready"), " s", ready_s, 60.0),
        row("Reads at rest, for each node and minute".into(), "", reads, 0.2),
    ];
    let caption = format!(
        "Linux {kernel}, {cpus} CPUs shared with etcd, the API server and a double of GCE whose operations take {operation_s} s."
    );
    Ok(Table { caption, baseline: "", rows })
}
