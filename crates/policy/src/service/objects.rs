//! Services and EndpointSlices, cut down to what decides where a connection goes.
//!
//! Addresses stay text until they are used, since an object that cannot be decoded would count as absent.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use address::IpFamily;
use serde::{Deserialize, Deserializer};

use crate::port::PortName;
use crate::{Meta, Pod, Port, Protocol};

const SERVICE_LABEL: &str = "kubernetes.io/service-name";
const MANAGER_LABEL: &str = "endpointslice.kubernetes.io/managed-by";
const SLICE_CONTROLLER: &str = "endpointslice-controller.k8s.io";

/// A Service. It prints as `svc/NAMESPACE/NAME`.
#[derive(Clone, Debug, Deserialize)]
pub struct Service {
    #[serde(rename = "metadata")]
    pub(super) meta: Meta,
    #[serde(default, deserialize_with = "nullable")]
    pub(super) spec: Spec,
    #[serde(default, deserialize_with = "nullable")]
    status: Status,
    /// No controller has made slices for it yet, so its selector says what they will hold.
    #[serde(skip)]
    pub(super) goes_by_selector: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    #[serde(deserialize_with = "nullable")]
    pub ports: Vec<ServicePort>,
    #[serde(deserialize_with = "nullable")]
    pub selector: BTreeMap<String, String>,
    #[serde(rename = "type")]
    kind: Option<String>,
    external_name: Option<String>,
    #[serde(rename = "clusterIP")]
    cluster_ip: Option<String>,
    #[serde(rename = "clusterIPs", deserialize_with = "nullable")]
    cluster_ips: Vec<String>,
    #[serde(rename = "externalIPs", deserialize_with = "nullable")]
    external_ips: Vec<String>,
    #[serde(deserialize_with = "nullable")]
    ip_families: Vec<IpFamily>,
    pub internal_traffic_policy: Option<TrafficPolicy>,
    pub external_traffic_policy: Option<TrafficPolicy>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub enum TrafficPolicy {
    Cluster,
    Local,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ServicePort {
    #[serde(default, deserialize_with = "nullable")]
    name: String,
    #[serde(default, deserialize_with = "nullable")]
    protocol: Protocol,
    port: u16,
    target_port: Option<TargetPort>,
    node_port: Option<u16>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(untagged, expecting = "a targetPort is a number from 1 to 65535, or a name")]
enum TargetPort {
    Number(u16),
    Name(Box<str>),
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    #[serde(default, deserialize_with = "nullable")]
    load_balancer: LoadBalancer,
}

#[derive(Clone, Debug, Default, Deserialize)]
struct LoadBalancer {
    #[serde(default, deserialize_with = "nullable")]
    ingress: Vec<LoadBalancerAddress>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct LoadBalancerAddress {
    ip: Option<String>,
    ip_mode: Option<String>,
}

/// An EndpointSlice.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct EndpointSlice {
    #[serde(rename = "metadata")]
    pub(super) meta: Meta,
    address_type: AddressType,
    #[serde(default, deserialize_with = "nullable")]
    pub(super) endpoints: Vec<Endpoint>,
    #[serde(default, deserialize_with = "nullable")]
    ports: Vec<SlicePort>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
enum AddressType {
    IPv4,
    IPv6,
    #[serde(rename = "FQDN")]
    Fqdn,
}

#[derive(Clone, Debug, Deserialize)]
struct SlicePort {
    #[serde(default, deserialize_with = "nullable")]
    name: String,
    #[serde(default, deserialize_with = "nullable")]
    protocol: Protocol,
    /// The API server does not check its range.
    port: Option<i32>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Endpoint {
    pub addresses: Vec<String>,
    #[serde(flatten)]
    pub state: services::Endpoint,
    pub target_ref: Option<TargetRef>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct TargetRef {
    pub namespace: Option<String>,
    pub name: Option<String>,
}

/// Go reads `null` as the empty value, and templates often leave one.
fn nullable<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(input: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(input)?.unwrap_or_default())
}

fn is_address(text: &str, address: IpAddr) -> bool {
    text.parse() == Ok(address)
}

impl fmt::Display for Service {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "svc/{}", self.meta)
    }
}

impl Service {
    fn cluster_ip_texts(&self) -> impl Iterator<Item = &String> {
        self.spec.cluster_ip.iter().chain(&self.spec.cluster_ips).filter(|text| !text.is_empty())
    }

    pub(super) fn cluster_ips(&self) -> impl Iterator<Item = IpAddr> {
        self.cluster_ip_texts().filter_map(|text| text.parse().ok())
    }

    pub(super) fn is_headless(&self) -> bool {
        self.cluster_ip_texts().any(|text| text == "None")
    }

    pub(super) fn external_name(&self) -> Option<&str> {
        let is_alias = self.spec.kind.as_deref() == Some("ExternalName");
        is_alias.then(|| self.spec.external_name.as_deref().unwrap_or_default())
    }

    /// The primary one comes first. A Service in a file may name none.
    pub(super) fn families(&self) -> Vec<IpFamily> {
        self.cluster_ips().map(IpFamily::of).chain(self.spec.ip_families.iter().copied()).collect()
    }

    pub(super) fn has_cluster_ip(&self, address: IpAddr) -> bool {
        self.cluster_ip_texts().any(|text| is_address(text, address))
    }

    /// Whether it is one of its `externalIPs`, or its load balancer's. kube-proxy serves those only with a cluster IP.
    pub(super) fn has_external_ip(&self, address: IpAddr) -> bool {
        let is_listed =
            self.spec.external_ips.iter().any(|text| is_address(text, address)) || self.balancer_at(address).is_some();
        is_listed && !self.is_headless() && self.external_name().is_none()
    }

    /// Whether packets to this address go to the load balancer itself, and are not translated on the client's node.
    pub(super) fn is_proxied_at(&self, address: IpAddr) -> bool {
        self.balancer_at(address).is_some_and(|it| it.ip_mode.as_deref() == Some("Proxy"))
    }

    fn balancer_at(&self, address: IpAddr) -> Option<&LoadBalancerAddress> {
        self.status.load_balancer.ingress.iter().find(|it| it.ip.as_ref().is_some_and(|ip| is_address(ip, address)))
    }

    pub(super) fn port(&self, port: Port) -> Option<&ServicePort> {
        self.spec.ports.iter().find(|it| it.port() == port)
    }

    pub(super) fn has_node_port(&self, port: Port) -> bool {
        self.spec.ports.iter().any(|it| it.protocol == port.protocol && it.node_port == Some(port.number))
    }

    pub(super) fn selects(&self, pod: &Pod) -> bool {
        self.spec.selector.iter().all(|(key, value)| pod.meta.labels.get(key) == Some(value))
    }

    /// Takes over what the cluster has assigned, and `kubectl apply` would leave.
    pub(super) fn inherit(&mut self, old: Self) {
        if self.cluster_ip_texts().next().is_none() {
            self.spec.cluster_ip = old.spec.cluster_ip;
        }
        if self.spec.cluster_ips.is_empty() && self.spec.cluster_ip.as_ref() == old.spec.cluster_ips.first() {
            self.spec.cluster_ips = old.spec.cluster_ips;
        }
        if self.status.load_balancer.ingress.is_empty() {
            self.status = old.status;
        }
        for port in self.spec.ports.iter_mut().filter(|port| port.node_port.is_none()) {
            port.node_port = old.spec.ports.iter().find(|it| it.port() == port.port()).and_then(|it| it.node_port);
        }
    }
}

impl ServicePort {
    pub fn port(&self) -> Port {
        Port { protocol: self.protocol, number: self.port }
    }

    /// `None` if the target is a name that the pod does not have.
    pub fn target_on(&self, pod: &Pod) -> Option<Port> {
        let number = match &self.target_port {
            None | Some(TargetPort::Number(0)) => self.port,
            Some(TargetPort::Number(number)) => *number,
            Some(TargetPort::Name(name)) => pod.port(&PortName { protocol: self.protocol, name: name.clone() })?,
        };
        Some(Port { protocol: self.protocol, number })
    }
}

impl EndpointSlice {
    pub(crate) fn service_name(&self) -> Option<&str> {
        self.meta.labels.get(SERVICE_LABEL)
    }

    pub(super) fn belongs_to(&self, service: &Service) -> bool {
        self.meta.namespace == service.meta.namespace && self.service_name() == Some(&service.meta.name)
    }

    /// Whether Kubernetes made it from its Service's selector.
    pub(super) fn follows_selector(&self) -> bool {
        self.meta.labels.get(MANAGER_LABEL) == Some(SLICE_CONTROLLER)
    }

    /// `None` for a slice of host names, which kube-proxy skips.
    pub(super) fn family(&self) -> Option<IpFamily> {
        match self.address_type {
            AddressType::IPv4 => Some(IpFamily::V4),
            AddressType::IPv6 => Some(IpFamily::V6),
            AddressType::Fqdn => None,
        }
    }

    /// Ports are joined by name and protocol, and never by number.
    pub(super) fn target_of(&self, port: &ServicePort) -> Option<Port> {
        let own = self.ports.iter().find(|it| it.name == port.name && it.protocol == port.protocol)?;
        Some(Port { protocol: port.protocol, number: own.port?.try_into().ok()? })
    }
}
