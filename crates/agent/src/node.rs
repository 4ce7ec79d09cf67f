//! The part of a Node that matters to the network.

use std::net::IpAddr;

use address::IpFamily;
use cluster::{Meta, Object, Subject};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::advert::is_host_address;
use crate::{Advert, Backend};

pub const NODES: &str = "/api/v1/nodes";
pub const NETWORK_UNAVAILABLE: &str = "NetworkUnavailable";

/// A node of the cluster. Its heartbeats change nothing here. It is part of the saved state.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Node {
    /// Its name.
    pub name: String,
    /// Its UID.
    pub uid: String,
    /// When it was created, in a form that sorts.
    pub created: String,
    /// Its pods' ranges.
    pub ranges: Vec<IpNet>,
    /// Its first InternalIP of each family, IPv4 first.
    pub addresses: Vec<IpAddr>,
    /// What its agent has published, or what is wrong with that.
    pub advert: Option<Result<Advert, String>>,
    /// Whether `NetworkUnavailable` is false, or is a cloud route controller's to set.
    pub is_condition_settled: bool,
}

impl Node {
    pub(crate) fn subject(&self) -> Subject {
        Subject::node(&self.name, &self.uid)
    }

    pub(crate) fn published(&self) -> Option<&Advert> {
        self.advert.as_ref()?.as_ref().ok()
    }

    /// Its advert. Until it has one, we expect an agent like our own on its InternalIP, so that it can be reached the
    /// moment that agent starts. Its subnet is not known yet, and we go by ours.
    pub(crate) fn advert_or_assumed(&self, backend: Backend) -> Advert {
        self.published().cloned().unwrap_or_else(|| {
            let addresses = self.addresses.iter().map(|address| IpNet::new_assert(*address, 0));
            Advert::new(backend, String::new(), addresses.collect(), 0)
        })
    }

    /// The addresses at which other nodes are to reach it.
    pub(crate) fn underlay(&self) -> Vec<IpAddr> {
        self.published().map_or_else(|| self.addresses.clone(), |it| it.addresses.iter().map(IpNet::addr).collect())
    }

    pub(crate) fn range(&self, family: IpFamily) -> Option<IpNet> {
        self.ranges.iter().copied().find(|range| IpFamily::of(range.addr()) == family)
    }
}

/// A Node as the API server sends it.
#[derive(Deserialize)]
pub struct Document {
    metadata: Meta<Annotations>,
    #[serde(default)]
    spec: Spec,
    #[serde(default)]
    status: Status,
}

#[derive(Default, Deserialize)]
struct Annotations {
    #[serde(rename = "podwire/network")]
    advert: Option<String>,
}

#[derive(Default, Deserialize)]
struct Spec {
    #[serde(default, rename = "podCIDRs")]
    pod_cidrs: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    addresses: Vec<Address>,
    conditions: Vec<Condition>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Address {
    r#type: String,
    address: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Condition {
    r#type: String,
    status: String,
    message: String,
}

/// Converted as soon as it is decoded, so that a list of them is small.
#[derive(Deserialize)]
#[serde(from = "Document")]
pub struct Versioned {
    pub node: Node,
    version: String,
}

impl Object for Versioned {
    fn version(&self) -> &str {
        &self.version
    }
}

impl From<Document> for Versioned {
    fn from(Document { metadata, spec, status }: Document) -> Self {
        let internal = |family| {
            let listed = status.addresses.iter().filter(|it| it.r#type == "InternalIP");
            listed
                .filter_map(|it| it.address.parse().ok())
                .find(|it| IpFamily::of(*it) == family && is_host_address(*it))
        };
        let is_settled = |it: &Condition| it.status == "False" || it.message.starts_with("RouteController");
        let node = Node {
            name: metadata.name,
            uid: metadata.uid,
            created: metadata.creation_timestamp,
            ranges: spec.pod_cidrs.iter().filter_map(|text| text.parse().ok()).map(|net: IpNet| net.trunc()).collect(),
            addresses: IpFamily::ALL.into_iter().filter_map(internal).collect(),
            advert: metadata.annotations.advert.map(|text| Advert::parse(&text)),
            is_condition_settled: status.conditions.iter().any(|it| it.r#type == NETWORK_UNAVAILABLE && is_settled(it)),
        };
        Self { node, version: metadata.resource_version }
    }
}
