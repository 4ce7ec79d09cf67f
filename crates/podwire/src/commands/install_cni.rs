//! `podwire install-cni`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use install::{Action, Change};
use serde_json::json;
use store::{Record, Store};

use crate::output::{self, Format};

const CURE: &str = "Restart those pods, so that the old plugins take them over. When all have gone, remove the rules \
                    with `nft delete table inet podwire` and `nft delete table bridge podwire`; until then, their \
                    host ports stay taken. Or install again, drain the node, and then roll back.";

/// Install every plugin under its usual name, keeping what it replaces
///
/// It is safe on a node with running pods, and safe to repeat.
#[derive(Debug, Args)]
pub struct InstallCni {
    /// The runtime's folder of plugins, usually /opt/cni/bin
    #[arg(long, value_name = "DIR")]
    bin_dir: PathBuf,

    /// Put back what was there before the first installation
    #[arg(long)]
    rollback: bool,

    /// The form of the report
    #[arg(long, short, value_name = "FORMAT", value_enum, default_value_t)]
    output: Format,
}

impl InstallCni {
    pub fn execute(self) -> Result<()> {
        if self.rollback { self.roll_back() } else { self.install() }
    }

    fn install(&self) -> Result<()> {
        let source = install::source()?;
        let changes = install::install(&self.bin_dir, &source, plugins::NAMES)?;
        if self.output == Format::Json {
            return output::line(format_args!("{:#}", json!({"source": source.to_string_lossy(), "changes": changes})));
        }
        output::line(format_args!("Installed {} in {}:", source.display(), self.bin_dir.display()))?;
        list(&changes)?;
        if changes.iter().any(|change| change.action == Action::Replaced) {
            output::line("To put back what was replaced, run this command again with --rollback.")?;
        }
        Ok(())
    }

    fn roll_back(&self) -> Result<()> {
        let changes = install::roll_back(&self.bin_dir)?;
        // A rollback may be an emergency, and must not depend on our own state being sound.
        let mut pods = Store::from_env().records().unwrap_or_else(|error| {
            output::complain(&format_args!("cannot tell which pods have rules of podwire's: {error}"));
            Vec::new()
        });
        pods.retain(Record::has_rules);

        if self.output == Format::Json {
            let describe = |record: &Record| {
                let Record { network, id, pod, addresses, .. } = record;
                json!({
                    "network": network,
                    "containerID": id.container_id,
                    "ifname": id.ifname,
                    "pod": pod,
                    "addresses": addresses,
                })
            };
            let (cure, pods) = (pods.first().map(|_| CURE), pods.iter().map(describe).collect::<Vec<_>>());
            return output::line(format_args!(
                "{:#}",
                json!({"changes": changes, "podsWithRules": pods, "cure": cure})
            ));
        }
        if changes.is_empty() {
            output::line(format_args!(
                "Nothing to roll back: podwire is not installed in {}.",
                self.bin_dir.display()
            ))?;
        } else {
            output::line(format_args!("Rolled back {}:", self.bin_dir.display()))?;
            list(&changes)?;
        }
        if !pods.is_empty() {
            output::line("\nThese pods have nftables rules that the old plugins will not know to remove:")?;
            for record in &pods {
                let addresses: Vec<_> = record.addresses.iter().map(ToString::to_string).collect();
                output::line(format_args!("  {record}: {} in network {}", addresses.join(", "), record.network))?;
            }
            output::line(CURE)?;
        }
        Ok(())
    }
}

fn list(changes: &[Change]) -> Result<()> {
    changes.iter().try_for_each(|Change { name, action }| {
        let action = match action {
            Action::Added => "added",
            Action::Replaced => "replaced; the old one is kept",
            Action::Upgraded => "upgraded",
            Action::Unchanged => "unchanged",
            Action::Restored => "restored",
            Action::Removed => "removed",
            Action::LeftAlone => "left alone; it is no longer ours",
        };
        output::line(format_args!("  {name:<12} {action}"))
    })
}
