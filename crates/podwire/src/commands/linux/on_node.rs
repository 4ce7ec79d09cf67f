//! Running a command that is about one node in that node's agent, from anywhere.

use std::process::ExitCode;

use anyhow::{Result, anyhow};
use clap::Args;
use cluster::Output;
use inspect::{Agents, Silence, printable};

use crate::commands::cluster_flags::ClusterFlags;
use crate::commands::values;
use crate::output;

#[derive(Debug, Args)]
pub struct OnNode {
    /// The node to ask, through the API server [default: this machine]
    #[arg(value_name = "NODE", value_parser = values::object_name)]
    name: Option<String>,

    /// The same, as a flag
    #[arg(long, value_name = "NODE", value_parser = values::object_name, conflicts_with = "name")]
    node: Option<String>,

    #[command(flatten)]
    pub cluster: ClusterFlags,
}

impl OnNode {
    pub fn is_given(&self) -> bool {
        self.name.is_some() || self.node.is_some()
    }

    /// Runs `podwire` there, prints what it prints, and returns its status.
    pub fn run(self, arguments: &[&str]) -> Result<ExitCode> {
        let node = self.name.or(self.node).unwrap_or_default();
        self.cluster.run(async |api| {
            let agents = Agents::find(&api, Some(&node), Vec::new()).await?;
            let failure = |silence: Silence| anyhow!("node {node} gives no answer: {silence}; {}", silence.cure());
            let (mut execution, mut unread) = (agents.start(&node, arguments).await.map_err(failure)?, Vec::new());
            loop {
                let next = execution.next().await.map_err(|error| failure(error.into()))?;
                for line in execution.take_errors().lines() {
                    output::complain(&format_args!("node {node}: {}", printable(line.trim_start_matches("podwire: "))));
                }
                match next {
                    Output::Data(bytes) => unread.extend(bytes),
                    Output::Exit(status) => return Ok(status.into()),
                }
                let whole = unread.iter().rposition(|byte| *byte == b'\n').map_or(0, |end| end + 1);
                for line in String::from_utf8_lossy(unread.drain(..whole).as_slice()).lines() {
                    if !output::line_for_reader(printable(line))? {
                        return Ok(ExitCode::SUCCESS);
                    }
                }
            }
        })
    }
}
