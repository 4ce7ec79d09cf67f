//! Services beside the real kube-proxy, measured by `tools/bench/services`.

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
    services: u32,
    podwire: Proxy,
    kube_proxy: Proxy,
    small: Start,
    tenfold: Start,
    wide: [Wide; 2],
}

#[derive(Deserialize)]
struct Proxy {
    #[serde(flatten)]
    start: Start,
    change_ms: f64,
    connection_us: f64,
}

#[derive(Deserialize)]
struct Start {
    sync_cpu_s: f64,
    peak_rss_mib: f64,
}

#[derive(Deserialize)]
struct Wide {
    endpoints: u32,
    change_ms: f64,
}

impl Start {
    fn mb(&self) -> f64 {
        self.peak_rss_mib * MIB_IN_MB
    }
}

pub fn run(dist: &Path, results: &Path, quick: bool) -> Result<Table> {
    setup::cluster_tools()?;
    let Report { kernel, cpus, services, podwire: ours, kube_proxy: theirs, small, tenfold, wide: [narrow, wide] } =
        super::run_tool("services", dist, results, quick)?;
    let row = Row::new;
    let (cpu_s, tenfold_cpu_s, linear) = (ours.start.sync_cpu_s, tenfold.sync_cpu_s, Target::AtMost(10.0));
    let widening = format!("A change among {} endpoints, to one among {}", wide.endpoints, narrow.endpoints);
    let rows = vec![
        row("Peak RSS", " MB", Some(theirs.start.mb()), ours.start.mb(), Target::TimesBetter(5.0)),
        row("CPU until the first sync", " s", Some(theirs.start.sync_cpu_s), cpu_s, Target::TimesBetter(20.0)),
        row(
            "An endpoint's change is in the kernel",
            " ms",
            Some(theirs.change_ms),
            ours.change_ms,
            Target::AtMost(20.0),
        ),
        row("A new connection", " µs", Some(theirs.connection_us), ours.connection_us, Target::Within(5.0)),
        row("Peak RSS with 20 Services", " MB", None, small.mb(), Target::AtMost(15.0)),
        row("Ten times the Services: peak RSS", "x", None, tenfold.mb() / ours.start.mb(), linear),
        row("Ten times the Services: CPU", "x", None, tenfold_cpu_s / cpu_s, linear),
        row(&widening, "x", None, wide.change_ms / narrow.change_ms, linear),
    ];
    let caption = format!(
        "Linux {kernel}, {cpus} CPUs shared with etcd and the API server. {services} Services of 5 endpoints. Times are \
         medians."
    );
    Ok(Table { caption, baseline: "kube-proxy", rows })
}
