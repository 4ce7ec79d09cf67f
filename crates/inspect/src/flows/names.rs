//! Whose each address is, and what policy says, kept current while flows are watched.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};

use address::NodeRange;
use agent::Node;
use cluster::{Api, Change, Collection, Labels};
use ipnet::IpNet;
use policy::{Cluster, Explanation, Kind, Namespace, Object, Policy, Port, SharedPod};
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;
use tokio::sync::mpsc::Receiver;

use crate::Result;
use crate::protocol::Ends;

/// A pod, as a report names it.
#[derive(Clone, Debug)]
pub struct Named {
    /// `NAMESPACE/NAME`.
    pub pod: String,
    /// `KIND/NAME` of what has made it, or of itself.
    pub workload: String,
    /// Its labels.
    pub labels: Labels,
    /// Its node.
    pub node: Option<String>,
}

/// What has an address.
pub enum Owner<'a> {
    Pod(&'a Named),
    /// The address' next holder may not have been published yet.
    FormerPod(&'a Named),
    UnknownPod,
    Node(&'a str),
    Outside,
}

#[derive(Deserialize)]
#[serde(try_from = "Box<RawValue>")]
struct Pod(SharedPod, Named);

pub struct Names {
    cluster: Cluster,
    /// Each with whether it still has the address. A short-lived pod is gone before its flows are shown.
    pods: HashMap<IpAddr, (Named, bool)>,
    nodes: HashMap<IpAddr, String>,
    ranges: Vec<IpNet>,
    /// By address and port. A node port has no address.
    services: HashMap<(Option<IpAddr>, u16), String>,
    pod_changes: Receiver<Change<Pod>>,
    policy_changes: Receiver<Change<Policy>>,
    namespace_changes: Receiver<Change<Namespace>>,
    service_changes: Receiver<Change<Value>>,
}

impl TryFrom<Box<RawValue>> for Pod {
    type Error = serde_json::Error;

    fn try_from(document: Box<RawValue>) -> serde_json::Result<Self> {
        #[derive(Deserialize)]
        struct Document {
            metadata: Metadata,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Metadata {
            #[serde(default)]
            labels: Labels,
            #[serde(default)]
            owner_references: Vec<Value>,
        }
        let pod: SharedPod = serde_json::from_str(document.get())?;
        let Metadata { labels, owner_references } = serde_json::from_str::<Document>(document.get())?.metadata;
        let owner = owner_references.iter().find(|owner| owner["controller"] == true);
        let owner = owner.and_then(|owner| Some((owner["kind"].as_str()?, owner["name"].as_str()?)));
        let (workload, node) = (workload(&pod.meta.name, owner, &labels), Some(pod.node.to_string()));
        Ok(Self(pod.clone(), Named { pod: pod.meta.to_string(), workload, labels, node }))
    }
}

/// Names show what has made a ReplicaSet or a Job, so that those need not be read.
fn workload(pod: &str, owner: Option<(&str, &str)>, labels: &Labels) -> String {
    let Some((kind, name)) = owner.filter(|(kind, _)| *kind != "Node") else { return format!("Pod/{pod}") };
    let workload = match (kind, name.rsplit_once('-')) {
        ("ReplicaSet", Some((parent, hash))) if labels.get("pod-template-hash").is_some_and(|it| it == hash) => {
            format!("Deployment/{parent}")
        }
        ("Job", Some((parent, minutes))) if minutes.len() == 8 && minutes.parse::<u32>().is_ok() => {
            format!("CronJob/{parent}")
        }
        _ => format!("{kind}/{name}"),
    };
    crate::printable(&workload)
}

fn objects<T>(change: Change<T>) -> (Vec<T>, bool) {
    match change {
        Change::Listed(all) => (all, true),
        Change::Applied(one) => (vec![one], true),
        Change::Deleted(one) => (vec![one], false),
    }
}

impl Names {
    pub async fn follow(api: &Api, nodes: &[Node]) -> Result<Self> {
        let mut addresses = HashMap::new();
        for node in nodes {
            let reserved =
                node.ranges.iter().flat_map(|range| [NodeRange(*range).tunnel(), NodeRange(*range).gateway()]);
            let published = node.published().into_iter().flat_map(|it| it.addresses.iter().map(IpNet::addr));
            let listed = node.addresses.iter().chain(&node.other_addresses).copied();
            addresses.extend(listed.chain(published).chain(reserved).map(|address| (address, node.name.clone())));
        }
        let mut names = Self {
            cluster: agent::cluster_of(api, None).await?,
            pods: HashMap::new(),
            nodes: addresses,
            ranges: IpNet::aggregate(&nodes.iter().flat_map(|node| node.ranges.clone()).collect()),
            services: HashMap::new(),
            pod_changes: Collection::new(api, "/api/v1/pods").follow(),
            policy_changes: Collection::new(api, "/apis/networking.k8s.io/v1/networkpolicies").follow(),
            namespace_changes: Collection::new(api, "/api/v1/namespaces").follow(),
            service_changes: Collection::new(api, "/api/v1/services").follow(),
        };
        let (pods, services) = tokio::join!(names.pod_changes.recv(), names.service_changes.recv());
        pods.into_iter().for_each(|change| names.apply_pods(change));
        services.into_iter().for_each(|change| names.apply_services(change));
        Ok(names)
    }

    /// Waits for one change. It may be cancelled at any time.
    pub async fn receive(&mut self) {
        tokio::select! {
            Some(change) = self.pod_changes.recv() => self.apply_pods(change),
            Some(change) = self.service_changes.recv() => self.apply_services(change),
            Some(change) = self.namespace_changes.recv() => self.apply(change.map(Object::from)),
            Some(change) = self.policy_changes.recv() => {
                if let Change::Listed(_) = change {
                    let known = Vec::from_iter(self.cluster.world.policies().map(|policy| policy.meta.clone()));
                    known.iter().for_each(|meta| self.cluster.world.remove(Kind::Policy, meta));
                }
                self.apply(change.map(Object::from));
            }
        }
    }

    fn apply(&mut self, change: Change<Object>) {
        let (objects, exist) = objects(change);
        for object in objects {
            if exist { self.cluster.world.put(object) } else { self.cluster.world.remove(object.kind(), object.meta()) }
        }
    }

    fn apply_pods(&mut self, change: Change<Pod>) {
        let (pods, exist) = objects(change);
        for Pod(pod, named) in pods {
            if exist && pod.is_policed() {
                self.pods.extend(pod.addresses.iter().map(|address| (*address, (named.clone(), true))));
            } else {
                // A finished pod lists no address, so the one that it had is looked up.
                for address in self.cluster.world.party(&named.pod).iter().flat_map(|party| party.addresses()) {
                    self.pods.entry(*address).and_modify(|(holder, is_there)| *is_there &= holder.pod != named.pod);
                }
            }
            self.apply(if exist { Change::Applied(Object::Pod(pod)) } else { Change::Deleted(Object::Pod(pod)) });
        }
    }

    /// One that is deleted keeps its name until another has its address.
    fn apply_services(&mut self, change: Change<Value>) {
        let (services, true) = objects(change) else { return };
        for service in services {
            let list = |path| service.pointer(path).and_then(Value::as_array).into_iter().flatten();
            let balancers = list("/status/loadBalancer/ingress").map(|it| &it["ip"]);
            let addresses = list("/spec/clusterIPs").chain(list("/spec/externalIPs")).chain(balancers);
            let addresses: Vec<IpAddr> = addresses.filter_map(|it| it.as_str()?.parse().ok()).collect();
            let [namespace, name] =
                ["namespace", "name"].map(|key| service["metadata"][key].as_str().unwrap_or_default());
            for port in list("/spec/ports") {
                let [own, on_nodes] = ["port", "nodePort"].map(|key| port[key].as_u64().map(|it| it as u16));
                let keys = addresses.iter().filter_map(|address| Some((Some(*address), own?)));
                let keys = keys.chain(on_nodes.map(|port| (None, port)));
                self.services.extend(keys.map(|key| (key, format!("{namespace}/{name}"))));
            }
        }
    }

    pub fn owner(&self, address: IpAddr) -> Owner<'_> {
        match (self.pods.get(&address), self.nodes.get(&address)) {
            (Some((pod, true)), _) => Owner::Pod(pod),
            (Some((pod, false)), _) => Owner::FormerPod(pod),
            (None, Some(node)) => Owner::Node(node),
            _ if self.ranges.iter().any(|range| range.contains(&address)) => Owner::UnknownPod,
            _ => Owner::Outside,
        }
    }

    pub fn service(&self, called: SocketAddr) -> Option<String> {
        let by_address = self.services.get(&(Some(called.ip()), called.port()));
        by_address.or(self.services.get(&(None, called.port()))).cloned()
    }

    pub fn judge(&self, ends: &Ends) -> Option<Explanation> {
        let [client, server] = [ends.from, ends.to].map(|address| self.cluster.world.party(&address.to_string()).ok());
        // No rule can name the port 0, so it stands for the protocols that have none.
        let protocol = ends.protocol.map_or(policy::Protocol::Sctp, Into::into);
        self.cluster.explain(&client?, &server?, Port { protocol, number: ends.port.unwrap_or(0) }).ok()
    }

    pub fn into_pods(self) -> Vec<Named> {
        self.pods.into_values().map(|(pod, _)| pod).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_workload_is_what_outlasts_its_pods() {
        let labels = Labels::from([("pod-template-hash".into(), "5d9c".into())]);
        for (owner, expected) in [
            (Some(("ReplicaSet", "web-5d9c")), "Deployment/web"),
            (Some(("ReplicaSet", "web-old")), "ReplicaSet/web-old"),
            (Some(("Job", "backup-29450880")), "CronJob/backup"),
            (Some(("Job", "step-2")), "Job/step-2"),
            (Some(("Node", "node1")), "Pod/a"),
            (None, "Pod/a"),
        ] {
            assert_eq!(workload("a", owner, &labels), expected);
        }
    }
}
