//! `podwire trace`.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use inspect::protocol::{Outcome, Stage, Step};
use inspect::trace::{self, Request};
use policy::Port;
use serde_json::json;

use super::cluster_flags::ClusterFlags;
use super::{NO_ANSWER, values};
use crate::output::{self, Format};

/// Follow one connection through the cluster, and name what stops it
///
/// The exit status is 0 if it gets through, 1 if it does not, and 2 if there is no answer. No packet is sent for a
/// connection that policy drops.
#[derive(Debug, Args)]
pub struct Trace {
    /// The client: NAMESPACE/POD, or an address
    from: String,

    /// The server: NAMESPACE/POD, svc/NAMESPACE/NAME, or an address, which may be a Service's
    to: String,

    /// The port that the client calls; for a Service that is its own port, and not the targetPort
    #[arg(long, short, value_name = "N[/PROTO]")]
    port: Port,

    /// The name that the client has looked up to get the server's address, for rules with domainNames
    #[arg(long, value_name = "NAME")]
    domain: Option<String>,

    /// How long each node may take
    #[arg(long, value_name = "TIME", default_value = "4s", value_parser = values::duration)]
    timeout: Duration,

    /// The form of the report
    #[arg(long, short, value_name = "FORMAT", value_enum, default_value_t)]
    output: Format,

    #[command(flatten)]
    cluster: ClusterFlags,
}

impl Trace {
    pub fn execute(self) -> Result<ExitCode> {
        let Self { from, to, port, domain, timeout, output, cluster } = self;
        let request = Request { from: &from, to: &to, port, domain: domain.as_deref(), patience: timeout };
        let steps = cluster.run(async |api| Ok(trace::run(&api, &request).await?))?;
        let (reaches, status) = match trace::outcome(&steps) {
            Outcome::Pass => (Some(true), ExitCode::SUCCESS),
            Outcome::Fail => (Some(false), ExitCode::FAILURE),
            Outcome::Unknown => (None, NO_ANSWER.into()),
        };
        match output {
            Format::Json => output::line(format_args!("{:#}", json!({"reaches": reaches, "steps": steps})))?,
            Format::Text => print(&steps)?,
        }
        Ok(status)
    }
}

fn print(steps: &[Step]) -> Result<()> {
    let row = |step: &Step| {
        let outcome = match step.outcome {
            Outcome::Pass => "pass",
            Outcome::Fail => "FAIL",
            Outcome::Unknown => "UNKNOWN",
        };
        let stage = json!(step.stage).as_str().unwrap_or_default().into();
        let basis = if step.observed { "observed" } else { "worked out" };
        [output::list(&step.node), stage, outcome.into(), basis.into(), step.detail.clone()]
    };
    output::table(["NODE", "STAGE", "OUTCOME", "BASIS", "DETAIL"], steps.iter().map(row))?;
    // A rule on either node is the cause of a path's silence, and not the other way round.
    let Some(cause) = steps.iter().min_by_key(|step| (step.outcome, step.stage == Stage::Path)) else { return Ok(()) };
    let place = cause.node.as_ref().map(|node| format!(" on node {node}")).unwrap_or_default();
    match cause.outcome {
        Outcome::Pass => output::line("\nThe connection gets through."),
        Outcome::Fail => output::line(format_args!("\nThe connection is stopped{place}: {}.", cause.detail)),
        Outcome::Unknown => output::line(format_args!("\nThere is no answer{place}: {}.", cause.detail)),
    }?;
    cause.cure.iter().try_for_each(|cure| output::line(format_args!("Cure: {cure}")))
}
