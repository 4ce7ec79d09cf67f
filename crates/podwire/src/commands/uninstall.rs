//! `podwire uninstall`.

use agent::{Folders, Uninstalled};
use anyhow::Result;
use clap::Args;
use cluster::{Connection, Readiness};
use prometheus_client::registry::Registry;

use super::cluster_flags::{ClusterFlags, block_on};
use super::daemon_flags::DaemonFlags;
use super::node_flags::{FolderFlags, NodeName};
use super::system::stop_signal;
use crate::output::{self, Format};

/// Remove all that podwire has made on this node, and nothing else
///
/// Stop the agent and drain the node first: pods that are still on it lose their network. To clean a whole cluster,
/// use `podwire manifest --uninstall`.
#[derive(Debug, Args)]
pub struct Uninstall {
    /// Afterwards stay, and be ready, until stopped; this is for a DaemonSet
    #[arg(long)]
    linger: bool,

    /// The form of the report
    #[arg(long, short, value_name = "FORMAT", value_enum, default_value_t)]
    output: Format,

    #[command(flatten)]
    node: NodeName,
    #[command(flatten)]
    folders: FolderFlags,
    #[command(flatten)]
    cluster: ClusterFlags,
    #[command(flatten)]
    daemon: DaemonFlags,
}

impl Uninstall {
    /// `remove` clears this system's node.
    pub fn execute(self, remove: impl FnOnce(&Folders) -> Result<Uninstalled>) -> Result<()> {
        let mut done = remove(&self.folders.get())?;
        block_on(async {
            let stop = stop_signal()?;
            unpublish(&self.cluster.connection(), self.node.node_name, &mut done).await;
            print(&done, self.output)?;
            if self.linger {
                let readiness = Readiness::default();
                readiness.set(if done.kept.is_empty() { Ok(()) } else { Err(done.kept.join("\n")) });
                self.daemon.serve_status(Registry::default(), readiness).await?;
                stop.await;
            }
            Ok(())
        })
    }
}

/// A node has no credentials as a rule, so failing here is no failure of the command.
async fn unpublish(connection: &Connection, name: Option<String>, done: &mut Uninstalled) {
    let (name, uid) = match (name, done.node.take()) {
        (Some(name), _) => (name, None),
        (None, Some((name, uid))) => (name, Some(uid)),
        (None, None) => return,
    };
    let what = format!("the annotation and condition on Node {name}");
    let attempt = async { anyhow::Ok(agent::unpublish(&connection.open().await?, &name, uid.as_deref()).await?) };
    match attempt.await {
        Ok(was_there) => done.removed.extend(was_there.then_some(what)),
        Err(error) => {
            done.kept.push(format!("{what}: {error}; or run `kubectl annotate node {name} podwire/network-`"))
        }
    }
}

fn print(done: &Uninstalled, format: Format) -> Result<()> {
    if format == Format::Json {
        return output::line(serde_json::to_string_pretty(done)?);
    }
    if done.removed.is_empty() && done.kept.is_empty() {
        return output::line("Nothing of podwire's is on this node.");
    }
    done.removed.iter().try_for_each(|thing| output::line(format_args!("removed {thing}")))?;
    done.kept.iter().try_for_each(|thing| output::line(format_args!("kept {thing}")))
}
