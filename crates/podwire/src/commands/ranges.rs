//! `podwire ranges`.

use anyhow::{Context, Result};
use clap::Args;
use controller::{NodeRow, PoolRow, Report};

use super::WrongUsage;
use super::cluster_flags::ClusterFlags;
use super::range_flags::RangeFlags;
use crate::output::{self, Format};

/// Show the pools of node ranges, their use, and which node holds what
///
/// It uses the flags of the controller that last led, unless it is given range flags of its own. It changes nothing.
#[derive(Debug, Args)]
pub struct Ranges {
    /// The form of the report
    #[arg(long, short, value_name = "FORMAT", value_enum, default_value_t)]
    output: Format,

    #[command(flatten)]
    ranges: RangeFlags,
    #[command(flatten)]
    cluster: ClusterFlags,
}

impl Ranges {
    pub fn execute(self) -> Result<()> {
        let (given, lease) = (self.ranges.ranges(), self.ranges.lease());
        let mut ranges = given.clone().check().map_err(WrongUsage::from_error)?;
        let report = self.cluster.run(async |api| {
            if given == controller::RangeFlags::default() {
                let published = Report::published_flags(&api, &lease).await;
                match published.with_context(|| format!("cannot read the controller's flags from Lease {lease}"))? {
                    Some(flags) => ranges = flags.check().with_context(|| format!("Lease {lease} has faulty flags"))?,
                    None => output::complain(&"no podwire controller has led here; pass --cluster-cidr to see its use"),
                }
            }
            Report::read(&api, &ranges).await.context("cannot read the cluster")
        })?;
        match self.output {
            Format::Json => output::line(serde_json::to_string_pretty(&report)?),
            Format::Text => print(&report),
        }
    }
}

fn print(Report { pools, nodes, problems }: &Report) -> Result<()> {
    output::table(["POOL", "RANGE", "PER NODE", "BLOCKS", "USED", "FREE"], pools.iter().map(pool_row))?;
    output::line("")?;
    output::table(["NODE", "RANGES", "POOL"], nodes.iter().map(node_row))?;
    if !problems.is_empty() {
        output::line("\nProblems:")?;
    }
    problems.iter().try_for_each(|problem| output::line(format_args!("  {problem}")))
}

fn pool_row(PoolRow { name, cidr, node_mask_size, blocks, used, terminating }: &PoolRow) -> [String; 6] {
    let name = if *terminating { format!("{name} (terminating)") } else { name.clone() };
    let share = format!("{used} ({:.0}%)", (*used as f64 / *blocks as f64 * 100.0).floor());
    [name, cidr.to_string(), format!("/{node_mask_size}"), blocks.to_string(), share, (blocks - used).to_string()]
}

fn node_row(NodeRow { name, ranges, pool }: &NodeRow) -> [String; 3] {
    [name.clone(), output::list(ranges), output::list(pool)]
}
