//! What a command asks a node, and what the node answers.
//!
//! The question is the argument of `podwire answer v1`, and each answer a line of its output, both in JSON. The two
//! programs may be of different releases: add optional keys freely, and for anything else add a version.

use std::net::{IpAddr, SocketAddr};

use address::Protocol;
use policy::Tier;
use serde::{Deserialize, Serialize};

/// The version that this release asks in, and answers.
pub const VERSION: &str = "v1";

/// What a node is asked.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Question {
    /// The answer is a list of [`Finding`](crate::Finding)s.
    Check(Check),
    /// The answer is a list of [`Step`]s.
    Trace(Leg),
    /// Lines of [`News`] follow, until standard input ends or for at most this many seconds.
    Flows(u64),
}

/// What a node is to probe, besides making the checks of `doctor`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Check {
    /// Other nodes, by name.
    pub peers: Vec<String>,
    /// The addresses of the Service `kubernetes`.
    pub services: Vec<SocketAddr>,
    /// Those of the cluster's DNS.
    pub resolvers: Vec<SocketAddr>,
}

/// One node's part in a connection that policy lets pass.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Leg {
    /// The client.
    pub client: IpAddr,
    /// The server, after any translation.
    pub server: SocketAddr,
    /// The protocol.
    pub protocol: Protocol,
    /// The Service that the client calls.
    pub service: Option<Translation>,
    /// Whether the client is on this node.
    pub is_first: bool,
    /// Whether this node is the last of the cluster on the way.
    pub is_last: bool,
}

/// A Service's address, and where a node may send calls to it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Translation {
    /// The address.
    pub called: SocketAddr,
    /// Its backends, unless there are too many to send.
    pub backends: Vec<SocketAddr>,
}

/// What a connection meets, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[allow(missing_docs, reason = "the manual describes them")]
pub enum Stage {
    LookUp,
    Service,
    EgressPolicy,
    Route,
    Firewall,
    Path,
    Agent,
    IngressPolicy,
    Listener,
}

/// How it fares there, from worst to best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    /// It ends.
    Fail,
    /// That could not be seen.
    Unknown,
    /// It goes on.
    Pass,
}

/// One stage on one node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Step {
    /// `None` for an end outside the cluster.
    pub node: Option<String>,
    /// The stage.
    pub stage: Stage,
    /// How the connection fares.
    pub outcome: Outcome,
    /// Whether packets have shown that. If not, it was worked out from objects, routes or rules.
    pub observed: bool,
    /// Why.
    pub detail: String,
    /// What would let it through.
    pub cure: Option<String>,
}

impl Step {
    /// One that was worked out.
    pub fn new(stage: Stage, outcome: Outcome, detail: impl Into<String>) -> Self {
        Self { node: None, stage, outcome, observed: false, detail: detail.into(), cure: None }
    }

    /// The same, shown by packets.
    pub fn observed(self) -> Self {
        Self { observed: true, ..self }
    }

    /// The same, with a cure.
    pub fn cured_by(self, cure: impl Into<String>) -> Self {
        Self { cure: Some(cure.into()), ..self }
    }
}

/// All the connections from one address to one port of another, as policy sees them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Ends {
    /// The client.
    pub from: IpAddr,
    /// The server, after any translation.
    pub to: IpAddr,
    /// `None` for one that has no ports.
    pub protocol: Option<Protocol>,
    /// The server's port.
    pub port: Option<u16>,
}

/// One line of a node's report of its flows.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum News {
    /// From now on it misses nothing without saying so.
    Watching,
    /// A connection has passed this node.
    Passed(Passed),
    /// Policy has denied one there.
    Denied(Denied),
    /// It had to leave some out, for this reason.
    Gap(String),
}

/// A connection that a node's rules have let pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Passed {
    /// Its ends.
    pub ends: Ends,
    /// What the client called, if this node has translated that.
    pub called: Option<SocketAddr>,
    /// Whether no other node's policy has a say after this one's.
    pub is_last: bool,
    /// Whether it is older than the watch.
    pub was_open: bool,
}

/// A connection that a node's policy has denied.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Denied {
    /// Its ends.
    pub ends: Ends,
    /// Whether it was only reported, and passed.
    pub audit: bool,
    /// What has denied it.
    pub decider: Decider,
}

/// The part of a policy that decides.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Decider {
    /// `egress` or `ingress`.
    pub direction: Option<String>,
    /// The tier.
    pub tier: Option<Tier>,
    /// The policy, or those that isolate the pod.
    pub policy: Option<String>,
    /// The rule, by its place in the spec.
    pub rule: Option<String>,
}
