//! `podwire doctor`.

use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use doctor::Options;
use ipnet::IpNet;
use serde_json::json;

use super::on_node::OnNode;
use crate::commands::node_flags::FolderFlags;
use crate::commands::{check, values};
use crate::output::{self, Format};

/// Say what is wrong with a node's pod network, and how to cure it
///
/// It changes nothing, and exits with 1 on a fault, or 2 if it could not look. Name a node, or run it as root on any
/// host that has CNI.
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

    #[command(flatten)]
    node: OnNode,
}

impl Doctor {
    pub fn execute(self) -> Result<ExitCode> {
        if self.node.is_given() {
            let mut flags = vec![format!("--peers={}", self.peers)];
            flags.extend(self.cluster_cidr.iter().map(|range| format!("--cluster-cidr={range}")));
            let arguments = ["doctor", self.output.flag()].into_iter().chain(flags.iter().map(String::as_str));
            return self.node.run(&Vec::from_iter(arguments));
        }
        let folders = self.folders.or_the_agents();
        super::not_a_node::refuse("doctor", Some(&folders))?;
        let agent::Folders { bin, conf } = folders;
        let (cluster_cidr, sample) = (self.cluster_cidr, self.peers.into());
        let mut findings =
            doctor::examine(&Options { cni_bin_dir: bin, cni_conf_dir: conf, cluster_cidr, sample, peers: None });
        // The worst comes last, where the eye is.
        findings.sort_by_key(|finding| std::cmp::Reverse(finding.severity));
        let worst = findings.last().map(|finding| finding.severity);
        match self.output {
            Format::Json => {
                output::line(format_args!("{:#}", json!({"healthy": check::is_healthy(worst), "findings": findings})))?
            }
            Format::Text => findings
                .iter()
                .try_for_each(|it| check::print_finding(it.severity, &it.check, &it.message, it.cure.as_deref()))?,
        }
        Ok(check::exit_status(worst))
    }
}
