//! The targets for policy, measured by `tools/bench/network-policy`.

use std::path::Path;

use anyhow::Result;
use serde::Deserialize;

use super::MIB_IN_MB;
use super::table::{Row, Table, Target};
use crate::setup;

#[derive(Deserialize)]
struct Report {
    kernel: String,
    cpus: u32,
    namespaces: u32,
    pods: u32,
    policies: u32,
    local: u32,
    peak_rss_mib: f64,
    pod_ms: f64,
    policy_ms: f64,
    add_ms: f64,
    bare_add_ms: f64,
    connection_us: f64,
    bare_connection_us: f64,
    cluster_peak_rss_mib: f64,
    cluster_ms: f64,
    cluster_connection_us: f64,
    cluster_bare_connection_us: f64,
    new_look_up_us: f64,
    known_look_up_us: f64,
    other_look_up_us: f64,
    bare_look_up_us: f64,
}

pub fn run(dist: &Path, results: &Path, quick: bool) -> Result<Table> {
    setup::cluster_tools()?;
    let it: Report = super::run_tool("network-policy", dist, results, quick)?;
    let row = Row::new;
    let added_to_look_up =
        |measure, ours: f64, most| row(measure, " µs", None, ours - it.bare_look_up_us, Target::AtMost(most));
    let rows = vec![
        row("Peak RSS", " MB", None, it.peak_rss_mib * MIB_IN_MB, Target::AtMost(50.0)),
        row("A pod's new label is in the kernel", " ms", None, it.pod_ms, Target::AtMost(100.0)),
        row("A new rule for all pods is in the kernel", " ms", None, it.policy_ms, Target::AtMost(100.0)),
        row("An ADD with admission", " ms", Some(it.bare_add_ms), it.add_ms, Target::None),
        row("Added to an ADD", " ms", None, it.add_ms - it.bare_add_ms, Target::AtMost(5.0)),
        row("A new connection", " µs", Some(it.bare_connection_us), it.connection_us, Target::Within(10.0)),
        row("With cluster policies: peak RSS", " MB", None, it.cluster_peak_rss_mib * MIB_IN_MB, Target::AtMost(50.0)),
        row("A change to one is in the kernel", " ms", None, it.cluster_ms, Target::AtMost(100.0)),
        row(
            "A new connection under them",
            " µs",
            Some(it.cluster_bare_connection_us),
            it.cluster_connection_us,
            Target::Within(10.0),
        ),
        added_to_look_up("Added to a look-up of a new address", it.new_look_up_us, 1000.0),
        added_to_look_up("Added to a look-up of a known one", it.known_look_up_us, 1000.0),
        added_to_look_up("Added for a pod with no name rule", it.other_look_up_us, 10.0),
    ];
    let Report { kernel, cpus, namespaces, pods, policies, local, .. } = it;
    let caption = format!(
        "Linux {kernel}, {cpus} CPUs shared with etcd and the API server. {pods} pods, {local} of them local, in \
         {namespaces} namespaces with {policies} policies. Times are medians."
    );
    Ok(Table { caption, baseline: "No policy", rows })
}
