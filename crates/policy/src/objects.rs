//! Pods and namespaces, cut down to what policy needs.

use std::fmt;
use std::net::IpAddr;

use serde::Deserialize;

use crate::labels::Labels;
use crate::port::PortName;
use crate::{Policy, Protocol};

/// The label that the API server puts on every namespace.
const NAME_LABEL: &str = "kubernetes.io/metadata.name";

/// The kinds of object that matter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs, reason = "they are Kubernetes' own")]
pub enum Kind {
    Namespace,
    Policy,
    Pod,
}

/// An object of one of those kinds.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "they are Kubernetes' own")]
pub enum Object {
    Namespace(Namespace),
    Policy(Policy),
    Pod(Pod),
}

impl Object {
    /// Its metadata.
    pub fn meta(&self) -> &Meta {
        match self {
            Self::Namespace(Namespace { meta }) | Self::Policy(Policy { meta, .. }) | Self::Pod(Pod { meta, .. }) => {
                meta
            }
        }
    }

    /// Its kind.
    pub fn kind(&self) -> Kind {
        match self {
            Self::Namespace(_) => Kind::Namespace,
            Self::Policy(_) => Kind::Policy,
            Self::Pod(_) => Kind::Pod,
        }
    }
}

/// An object's `metadata`. A new version alone does not make it differ. It prints as `NAMESPACE/NAME`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[allow(missing_docs, reason = "the fields are Kubernetes' own")]
pub struct Meta {
    pub name: Box<str>,
    pub namespace: Box<str>,
    pub uid: Box<str>,
    pub resource_version: Box<str>,
    pub(crate) labels: Labels,
    creation_timestamp: Option<Box<str>>,
    deletion_timestamp: Option<Box<str>>,
    annotations: Option<Annotations>,
}

#[derive(Clone, Debug, Deserialize)]
struct Annotations {
    /// On the API's copy of a static pod: the UID by which the kubelet knows it.
    #[serde(rename = "kubernetes.io/config.mirror")]
    mirror: Option<Box<str>>,
}

impl Meta {
    /// Of two pods that list one address, the greater has it: the other may be on its way out.
    pub(crate) fn precedence(&self) -> (bool, &Option<Box<str>>, &str, &str) {
        (self.deletion_timestamp.is_none(), &self.creation_timestamp, &self.namespace, &self.name)
    }
}

impl PartialEq for Meta {
    fn eq(&self, other: &Self) -> bool {
        (&self.uid, &self.labels) == (&other.uid, &other.labels) && self.precedence() == other.precedence()
    }
}

impl Eq for Meta {}

impl fmt::Display for Meta {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace.escape_debug(), self.name.escape_debug())
    }
}

/// A Namespace.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct Namespace {
    /// Its name and labels.
    #[serde(rename = "metadata")]
    pub meta: Meta,
}

impl Namespace {
    /// As the API server would store one that is given only this.
    pub(crate) fn completed(name: &str, meta: Meta) -> Self {
        Self {
            meta: Meta { name: name.into(), namespace: "".into(), labels: meta.labels.with(NAME_LABEL, name), ..meta },
        }
    }
}

/// A Pod.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(from = "Document")]
pub struct Pod {
    /// Its name and labels.
    pub meta: Meta,
    /// Its own addresses. It has none before it has started, after it has finished, or on the host's network.
    pub addresses: Box<[IpAddr]>,
    pub(crate) node_addresses: Box<[IpAddr]>,
    pub(crate) is_on_host_network: bool,
    pub(crate) has_finished: bool,
    ports: Box<[(PortName, u16)]>,
}

impl Pod {
    /// Whether policies can select it.
    pub fn is_policed(&self) -> bool {
        !self.is_on_host_network && !self.has_finished
    }

    /// Whether a runtime means this pod by that UID.
    pub(crate) fn answers_to(&self, uid: &str) -> bool {
        *self.meta.uid == *uid || self.meta.annotations.as_ref().is_some_and(|it| it.mirror.as_deref() == Some(uid))
    }

    pub(crate) fn port(&self, name: &PortName) -> Option<u16> {
        self.ports.iter().find(|(own, _)| own == name).map(|(_, number)| *number)
    }
}

#[derive(Deserialize)]
struct Document {
    metadata: Meta,
    spec: Option<Spec>,
    status: Option<Status>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    host_network: Option<bool>,
    containers: Option<Vec<Container>>,
    init_containers: Option<Vec<Container>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Container {
    ports: Option<Vec<ContainerPort>>,
    restart_policy: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ContainerPort {
    name: Option<Box<str>>,
    container_port: u16,
    protocol: Option<Protocol>,
}

#[derive(Default, Deserialize)]
struct Status {
    phase: Option<String>,
    #[serde(rename = "podIP")]
    pod_ip: Option<String>,
    #[serde(rename = "podIPs")]
    pod_ips: Option<Vec<Address>>,
    #[serde(rename = "hostIP")]
    host_ip: Option<String>,
    #[serde(rename = "hostIPs")]
    host_ips: Option<Vec<Address>>,
}

#[derive(Deserialize)]
struct Address {
    ip: Option<String>,
}

fn addresses(list: Option<Vec<Address>>, first: Option<String>) -> Box<[IpAddr]> {
    let texts = list.filter(|list| !list.is_empty()).unwrap_or_else(|| vec![Address { ip: first }]);
    texts.into_iter().filter_map(|address| address.ip?.parse().ok()).collect()
}

impl From<Document> for Pod {
    fn from(Document { metadata, spec, status }: Document) -> Self {
        let (spec, status) = (spec.unwrap_or_default(), status.unwrap_or_default());
        let is_on_host_network = spec.host_network == Some(true);
        let has_finished = matches!(status.phase.as_deref(), Some("Succeeded" | "Failed"));
        let sidecars =
            spec.init_containers.into_iter().flatten().filter(|it| it.restart_policy.as_deref() == Some("Always"));
        let ports =
            spec.containers.into_iter().flatten().chain(sidecars).flat_map(|container| container.ports).flatten();
        let named = |it: ContainerPort| {
            Some((PortName { protocol: it.protocol.unwrap_or_default(), name: it.name? }, it.container_port))
        };
        let (own, nodes) = (addresses(status.pod_ips, status.pod_ip), addresses(status.host_ips, status.host_ip));
        Self {
            meta: metadata,
            node_addresses: if is_on_host_network && nodes.is_empty() { own.clone() } else { nodes },
            addresses: if is_on_host_network || has_finished { Box::default() } else { own },
            is_on_host_network,
            has_finished,
            ports: ports.filter_map(named).collect(),
        }
    }
}
