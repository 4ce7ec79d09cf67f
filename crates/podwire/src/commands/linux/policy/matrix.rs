//! `podwire policy matrix`.

use anyhow::{Result, ensure};
use clap::Args;
use policy::{Party, Port, Reach};
use serde_json::json;

use super::source::Source;
use crate::output::{self, Format};

/// The pairs grow with the square of this.
const MOST_PODS: usize = 500;

/// Print who can reach whom
#[derive(Debug, Args)]
pub struct Matrix {
    /// Judge this port alone [default: all ports]
    #[arg(long, short, value_name = "N[/PROTO]")]
    port: Option<Port>,

    /// Show the pods of these namespaces alone
    #[arg(long, short, value_name = "NAME[,NAME]", value_delimiter = ',')]
    namespace: Vec<String>,

    #[command(flatten)]
    source: Source,
}

impl Matrix {
    pub fn execute(self) -> Result<()> {
        let (format, port, world) = (self.source.output, self.port, self.source.read()?);
        let pods = world.parties(&self.namespace);
        ensure!(!pods.is_empty(), "there are no pods to show");
        ensure!(
            pods.len() <= MOST_PODS,
            "there are {} pods, and {MOST_PODS} can be shown; choose with --namespace",
            pods.len()
        );
        let rows = Vec::from_iter(
            pods.iter().map(|from| (from, Vec::from_iter(pods.iter().map(|to| (to, world.reach(from, to)))))),
        );
        let pairs = || rows.iter().flat_map(|(from, row)| row.iter().map(move |(to, reach)| (*from, *to, reach)));
        let is_open = |reach: &Reach| port.map_or(!reach.0.is_empty(), |port| reach.contains(port));
        if format == Format::Json {
            let pair = |(from, to, reach): (&Party, &Party, _)| json!({"from": from.to_string(), "to": to.to_string(), "allowed": is_open(reach), "ports": reach});
            return output::line(format_args!("{:#}", json!({"pairs": Vec::from_iter(pairs().map(pair))})));
        }

        let is_partial = |reach: &Reach| port.is_none() && is_open(reach) && !reach.is_total();
        let mark = |reach| {
            if is_partial(reach) {
                'p'
            } else if is_open(reach) {
                'Y'
            } else {
                '.'
            }
        };
        let (digits, name) =
            (pods.len().to_string().len(), pods.iter().map(|pod| pod.to_string().len()).max().unwrap_or(0).max(9));
        let numbers = String::from_iter((1..=pods.len()).map(|number| format!(" {number:>digits$}")));
        output::line(format_args!("{:digits$} {:name$} {numbers}", "", "FROM \\ TO"))?;
        for (number, (from, row)) in (1..).zip(&rows) {
            let marks = String::from_iter(row.iter().map(|(_, reach)| format!(" {:>digits$}", mark(reach))));
            output::line(format_args!("{number:>digits$} {from:name$} {marks}"))?;
        }
        match port {
            Some(port) => output::line(format_args!("\nY: allowed on {port}   .: denied")),
            None => output::line("\nY: every port   p: some ports   .: none"),
        }?;
        let mut partial = pairs().filter(|(.., reach)| is_partial(reach));
        partial
            .try_for_each(|(from, to, reach)| output::line(format_args!("{from} -> {to}: {}", output::list(&reach.0))))
    }
}
