//! The Services that every node is to call.

use std::net::SocketAddr;

use agent::Node;
use cluster::{Api, Collection};
use policy::{Passes, Port, Protocol};
use serde_json::Value;

use super::Folded;
use crate::{Result, Severity};

const DNS_PORT: u16 = 53;

pub struct Targets {
    pub services: Vec<SocketAddr>,
    pub resolvers: Vec<SocketAddr>,
}

impl Targets {
    pub async fn find(api: &Api) -> Result<Self> {
        let of = |namespace| Collection::new(api, "/api/v1/services").in_namespace(namespace);
        let (kubernetes, system) = (of("default").select("metadata.name=kubernetes".into()), of("kube-system"));
        let (kubernetes, system): (Vec<Value>, Vec<Value>) = tokio::try_join!(kubernetes.list(), system.list())?;
        let is_dns =
            |it: &&Value| it["metadata"]["name"] == "kube-dns" || it["metadata"]["labels"]["k8s-app"] == "kube-dns";
        let resolvers = system.iter().filter(is_dns).flat_map(|service| addresses(service, DNS_PORT)).collect();
        Ok(Self { services: kubernetes.iter().flat_map(|service| addresses(service, 443)).collect(), resolvers })
    }

    /// Takes back what is said of DNS where something else explains it.
    pub async fn review(&self, api: &Api, nodes: &[Node], findings: &mut Vec<Folded>) {
        if self.resolvers.is_empty() {
            let message = "no Service in kube-system is named or labelled kube-dns, so DNS was not checked";
            findings.push(Folded::of_cluster("dns", Severity::Warning, message));
        }
        let is_failure = |it: &Folded| it.check == "dns" && it.severity == Severity::Fault;
        if findings.iter().any(is_failure) && self.are_closed_to(api, nodes).await == Some(true) {
            findings.retain(|finding| !is_failure(finding));
            let message = "policy lets no queries of nodes reach the cluster's DNS, so it was not checked";
            findings.push(Folded::of_cluster("dns", Severity::Warning, message));
        }
    }

    /// Whether policy drops a node's queries, which says nothing of pods'.
    async fn are_closed_to(&self, api: &Api, nodes: &[Node]) -> Option<bool> {
        let (cluster, services) = tokio::try_join!(agent::cluster_of(api, None), agent::services_of(api)).ok()?;
        let (resolver, port) = (self.resolvers.first()?.ip(), Port { protocol: Protocol::Udp, number: DNS_PORT });
        let frontend = services.find(&cluster.world, &resolver.to_string(), port).ok()??;
        let mut addresses = nodes.iter().flat_map(|node| &node.addresses);
        Some(addresses.any(|address| {
            let judged =
                cluster.world.party(&address.to_string()).and_then(|it| cluster.explain_service(&it, &frontend));
            judged.is_ok_and(|it| it.worst.passes == Passes::No)
        }))
    }
}

/// Its cluster IPs, if it has this port.
fn addresses(service: &Value, port: u16) -> Vec<SocketAddr> {
    let list = |key: &str| service["spec"][key].as_array().into_iter().flatten();
    let has_port = list("ports").any(|it| it["port"] == port);
    let ips = list("clusterIPs").filter(|_| has_port).filter_map(|ip| ip.as_str()?.parse().ok());
    ips.map(|ip| SocketAddr::new(ip, port)).collect()
}
