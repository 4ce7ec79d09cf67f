//! Choosing one leader, with a Lease.
//!
//! Times in the Lease are for people. A standby measures on its own clock how long the Lease has stood unchanged, so
//! clocks need not agree. Nor does safety rest on any clock: a leader reads the Lease before each batch of writes.

use std::fmt;
use std::time::Duration;

use cluster::{Api, Meta, Patch, Readiness, backoff};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use crate::planner::Handover;

/// Which Lease the replicas share.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the fields are Kubernetes' own")]
pub struct LeaseName {
    pub namespace: String,
    pub name: String,
}

impl LeaseName {
    fn collection(&self) -> String {
        format!("/apis/coordination.k8s.io/v1/namespaces/{}/leases", self.namespace)
    }

    pub(crate) fn path(&self) -> String {
        format!("{}/{}", self.collection(), self.name)
    }
}

impl fmt::Display for LeaseName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// The pace of an election.
#[derive(Clone, Copy, Debug)]
pub struct Election {
    /// How long standbys wait for a leader that has fallen silent.
    pub lease_duration: Duration,
    /// How often the leader renews, and standbys look.
    pub retry_period: Duration,
}

#[derive(Deserialize)]
struct Lease {
    metadata: Meta,
    #[serde(default)]
    spec: Spec,
}

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    holder_identity: String,
    lease_duration_seconds: u32,
    lease_transitions: u32,
    renew_time: String,
}

/// One bid for the Lease, and the term that it wins.
#[derive(Clone)]
pub struct Candidate {
    api: Api,
    lease: LeaseName,
    election: Election,
    /// Unique to the bid, so that the Lease never comes back to a term that has lost it.
    identity: String,
}

impl Candidate {
    pub fn new(api: &Api, lease: &LeaseName, election: Election) -> Self {
        let identity = format!("{}_{:016x}", gethostname::gethostname().display(), fastrand::u64(..));
        Self { api: api.clone(), lease: lease.clone(), election, identity }
    }

    /// Returns once this candidate leads. `handover` is unclean if the caller knows of an unfinished term already.
    pub async fn win(&self, mut handover: Handover, readiness: &Readiness) -> Handover {
        let mut watched = (Spec::default(), Instant::now());
        loop {
            match self.try_to_win(&mut watched, &mut handover).await {
                Ok(true) => return handover,
                Ok(false) => readiness.set(Ok(())),
                // Another candidate was quicker.
                Err(error) if error.is_conflict() => {}
                Err(error) => {
                    warn!(lease = %self.lease, %error, "cannot take part in the election; trying again");
                    readiness.set(Err(format!("cannot use Lease {}: {error}", self.lease)));
                }
            }
            sleep(self.election.retry_period).await;
        }
    }

    /// `watched` is the Lease as it last changed, and when we noticed.
    async fn try_to_win(&self, watched: &mut (Spec, Instant), handover: &mut Handover) -> cluster::Result<bool> {
        let lease = self.read().await?;
        if let Some(Lease { spec, .. }) = &lease {
            // The reply to our last bid was lost.
            if spec.holder_identity == self.identity {
                return Ok(true);
            }
            if spec.holder_identity != watched.0.holder_identity && !spec.holder_identity.is_empty() {
                info!(leader = spec.holder_identity, "standing by");
            }
            if *spec != watched.0 {
                *watched = (spec.clone(), Instant::now());
            }
        }
        // A Lease that someone has deleted is still held by whoever last held it.
        let (last, since) = &*watched;
        if !last.holder_identity.is_empty() {
            if since.elapsed() < Duration::from_secs(last.lease_duration_seconds.into()) {
                return Ok(false);
            }
            *handover = Handover::Unclean;
        }
        let spec = json!({
            "holderIdentity": self.identity,
            "leaseDurationSeconds": self.election.lease_duration.as_secs_f64().ceil() as u32,
            "leaseTransitions": last.lease_transitions.saturating_add(1).min(i32::MAX.unsigned_abs()),
            "acquireTime": now(),
            "renewTime": now(),
        });
        match lease {
            Some(lease) => self.write(&lease, spec).await?,
            None => {
                let lease = json!({"metadata": {"name": self.lease.name}, "spec": spec});
                self.api.create(&self.lease.collection(), &lease).await?;
            }
        }
        Ok(true)
    }

    /// Renews the Lease, and returns when it is known to be lost. While the server is away, nobody else can take it.
    pub async fn hold(&self) {
        loop {
            sleep(self.election.retry_period).await;
            match self.update(json!({"renewTime": now()})).await {
                Ok(true) => {}
                Ok(false) => return,
                Err(error) => warn!(lease = %self.lease, %error, "cannot renew the Lease; trying again"),
            }
        }
    }

    /// Whether the Lease is ours at some moment after this call began.
    ///
    /// If it is, any successor lists the Nodes later still, and so fences every Node that we have seen until now.
    pub async fn confirm(&self) -> bool {
        let mut failures = 0;
        loop {
            match self.read().await {
                Ok(lease) => return lease.is_some_and(|lease| lease.spec.holder_identity == self.identity),
                Err(error) => warn!(lease = %self.lease, %error, "cannot read the Lease; writes wait for that"),
            }
            failures += 1;
            sleep(backoff(failures)).await;
        }
    }

    /// As [`Candidate::confirm`]. Without an election there is nobody else.
    pub async fn still_leads(candidate: Option<Self>) -> bool {
        match candidate {
            Some(candidate) => candidate.confirm().await,
            None => true,
        }
    }

    /// Lets a standby take over at its next look, or a second after it if it has to fence.
    pub async fn resign(&self, handover: Handover) -> cluster::Result<()> {
        let spec = match handover {
            Handover::Clean => json!({"holderIdentity": null}),
            Handover::Unclean => json!({"leaseDurationSeconds": 1}),
        };
        loop {
            match self.update(spec.clone()).await {
                // Our own last renewal was still on its way.
                Err(error) if error.is_conflict() => {}
                outcome => return outcome.map(drop),
            }
        }
    }

    /// Changes the Lease if it is ours, and returns whether it was.
    async fn update(&self, spec: Value) -> cluster::Result<bool> {
        match self.read().await? {
            Some(lease) if lease.spec.holder_identity == self.identity => self.write(&lease, spec).await.map(|()| true),
            _ => Ok(false),
        }
    }

    async fn read(&self) -> cluster::Result<Option<Lease>> {
        match self.api.get(&self.lease.path()).await {
            Err(error) if error.is_not_found() => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    async fn write(&self, lease: &Lease, spec: Value) -> cluster::Result<()> {
        let patch = json!({"metadata": {"resourceVersion": lease.metadata.resource_version}, "spec": spec});
        self.api.patch(&self.lease.path(), &Patch::Merge(patch)).await
    }
}

fn now() -> String {
    format!("{:.6}", Timestamp::now())
}
