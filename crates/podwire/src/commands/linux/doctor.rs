//! `podwire doctor`.

use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use ipnet::IpNet;
use node::doctor::{self, Finding, Options, Severity};
use serde_json::json;

use crate::commands::node_flags::FolderFlags;
use crate::commands::{conclude, values};
use crate::output::{self, Format};

/// Say what is wrong with this node's pod network, and how to cure it
///
/// It changes nothing, and exits with 1 on a fault. Run it in the agent's pod, or as root on any host that has CNI.
#[derive(Debug, Args)]
pub struct Doctor {
    /// All pods' range, by which other nodes are found on a host with neither podwire's agent nor flannel
    #[arg(long, value_name = "CIDR[,CIDR]", value_delimiter = ',', value_parser = values::cidr)]
    cluster_cidr: Vec<IpNet>,

    /// The most ranges of other nodes to probe, which are chosen at random
    #[arg(long, value_name = "COUNT", default_value_t = 8, value_parser = clap::value_parser!(u8).range(0..=64))]
    peers: u8,

    /// The form of the report
    #[arg(long, short, value_name = "FORMAT", value_enum, default_value_t)]
    output: Format,

    #[command(flatten)]
    folders: FolderFlags,
}

impl Doctor {
    pub fn execute(self) -> ExitCode {
        match self.report() {
            Ok(true) => ExitCode::SUCCESS,
            Ok(false) => ExitCode::FAILURE,
            Err(error) => conclude(Err(error)),
        }
    }

    /// Returns whether the node is healthy.
    fn report(self) -> Result<bool> {
        let agent::Folders { bin, conf } = self.folders.get();
        let options = Options {
            cni_bin_dir: bin,
            cni_conf_dir: conf,
            cluster_cidr: self.cluster_cidr,
            sample: self.peers.into(),
        };
        let mut findings = doctor::examine(&options)?;
        // The worst comes last, where the eye is.
        findings.sort_by_key(|finding| std::cmp::Reverse(finding.severity));
        let is_healthy = findings.iter().all(|finding| finding.severity != Severity::Fault);
        match self.output {
            Format::Json => output::line(format_args!("{:#}", json!({"healthy": is_healthy, "findings": findings})))?,
            Format::Text => findings.iter().try_for_each(print)?,
        }
        Ok(is_healthy)
    }
}

fn print(Finding { check, severity, message, cure }: &Finding) -> Result<()> {
    let label = match severity {
        Severity::Fault => "FAULT",
        Severity::Warning => "warning",
        Severity::Skipped => "skipped",
        Severity::Ok => "ok",
    };
    output::line(format_args!("{label:<8} {check:<10} {message}"))?;
    cure.iter().try_for_each(|cure| output::line(format_args!("{:<8} {:<10} {cure}", "", "  cure:")))
}
