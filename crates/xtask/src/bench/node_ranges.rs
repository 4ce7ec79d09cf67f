//! The controller's targets, measured by `tools/bench/node-ranges`.

use std::collections::BTreeMap;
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
    waiting: u32,
    nodes: u32,
    node_bytes: u32,
    contenders: BTreeMap<String, BTreeMap<String, f64>>,
}

pub fn run(dist: &Path, results: &Path, quick: bool) -> Result<Table> {
    setup::cluster_tools()?;
    let Report { kernel, cpus, waiting, nodes, node_bytes, contenders } =
        super::run_tool("node-ranges", dist, results, quick)?;
    let figure = |who: &str, metric: &str| {
        let value = contenders.get(who).and_then(|metrics| metrics.get(metric));
        let scale = if metric.ends_with("_mib") { MIB_IN_MB } else { 1.0 };
        value.map(|value| value * scale).with_context(|| format!("the report has no {metric} of {who}"))
    };
    let row = |measure: String, contender, metric, unit, target| -> Result<Row> {
        let (baseline, ours) = (Some(figure(contender, metric)?), figure("podwire", metric)?);
        Ok(Row { measure, contender, unit, baseline, ours, target })
    };
    let backlog = format!("{waiting} waiting nodes");
    let rows = vec![
        row(backlog.clone(), "default", "backlog_s", " s", Target::TimesBetter(30.0))?,
        row(backlog, "unthrottled", "backlog_s", " s", Target::TimesBetter(1.0))?,
        row("The same, from the first range on".into(), "unthrottled", "writing_s", " s", Target::TimesBetter(0.9))?,
        row(format!("One new node among {nodes}"), "unthrottled", "join_ms", " ms", Target::AtMost(10.0))?,
        row(format!("RSS with {nodes} nodes"), "unthrottled", "rss_mib", " MB", Target::AtMost(25.0))?,
        row("Peak RSS".into(), "unthrottled", "peak_rss_mib", " MB", Target::AtMost(25.0))?,
    ];
    let caption = format!(
        "Linux {kernel}, {cpus} CPUs shared with etcd and the API server. Waiting nodes are bare, and the others \
         have {node_bytes} bytes. \"Run as\" is the rate limit of kube-controller-manager."
    );
    Ok(Table { caption, baseline: "kube-controller-manager", rows })
}
