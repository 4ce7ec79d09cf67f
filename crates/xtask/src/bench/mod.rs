//! The benchmarks. Each measures the release build and returns a table of its targets.

mod chart;
mod cloud_ranges;
mod cni_calls;
mod crowded_node;
mod inspection;
mod large_cluster;
mod network_policy;
mod node_agent;
mod node_ranges;
mod node_tools;
mod noisy_namespace;
mod packet_path;
mod pod_departure;
mod pod_setup;
mod services;
mod table;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, io};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use serde::de::DeserializeOwned;

use crate::{dist, setup, shell};

const MIB_IN_MB: f64 = 1.048_576;

#[derive(clap::Args)]
pub struct Args {
    /// The benchmarks to run [default: all]
    #[arg(value_name = "NAME")]
    names: Vec<Benchmark>,
    /// A smoke run, too small to judge by: a missed target is not an error
    #[arg(long)]
    quick: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Benchmark {
    /// ADD and DEL, beside the reference plugins
    PodSetup,
    /// ADD and DEL among 1,000 pods and 10,000 host ports
    CrowdedNode,
    /// The controller, beside kube-controller-manager
    NodeRanges,
    /// The agent's memory, and how soon it acts
    NodeAgent,
    /// The CPU time of packets between pods, beside flannel's path
    PacketPath,
    /// The runtime library, and `podwire cni` beside cnitool
    CniCalls,
    /// The agent in a cluster with many pods and policies
    NetworkPolicy,
    /// The agent's memory among 150,000 pods and 5,000 Nodes
    LargeCluster,
    /// ADDs and probes while a pod leaves a node with 250,000 tracked flows
    PodDeparture,
    /// ADDs, probes and the agent's memory while another namespace creates costly policies
    NoisyNamespace,
    /// Services, beside kube-proxy
    Services,
    /// The controller with a double of GCE
    CloudRanges,
    /// The monitor and doctor
    NodeTools,
    /// `check`, `trace` and `flows`
    Inspection,
}

/// Prints Markdown on standard output, and progress on standard error.
pub fn run(args: &Args) -> Result<()> {
    setup::require_root()?;
    setup::programs()?;
    let dist = dist::build(crate::platform::Platform::Native)?;
    let results = shell::repository("target/bench");
    fs::create_dir_all(&results)?;

    let mut missed = 0;
    for benchmark in if args.names.is_empty() { Benchmark::value_variants() } else { &args.names } {
        let table = match benchmark {
            Benchmark::PodSetup => pod_setup::run(&dist, &results, args.quick)?,
            Benchmark::CrowdedNode => crowded_node::run(&dist, &results, args.quick)?,
            Benchmark::NodeRanges => node_ranges::run(&dist, &results, args.quick)?,
            Benchmark::NodeAgent => node_agent::run(&dist, &results, args.quick)?,
            Benchmark::PacketPath => packet_path::run(&dist, &results, args.quick)?,
            Benchmark::Inspection => inspection::run(&dist, &results, args.quick)?,
            Benchmark::CniCalls => cni_calls::run(&dist, &results, args.quick)?,
            Benchmark::NetworkPolicy => network_policy::run(&dist, &results, args.quick)?,
            Benchmark::LargeCluster => large_cluster::run(&dist, &results, args.quick)?,
            Benchmark::PodDeparture => pod_departure::run(&dist, &results, args.quick)?,
            Benchmark::NoisyNamespace => noisy_namespace::run(&dist, &results, args.quick)?,
            Benchmark::Services => services::run(&dist, &results, args.quick)?,
            Benchmark::NodeTools => node_tools::run(&dist, &results, args.quick)?,
            Benchmark::CloudRanges => cloud_ranges::run(&dist, &results, args.quick)?,
        };
        println!("\n{table}");
        missed += table.missed();
    }
    if args.quick {
        eprintln!("A quick run shows that the benchmarks work. Its figures are not to be judged by the targets.");
    }
    ensure!(args.quick || missed == 0, "targets missed: {missed}");
    Ok(())
}

/// Runs one of the tools in `tools/bench` that measure `podwire`, and reads its report.
fn run_tool<T: DeserializeOwned>(name: &str, dist: &Path, results: &Path, quick: bool) -> Result<T> {
    let json = results.join(name).with_extension("json");
    let mut command = Command::new(shell::repository("tools/bench").join(name));
    command.arg("--podwire").arg(dist.join("podwire")).arg("--json").arg(&json).args(quick.then_some("--quick"));
    shell::run(command.stdout(io::stderr()))?;
    Ok(serde_json::from_slice(&fs::read(json)?)?)
}

/// Installs the plugins in a folder of their own, and returns it.
fn install_plugins(dist: &Path, results: &Path) -> Result<PathBuf> {
    let plugins = results.join("plugins");
    shell::empty_folder(&plugins)?;
    shell::read(Command::new(dist.join("podwire")).args(["install-cni", "--bin-dir"]).arg(&plugins))?;
    Ok(plugins)
}
