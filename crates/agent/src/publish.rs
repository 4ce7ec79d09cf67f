//! What the agent writes on its own Node.

use std::time::Duration;

use cluster::{Api, Patch, backoff};
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::advert::ANNOTATION;
use crate::node::{NETWORK_UNAVAILABLE, NODES};
use crate::{Advert, Backend, Error, Node};

const CONDITION_REASON: &str = "PodwireIsUp";
/// Time for the watch to show a write, so that it is not made twice.
const ECHO: Duration = Duration::from_millis(200);

/// Sends one write at a time.
pub struct Publisher {
    api: Api,
    writing: JoinSet<cluster::Result<()>>,
    failures: u32,
}

impl Publisher {
    pub fn new(api: Api) -> Self {
        Self { api, writing: JoinSet::new(), failures: 0 }
    }

    /// Starts a write if the Node lacks anything and none is under way. `takes_pods` is whether an ADD would work.
    pub fn publish(&mut self, own: &Node, advert: &Advert, takes_pods: bool) {
        // Without our routes, the condition is for whoever makes the cloud's.
        let clears_condition = takes_pods && !own.is_condition_settled && advert.backend != Backend::None;
        if !self.writing.is_empty() || own.published() == Some(advert) && !clears_condition {
            return;
        }
        let mut patch = json!({"metadata": {"uid": own.uid, "annotations": {ANNOTATION: advert.to_text()}}});
        if clears_condition {
            let now = format!("{:.0}", Timestamp::now());
            patch["status"] = json!({"conditions": [{
                "type": NETWORK_UNAVAILABLE, "status": "False", "reason": CONDITION_REASON,
                "message": "podwire has set up this node's network",
                "lastTransitionTime": now, "lastHeartbeatTime": now,
            }]});
        }
        let (api, path, failures) = (self.api.clone(), format!("{NODES}/{}/status", own.name), self.failures);
        self.writing.spawn(async move {
            let outcome = api.patch(&path, &Patch::Strategic(patch)).await;
            sleep(if outcome.is_ok() { ECHO } else { backoff(failures + 1) }).await;
            outcome
        });
    }

    /// Completes when a write has ended, and the next may start.
    pub async fn finished(&mut self) -> cluster::Result<()> {
        let Some(joined) = self.writing.join_next().await else { return std::future::pending().await };
        let outcome = joined.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()));
        self.failures = if outcome.is_ok() { 0 } else { self.failures.saturating_add(1) };
        outcome
    }
}

/// Takes our annotation and our condition off a Node, and returns whether it had either.
///
/// With a `uid`, a Node of the same name in some other cluster is left alone.
pub async fn unpublish(api: &Api, name: &str, uid: Option<&str>) -> cluster::Result<bool> {
    let node: Value = match api.get(&format!("{NODES}/{name}")).await {
        Err(error) if error.is_not_found() => return Ok(false),
        outcome => outcome?,
    };
    let is_ours = |it: &Value| it["type"] == NETWORK_UNAVAILABLE && it["reason"] == CONDITION_REASON;
    let has_condition = node["status"]["conditions"].as_array().is_some_and(|all| all.iter().any(is_ours));
    let has_annotation = node["metadata"]["annotations"].get(ANNOTATION).is_some();
    if uid.is_some_and(|uid| node["metadata"]["uid"] != uid) || !(has_condition || has_annotation) {
        return Ok(false);
    }
    let mut patch = json!({"metadata": {"uid": node["metadata"]["uid"], "annotations": {ANNOTATION: null}}});
    if has_condition {
        patch["status"] = json!({"conditions": [{"type": NETWORK_UNAVAILABLE, "$patch": "delete"}]});
    }
    api.patch(&format!("{NODES}/{name}/status"), &Patch::Strategic(patch)).await.map(|()| true)
}

pub fn unpublished(error: cluster::Error) -> Error {
    Error::unfit("PublishFailed", format!("cannot update this Node, so others may not reach it: {error}"))
}
