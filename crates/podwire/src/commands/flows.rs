//! `podwire flows`.

use std::net::IpAddr;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use inspect::flows::{Flow, Summary, Verdict};
use serde_json::json;

use super::cluster_flags::ClusterFlags;
use super::{NO_ANSWER, values};
use crate::output::{self, Format};

/// Show the connections of all nodes by name, with the policy that decided each
///
/// All connections from one address to one port of another are one line, and those that are open at the start count
/// too. The exit status is 2 if some had to be left out.
#[derive(Debug, Args)]
pub struct Flows {
    /// Show only those from or to pods of this namespace
    #[arg(long, short, value_name = "NAME", value_parser = values::object_name)]
    namespace: Option<String>,

    /// Show only those that policy denies, or would deny but for audit
    #[arg(long)]
    denied: bool,

    /// How long to watch
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = values::duration)]
    duration: Duration,

    /// The form of the report; JSON is one object on each line
    #[arg(long, short, value_name = "FORMAT", value_enum, default_value_t)]
    output: Format,

    #[command(flatten)]
    cluster: ClusterFlags,
}

impl Flows {
    pub fn execute(self) -> Result<ExitCode> {
        let Self { namespace, denied, duration, output, cluster } = self;
        let mut written = Ok(true);
        let summary = watch(cluster, duration, &mut |flow| {
            if namespace.as_ref().is_none_or(|it| flow.concerns(it)) && (!denied || flow.verdict == Verdict::Denied) {
                let line = if output == Format::Json { json!(flow).to_string() } else { describe(&flow) };
                written = output::line_for_reader(line);
            }
            matches!(written, Ok(true))
        })?;
        written.map(|_| exit_status(&summary.gaps))
    }
}

/// Says on standard error when the watch begins, and what it has missed.
pub fn watch(cluster: ClusterFlags, duration: Duration, show: &mut dyn FnMut(Flow) -> bool) -> Result<Summary> {
    let started =
        |watched, all| output::complain(&format_args!("watching {watched} of {all} nodes for {}", spell(duration)));
    let summary = cluster.run(async |api| Ok(inspect::flows::watch(&api, duration, &started, show).await?))?;
    summary.gaps.iter().for_each(|gap| output::complain(gap));
    Ok(summary)
}

pub fn exit_status(gaps: &[String]) -> ExitCode {
    if gaps.is_empty() { ExitCode::SUCCESS } else { NO_ANSWER.into() }
}

/// As in `1m 30s`.
pub fn spell(duration: Duration) -> String {
    format!("{:#}", jiff::SignedDuration::try_from(duration).unwrap_or_default())
}

fn describe(flow: &Flow) -> String {
    let end = |address: IpAddr, pod: &Option<String>, workload: &Option<String>, node: &Option<String>| match (
        pod, workload, node,
    ) {
        (Some(pod), Some(workload), _) if !workload.starts_with("Pod/") => format!("{pod} ({workload}, {address})"),
        (Some(pod), ..) => format!("{pod} ({address})"),
        (None, _, Some(node)) => format!("node {node} ({address})"),
        (None, ..) => address.to_string(),
    };
    let from = end(flow.from, &flow.from_pod, &flow.from_workload, &flow.from_node);
    let to = end(flow.to, &flow.to_pod, &flow.to_workload, &flow.to_node);
    let port = flow.port.zip(flow.protocol).map(|(port, protocol)| format!("{port}/{protocol}").to_uppercase());
    let verdict = if flow.verdict == Verdict::Allowed { "allowed" } else { "denied" };
    let mut line =
        format!("{}  {verdict:7}  {from} -> {to} on {}", flow.time, port.as_deref().unwrap_or("another protocol"));
    line.extend(flow.service.as_ref().map(|service| format!(" through svc/{service}")));
    let decider = &flow.decider;
    if let Some(direction) = &decider.direction {
        let tier = decider.tier.map(|tier| format!("{tier:?}"));
        let words = Vec::from_iter([&tier, &decider.policy, &decider.rule].into_iter().flatten().map(String::as_str));
        line += &format!(", at {direction} by {}", if words.is_empty() { "policy".into() } else { words.join(" ") });
    }
    line + if flow.audit { ", passed under audit" } else { "" }
}
