//! `podwire check`, and the form of findings that it shares with `doctor`.

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use inspect::Severity;
use inspect::check::Folded;
use serde_json::json;

use super::cluster_flags::ClusterFlags;
use super::{NO_ANSWER, values};
use crate::output::{self, Format};

/// Test the whole cluster's network, with no test pods
///
/// Each node's agent runs `podwire doctor`, probes other nodes with TCP, UDP and full-size packets, and calls the
/// Service kubernetes and the cluster's DNS. The exit status is 0 if all is healthy, 1 on a fault, and 2 if something
/// could not be seen.
#[derive(Debug, Args)]
pub struct Check {
    /// How long each node may take
    #[arg(long, value_name = "TIME", default_value = "9s", value_parser = values::duration)]
    timeout: Duration,

    /// The form of the report
    #[arg(long, short, value_name = "FORMAT", value_enum, default_value_t)]
    output: Format,

    #[command(flatten)]
    cluster: ClusterFlags,
}

impl Check {
    pub fn execute(self) -> Result<ExitCode> {
        let findings =
            self.cluster.run(async |api| Ok(inspect::check::run(&api, self.timeout, &show_progress).await?))?;
        report(&findings, self.output)
    }
}

/// Prints the findings, and returns the exit status.
pub fn report(findings: &[Folded], format: Format) -> Result<ExitCode> {
    let worst = findings.iter().map(|finding| finding.severity).min();
    if format == Format::Json {
        output::line(format_args!("{:#}", json!({"healthy": is_healthy(worst), "findings": findings})))?;
        return Ok(exit_status(worst));
    }
    for Folded { check, severity, nodes, message, cure } in findings {
        let place = if nodes.is_empty() { String::new() } else { format!("{}: ", inspect::few(nodes)) };
        print_finding(*severity, check, &format!("{place}{message}"), cure.as_deref())?;
    }
    output::line(match worst {
        Some(Severity::Fault) => "The network has a fault.",
        Some(Severity::Unknown) => "No fault was found, but not everything could be seen.",
        _ => "The network is healthy.",
    })?;
    Ok(exit_status(worst))
}

pub fn is_healthy(worst: Option<Severity>) -> bool {
    worst.is_none_or(|worst| worst > Severity::Unknown)
}

pub fn exit_status(worst: Option<Severity>) -> ExitCode {
    match worst {
        Some(Severity::Fault) => ExitCode::FAILURE,
        Some(Severity::Unknown) => NO_ANSWER.into(),
        _ => ExitCode::SUCCESS,
    }
}

pub fn print_finding(severity: Severity, check: &str, message: &str, cure: Option<&str>) -> Result<()> {
    let label = match severity {
        Severity::Fault => "FAULT",
        Severity::Unknown => "UNKNOWN",
        Severity::Warning => "warning",
        Severity::Skipped => "skipped",
        Severity::Ok => "ok",
    };
    output::line(format_args!("{label:<8} {check:<10} {message}"))?;
    cure.iter().try_for_each(|cure| output::line(format_args!("{:<8} {:<10} {cure}", "", "  cure:")))
}

/// A terminal gets one line that changes, and a log a line for every hundred nodes.
fn show_progress(done: usize, all: usize) {
    let text = format!("{done} of {all} nodes have been asked");
    if io::stderr().is_terminal() {
        let shown = if done < all { text } else { " ".repeat(text.len()) };
        let _ = write!(io::stderr(), "{shown}\r");
    } else if done.is_multiple_of(100) {
        output::complain(&text);
    }
}
