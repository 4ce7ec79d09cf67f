//! `check`, `trace` and `flows`, measured by `tools/bench/inspection`.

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
    install_s: f64,
    check_s: f64,
    large_check_s: f64,
    trace_s: f64,
    watcher_mb: f64,
    add_ms: f64,
    watched_add_ms: f64,
}

pub fn run(dist: &Path, results: &Path, quick: bool) -> Result<Table> {
    setup::cluster_tools()?;
    let it: Report = super::run_tool("inspection", dist, results, quick)?;
    let rows = vec![
        Row::new("`install` on 3 nodes", " s", None, it.install_s, Target::None),
        Row::new("`check` of 3 nodes", " s", None, it.check_s, Target::AtMost(10.0)),
        Row::new(
            &format!("`check` of {} simulated nodes", it.nodes),
            " s",
            None,
            it.large_check_s,
            Target::AtMost(60.0),
        ),
        Row::new("`trace`", " s", None, it.trace_s, Target::AtMost(5.0)),
        Row::new("Memory to watch 5,000 flows a second", " MB", None, it.watcher_mb, Target::AtMost(10.0)),
        Row::new("An ADD meanwhile", " ms", Some(it.add_ms), it.watched_add_ms, Target::Within(10.0)),
    ];
    Ok(Table {
        caption: format!("Linux {}, {} CPUs shared with the cluster.", it.kernel, it.cpus),
        baseline: "Unwatched",
        rows,
    })
}
