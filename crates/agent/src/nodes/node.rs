//! The part of a Node that matters to the network.

use std::net::IpAddr;

use address::IpFamily;
use cluster::{Meta, Subject};
use ipnet::IpNet;
use policy::Labels;
use serde::{Deserialize, Serialize};

use crate::nodes::annotation::is_host_address;
use crate::nodes::flannel::{self, Lease, TakeOver};
use crate::{Backend, NodeAnnotation};

/// The collection of Nodes.
pub const NODES: &str = "/api/v1/nodes";
pub const NETWORK_UNAVAILABLE: &str = "NetworkUnavailable";
const AUTOSCALER_TAINT: &str = "ToBeDeletedByClusterAutoscaler";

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
    #[serde(rename = "advert")]
    pub annotation: Option<Result<NodeAnnotation, String>>,
    /// Whether `NetworkUnavailable` is false and not by flannel's word, or is a cloud route controller's to set.
    pub is_condition_settled: bool,
    /// Its first ExternalIP of each family.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub external_addresses: Vec<IpAddr>,
    /// Whether it has the condition `Ready`, and that is not true.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_not_ready: bool,
    /// Whether that is because its runtime has no CNI config.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub lacks_cni_config: bool,
    /// What flannel's annotations say, or why podwire cannot act on that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub flannel: Option<Box<Result<Lease, String>>>,
    /// Its label [`flannel::LABEL`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub take_over: Option<TakeOver>,
    /// Its labels. This and the next are only for policy, which never goes by what is saved.
    #[serde(skip)]
    pub labels: Labels,
    /// Those of its addresses that are not listed above.
    #[serde(skip)]
    pub other_addresses: Vec<IpAddr>,
    /// Whether it is being deleted, or the autoscaler is about to.
    #[serde(skip)]
    pub is_leaving: bool,
}

impl Node {
    pub(crate) fn subject(&self) -> Subject {
        Subject::node(&self.name, &self.uid)
    }

    pub(crate) fn for_policy(&self) -> policy::Node {
        let addresses = [&self.addresses, &self.external_addresses, &self.other_addresses].map(Vec::as_slice).concat();
        policy::Node::new(self.labels.clone(), &addresses, &self.ranges)
    }

    /// Its annotation, if it has a sound one.
    pub fn published(&self) -> Option<&NodeAnnotation> {
        self.annotation.as_ref()?.as_ref().ok()
    }

    /// Its annotation. Until it has one, we expect an agent like our own on its InternalIP, so that it can be reached the
    /// moment that agent starts. Its subnet is not known yet, and we go by ours.
    pub(crate) fn annotation_or_assumed(&self, backend: Backend) -> NodeAnnotation {
        self.published().cloned().unwrap_or_else(|| {
            let addresses = self.addresses.iter().map(|address| IpNet::new_assert(*address, 0));
            NodeAnnotation::new(backend, String::new(), addresses.collect(), 0)
        })
    }

    /// The addresses at which other nodes are to reach it.
    pub(crate) fn published_addresses(&self) -> Vec<IpAddr> {
        match (self.published(), self.flannel_lease()) {
            (Some(annotation), _) => annotation.addresses.iter().map(IpNet::addr).collect(),
            (None, Some(lease)) => lease.addresses().collect(),
            (None, None) => self.addresses.clone(),
        }
    }

    /// Those, and the ones at which it meets flannel's nodes.
    pub(crate) fn claimed_addresses(&self) -> Vec<IpAddr> {
        let mut addresses = self.published_addresses();
        let more = self.active_lease().into_iter().flat_map(Lease::addresses).filter(|it| !addresses.contains(it));
        addresses.extend(Vec::from_iter(more));
        addresses
    }

    /// An address that the Node lists and that is not on its uplink, as one behind address translation has.
    pub(crate) fn public_address(&self) -> Option<IpAddr> {
        let endpoint = self.published()?.endpoint()?;
        let mut listed = self.external_addresses.iter().chain(&self.addresses).copied();
        listed.find(|address| address.is_ipv4() == endpoint.is_ipv4() && *address != endpoint)
    }

    pub(crate) fn range(&self, family: IpFamily) -> Option<IpNet> {
        self.ranges.iter().copied().find(|range| IpFamily::of(range.addr()) == family)
    }
}

#[derive(Deserialize)]
struct Document {
    metadata: Meta<Annotations>,
    #[serde(default)]
    spec: Spec,
    #[serde(default)]
    status: Status,
}

#[derive(Default, Deserialize)]
struct Annotations {
    #[serde(rename = "podwire/network")]
    annotation: Option<String>,
    #[serde(flatten)]
    flannel: flannel::Annotations,
}

#[derive(Default, Deserialize)]
struct Spec {
    #[serde(default, rename = "podCIDRs")]
    pod_cidrs: Vec<String>,
    #[serde(default)]
    taints: Vec<Taint>,
}

#[derive(Deserialize)]
struct Taint {
    key: String,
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
    reason: String,
    message: String,
}

/// A Node as the API server sends it. It is converted as soon as it is decoded, so that a list of them is small.
#[derive(Deserialize)]
#[serde(from = "Document")]
pub struct ApiNode(pub Node);

impl From<Document> for ApiNode {
    fn from(Document { metadata, spec, status }: Document) -> Self {
        let first = |kind: &str, family| {
            let listed = status.addresses.iter().filter(|it| it.r#type == kind);
            listed
                .filter_map(|it| it.address.parse().ok())
                .find(|it| IpFamily::of(*it) == family && is_host_address(*it))
        };
        let listed = |kind| IpFamily::ALL.into_iter().filter_map(|family| first(kind, family)).collect();
        let not_ready = status.conditions.iter().find(|it| it.r#type == "Ready" && it.status != "True");
        let is_settled = |it: &Condition| {
            it.status == "False" && it.reason != "FlannelIsUp" || it.message.starts_with("RouteController")
        };
        let (addresses, external_addresses): (Vec<_>, Vec<_>) = (listed("InternalIP"), listed("ExternalIP"));
        let all = status.addresses.iter().filter_map(|it| it.address.parse().ok());
        Self(Node {
            other_addresses: all.filter(|it| !addresses.contains(it) && !external_addresses.contains(it)).collect(),
            is_leaving: metadata.deletion_timestamp.is_some()
                || spec.taints.iter().any(|it| it.key == AUTOSCALER_TAINT),
            name: metadata.name,
            uid: metadata.uid,
            created: metadata.creation_timestamp,
            ranges: spec.pod_cidrs.iter().filter_map(|text| text.parse().ok()).map(|net: IpNet| net.trunc()).collect(),
            addresses,
            external_addresses,
            is_not_ready: not_ready.is_some(),
            lacks_cni_config: not_ready.is_some_and(|it| it.message.contains("NetworkPluginNotReady")),
            flannel: metadata.annotations.flannel.lease().map(Box::new),
            take_over: metadata
                .labels
                .get(flannel::LABEL)
                .and_then(|it| serde_json::from_value(it.as_str().into()).ok()),
            labels: metadata.labels.into_iter().collect(),
            annotation: metadata.annotations.annotation.map(|text| NodeAnnotation::parse(&text)),
            is_condition_settled: status.conditions.iter().any(|it| it.r#type == NETWORK_UNAVAILABLE && is_settled(it)),
        })
    }
}
