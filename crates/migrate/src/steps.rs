//! Moving the nodes, one at a time. Each step can be repeated.

use std::time::Duration;

use agent::flannel::{LABEL, Role, TakeOver};
use agent::{ApiNode, NODES, Node};
use cluster::{Api, Patch};
use inspect::{Finding, Severity};
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::agents;
use crate::flannel::Flannel;
use crate::plan::{Plan, Request, all_nodes};
use crate::pod::Pod;
use crate::{Error, Result};

/// Enough to pull an image, or for a pod's usual grace period.
const POD_PATIENCE: Duration = Duration::from_secs(180);
const TRAFFIC_PATIENCE: Duration = Duration::from_secs(20);
const POLL: Duration = Duration::from_millis(500);

/// A migration that is ready to start.
pub struct Migration {
    api: Api,
    flannel: Flannel,
    is_rollback: bool,
    /// What it will do.
    pub plan: Plan,
}

impl Migration {
    /// Reads the cluster, and fails if anything would stand in the way. It changes nothing.
    pub async fn prepare(api: &Api, request: &Request) -> Result<Self> {
        let Some(flannel) = Flannel::find(api).await? else {
            let cure = if request.is_rollback {
                "apply flannel's manifest again first"
            } else {
                "there is nothing to migrate"
            };
            let embedded =
                "where flannel is part of another program, as in k3s, label the nodes by hand, as the manual says";
            return Err(Error::Fault(format!("the cluster has no DaemonSet of flannel's, so {cure}; {embedded}")));
        };
        let plan = Plan::new(api, &flannel, request).await?;
        Ok(Self { api: api.clone(), flannel, is_rollback: request.is_rollback, plan })
    }

    /// `manifest` is for a plan that installs. Without `verifies`, no traffic is checked. Each step goes to `report`.
    pub async fn run(&self, manifest: &str, verifies: bool, report: &dyn Fn(String)) -> Result<()> {
        if self.plan.installs {
            agents::install(&self.api, manifest).await?;
            report("Installed podwire. Its agents wait until their nodes are labelled.".into());
        } else if !self.plan.flags.is_empty() {
            let installed = agents::arguments(&self.api, "podwire").await?.unwrap_or_default();
            agents::set_arguments(&self.api, &[installed, self.plan.flags.clone()].concat()).await?;
            report("Gave podwire's agents those flags.".into());
        }
        for (position, node) in self.plan.nodes.iter().enumerate() {
            let report = |step: &str| report(format!("[{}/{}] {node}: {step}", position + 1, self.plan.nodes.len()));
            let moved = if self.is_rollback {
                self.hand_back(node, verifies, &report).await
            } else {
                self.take_over(node, verifies, &report).await
            };
            let back = if self.is_rollback {
                String::new()
            } else {
                format!(", or go back with `podwire migrate --rollback --nodes {node}`")
            };
            moved.map_err(|error| {
                Error::Fault(format!(
                    "stopped at node {node}: {error}\nNo later node was touched. Mend that and run this again{back}."
                ))
            })?;
        }
        if self.is_rollback
            && all_nodes(&self.api).await?.iter().all(|node| node.take_over.is_none() && node.annotation.is_none())
        {
            self.flannel.restore(&self.api).await?;
            report(format!("DaemonSet {} is as it was.", self.plan.daemon_set));
        }
        Ok(())
    }

    /// How many nodes are still flannel's.
    pub async fn count_remaining(&self) -> Result<usize> {
        Ok(all_nodes(&self.api).await?.iter().filter(|node| node.annotation.is_none()).count())
    }

    async fn take_over(&self, name: &str, verifies: bool, report: &dyn Fn(&str)) -> Result<()> {
        // flannel must not leave a node on which no agent can follow it.
        wait(POD_PATIENCE, async || agents::running_on(&self.api, name).await).await?;
        if verifies && self.node(name).await?.take_over != Some(TakeOver::Flannel) {
            let before = self.verify(name, &["peers"]).await;
            before.map_err(|error| {
                Error::Fault(format!("before any change, {error}; if only the check is at fault, give --no-verify"))
            })?;
        }
        self.flannel.keep_off_labelled_nodes(&self.api).await?;
        self.label(name, Some(TakeOver::Flannel)).await?;
        report("labelled; waiting for flannel's pod to leave, and for the agent");
        wait(POD_PATIENCE, async || {
            if let Some(pod) = self.flannel_pod(name).await? {
                return Err(Error::Fault(format!("flannel's pod {} is still there", pod.full_name())));
            }
            if self.node(name).await?.annotation.is_some() && agents::running_on(&self.api, name).await?.is_ready() {
                return Ok(());
            }
            Err(self.agents_problem(name, "its agent is not ready").await)
        })
        .await?;
        let traffic = if verifies { self.verify(name, &["peers", "agent"]).await? } else { "not verified".into() };
        report(&format!("runs podwire; {traffic}"));
        Ok(())
    }

    async fn hand_back(&self, name: &str, verifies: bool, report: &dyn Fn(&str)) -> Result<()> {
        if self.node(name).await?.annotation.is_some() {
            wait(POD_PATIENCE, async || agents::running_on(&self.api, name).await).await?;
            // Without the label, flannel's pod may be there already.
            if self.node(name).await?.take_over.is_some() || self.flannel_pod(name).await?.is_none() {
                self.label(name, Some(TakeOver::Rollback)).await?;
                report("labelled; waiting for every agent to reach it in flannel's way");
                wait(POD_PATIENCE, async || self.check_prepared(name).await).await?;
            }
        }
        self.label(name, None).await?;
        report("unlabelled; waiting for flannel");
        wait(POD_PATIENCE, async || match self.flannel_pod(name).await? {
            None => Err(Error::Fault(format!("DaemonSet {} has put no pod on it", self.plan.daemon_set))),
            Some(pod) if !pod.is_ready() => {
                Err(Error::Fault(format!("pod {} is not ready ({})", pod.full_name(), pod.obstacle())))
            }
            Some(_) if self.node(name).await?.annotation.is_some() => {
                Err(self.agents_problem(name, "its agent has not left").await)
            }
            Some(_) => Ok(()),
        })
        .await?;
        let traffic = if verifies { self.verify(name, &["peers"]).await? } else { "not verified".into() };
        report(&format!("runs flannel; {traffic}"));
        Ok(())
    }

    async fn check_prepared(&self, name: &str) -> Result<()> {
        let is_behind = |node: &&Node| match node.flannel_role() {
            _ if node.annotation.is_none() || node.is_not_ready => false,
            role if node.name == name => role != Role::Returning,
            role => role == Role::Unused,
        };
        match all_nodes(&self.api).await?.iter().find(is_behind) {
            Some(node) => {
                Err(self.agents_problem(&node.name, &format!("the agent of node {} has not followed", node.name)).await)
            }
            None => Ok(()),
        }
    }

    /// Returns what was found of the traffic to other nodes, unless one of these checks of `doctor` finds a fault.
    async fn verify(&self, name: &str, checks: &[&str]) -> Result<String> {
        let down =
            all_nodes(&self.api).await?.into_iter().filter(|node| node.is_not_ready).flat_map(|node| node.ranges);
        let down = Vec::from_iter(down.map(|range| format!("({range})")));
        wait(TRAFFIC_PATIENCE, async || {
            let mut findings = agents::examine(&self.api, name, &self.flannel.ranges()).await?;
            findings.retain(|it| {
                checks.contains(&it.check.as_str()) && !down.iter().any(|range| it.message.contains(range))
            });
            if let Some(Finding { message, cure, .. }) = findings.iter().find(|it| it.severity == Severity::Fault) {
                return Err(Error::Fault(cure.as_ref().map_or(message.clone(), |cure| format!("{message}; {cure}"))));
            }
            let about_peers =
                Vec::from_iter(findings.into_iter().filter(|it| it.check == "peers").map(|it| it.message));
            Ok(if about_peers.is_empty() { "no path has a fault".into() } else { about_peers.join("; ") })
        })
        .await
    }

    async fn node(&self, name: &str) -> Result<Node> {
        Ok(self.api.get::<ApiNode>(&format!("{NODES}/{name}")).await?.0)
    }

    async fn label(&self, name: &str, value: Option<TakeOver>) -> Result<()> {
        Ok(self
            .api
            .patch(&format!("{NODES}/{name}"), &Patch::Merge(json!({"metadata": {"labels": {LABEL: value}}})))
            .await?)
    }

    async fn flannel_pod(&self, node: &str) -> Result<Option<Pod>> {
        Ok(Pod::on_node(&self.api, node, &self.flannel.namespace, &self.flannel.selector()).await?.pop())
    }

    /// Adds what the agent says in its Lease.
    async fn agents_problem(&self, node: &str, problem: &str) -> Error {
        let said = agent::problem_of(&self.api, node).await.ok().flatten();
        Error::Fault(said.map_or(problem.into(), |said| format!("{problem}: {said}")))
    }
}

/// Repeats an attempt until it works. When the time is up, its last failure is the error.
async fn wait<T>(patience: Duration, attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
    let deadline = Instant::now() + patience;
    loop {
        match attempt().await {
            Err(Error::Api(error @ cluster::Error::Refused { .. })) if !error.is_throttling() => {
                return Err(error.into());
            }
            Err(_) if Instant::now() < deadline => sleep(POLL).await,
            outcome => return outcome,
        }
    }
}
