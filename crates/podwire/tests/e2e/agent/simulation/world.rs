//! The cluster as a whole. Each change here is told to the oracle first, and then made.

use std::collections::HashSet;
use std::net::Ipv4Addr;
use std::sync::{Mutex, MutexGuard, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use serde_json::{Value, json};
use testkit::cluster::{CLUSTER_POLICIES, Cluster, cluster_policy};
use testkit::harness::patience;

use super::api::{self, Api};
use super::flow::Facts;
use super::node::{Node, Sandbox};
use super::objects::{ClusterPolicy, LABELS, Label, NAMESPACES, Peer, Policy, RANGES, Rule, Selector};
use super::oracle::{Oracle, Party, PodObject, Versions};
use super::service;
use super::traffic::Traffic;
use super::witness::{self, Witness};

pub const PODS_ON_A_NODE: usize = 4;
/// A guard against hangs. It is far above the longest pause between an agent's attempts to watch again.
const TIMEOUT: Duration = Duration::from_secs(40);

/// What the steps share with the thread that probes.
#[derive(Default)]
pub struct Shared {
    pub oracle: Mutex<Oracle>,
    pub traffic: Mutex<Traffic>,
    pub failure: OnceLock<String>,
}

/// A pod that has an object, and has yet to run.
pub struct Pending {
    pub id: usize,
    pub node: usize,
    pub sandbox: Sandbox,
    born: Versions,
}

#[derive(Clone)]
pub struct Running {
    pub party: Party,
    pub sandbox: Sandbox,
}

pub struct World<'a> {
    pub rng: Rng,
    pub api: Api,
    pub nodes: [Node<'a>; 2],
    pub pods: Vec<Running>,
    shared: &'a Shared,
    /// One for each node.
    witnesses: Vec<Witness>,
    with_service: HashSet<Ipv4Addr>,
    names: usize,
    marks: u16,
    caught_up: [Instant; 2],
}

impl<'a> World<'a> {
    /// Returns with pods running on both nodes, under policies that tell the two labels apart.
    pub fn new(cluster: &'a Cluster, shared: &'a Shared, rng: Rng) -> Self {
        let nodes = [Node::new(cluster, "control", RANGES[0]), Node::new(cluster, "outside", RANGES[1])];
        let api = Api::start(cluster);
        let (pods, witnesses, with_service) = Default::default();
        let mut world = Self {
            rng,
            api,
            nodes,
            pods,
            shared,
            witnesses,
            with_service,
            names: 0,
            marks: 0,
            caught_up: [Instant::now(); 2],
        };
        cluster.define_cluster_policies();
        witness::prepare(&world.api);
        for (number, name) in NAMESPACES.into_iter().enumerate() {
            let label = LABELS[number % 2];
            world.oracle().namespaces.next().insert(name, label);
            let metadata = json!({"name": name, "labels": {"team": label}});
            world.api.send("POST", "/api/v1/namespaces", json!({"metadata": metadata}));
        }
        let only = |namespaces, pods| Some(vec![Rule { peer: Peer::Pods { namespaces, pods }, port: None }]);
        let (all, a) = (Selector::All, Selector::Is("a"));
        world.set_policy("x", 0, Some(Policy { pods: all, ingress: only(all, a), egress: only(all, a) }));
        world.set_policy("y", 0, Some(Policy { pods: all, ingress: None, egress: only(all, a) }));
        world.set_policy("z", 0, Some(Policy { pods: a, ingress: only(a, all), egress: None }));
        for node in &mut world.nodes {
            node.register(&world.api);
            node.start_agent();
        }
        for node in 0..2 {
            let witness = world.start_witness(node);
            world.witnesses.push(witness);
        }
        world.catch_up();
        for number in 0..2 * PODS_ON_A_NODE {
            let pending = world.create_pod(number / PODS_ON_A_NODE, NAMESPACES[number % 3], LABELS[number % 2]);
            world.start_pod(&pending, None, Vec::new());
        }
        world.catch_up();
        world.await_settled_pods();
        world
    }

    pub fn oracle(&self) -> MutexGuard<'a, Oracle> {
        self.shared.oracle.lock().unwrap()
    }

    /// Every wait is made with this, so that a wrong packet ends the test at once.
    #[track_caller]
    pub fn wait_until(&self, what: &str, mut condition: impl FnMut() -> bool) {
        let deadline = Instant::now() + patience(TIMEOUT);
        loop {
            if let Some(failure) = self.shared.failure.get() {
                panic!("{failure}");
            }
            if condition() {
                return;
            }
            assert!(Instant::now() < deadline, "gave up waiting until {what}");
            thread::sleep(Duration::from_millis(20));
        }
    }

    /// Lets the probes make this many whole rounds.
    pub fn dwell(&self, rounds: u64) {
        let done = || self.shared.traffic.lock().unwrap().rounds;
        let goal = done() + rounds;
        self.wait_until("the probes have run", || done() >= goal);
    }

    /// Waits until every pod can have long-lived connections, and then until many have.
    pub fn await_settled_pods(&self) {
        self.pods.iter().for_each(|pod| self.await_settled(pod));
        self.dwell(15);
    }

    pub fn await_settled(&self, pod: &Running) {
        self.wait_until("a pod has settled", || {
            self.note_deleted_flows();
            self.oracle().is_settled(&pod.party, Instant::now())
        });
    }

    fn note_deleted_flows(&self) {
        for Running { party, .. } in &self.pods {
            let is_awaited = self.oracle().vacated.get(&party.address) == Some(&None);
            if is_awaited && self.nodes.iter().all(|node| !node.has_planted_flow(party.address)) {
                self.oracle().vacated.insert(party.address, Some(Instant::now()));
            }
        }
    }

    /// Waits until both nodes show that they enforce all that has been written. From then on they are held to it.
    pub fn catch_up(&mut self) {
        self.catch_up_on(&[0, 1]);
    }

    pub fn catch_up_on(&mut self, nodes: &[usize]) {
        self.await_mark(nodes);
        for &node in nodes {
            self.nodes[node].outlast_old_cache(self.caught_up[node]);
            self.caught_up[node] = Instant::now();
            self.oracle().has_caught_up(node);
        }
        self.note_deleted_flows();
    }

    /// The same wait, of which the oracle is not told.
    pub fn await_mark(&mut self, nodes: &[usize]) {
        self.marks += 1;
        let port = witness::mark(&self.api, &self.witnesses, self.marks);
        for &node in nodes {
            let what = format!("{} enforces the latest objects", self.nodes[node].name);
            self.wait_until(&what, || self.witnesses[node].has_mark(&self.witnesses[1 - node], port));
        }
    }

    pub fn await_closed(&self, node: usize) {
        self.wait_until("isolated pods are closed", || self.witnesses[node].is_isolated(&self.witnesses[1 - node]));
    }

    pub fn replace_witness(&mut self, node: usize) {
        let new = self.start_witness(node);
        let old = std::mem::replace(&mut self.witnesses[node], new);
        self.nodes[node].del(&old.sandbox);
        old.sandbox.delete_object(&self.api);
    }

    /// `None` deletes it.
    pub fn set_policy(&self, namespace: &'static str, number: usize, policy: Option<Policy>) {
        let existed = match policy.clone() {
            Some(policy) => self.oracle().policies.next().insert((namespace, number), policy).is_some(),
            None => self.oracle().policies.next().remove(&(namespace, number)).is_some(),
        };
        let (collection, name) = (api::policies(namespace), format!("policy-{number}"));
        let path = format!("{collection}/{name}");
        let object = policy.map(|policy| json!({"metadata": {"name": name}, "spec": policy.spec()}));
        match object {
            Some(object) if existed => _ = self.api.send("PUT", &path, object),
            Some(object) => _ = self.api.send("POST", &collection, object),
            None if existed => _ = self.api.send("DELETE", &path, Value::Null),
            None => {}
        }
    }

    /// `None` only deletes it.
    pub fn set_cluster_policy(&self, priority: usize, policy: Option<ClusterPolicy>) {
        let name = format!("policy-{priority}");
        if self.oracle().cluster_policies.next().remove(&priority).is_some() {
            self.api.send("DELETE", &format!("{CLUSTER_POLICIES}/{name}"), Value::Null);
        }
        if let Some(policy) = policy {
            self.oracle().cluster_policies.next().insert(priority, policy.clone());
            self.api.send("POST", CLUSTER_POLICIES, cluster_policy(&name, policy.spec(priority)));
        }
    }

    pub fn label_namespace(&self, name: &'static str, label: Label) {
        self.oracle().namespaces.next().insert(name, label);
        self.api.send("PATCH", &format!("/api/v1/namespaces/{name}"), json!({"metadata": {"labels": {"team": label}}}));
    }

    pub fn label_pod(&self, pod: &Running, label: Label) {
        self.oracle().pods.next().get_mut(&pod.party.id).unwrap().label = label;
        self.api.send("PATCH", &pod.sandbox.path(), json!({"metadata": {"labels": {"team": label}}}));
    }

    pub fn create_pod(&mut self, node: usize, namespace: &'static str, label: Label) -> Pending {
        let (id, name) = self.next_name();
        self.oracle().pods.next().insert(id, PodObject { namespace, label, address: None });
        let born = self.oracle().versions();
        Pending { id, node, sandbox: self.nodes[node].create_object(&self.api, namespace, name, label), born }
    }

    /// Repeats ADD as the kubelet does, for as long as it says to try again later.
    pub fn start_pod(&mut self, pod: &Pending, wanted: Option<Ipv4Addr>, inheritance: Vec<Facts>) {
        let address = self.add_until_admitted(pod.node, &pod.sandbox, wanted);
        assert!(wanted.is_none_or(|wanted| wanted == address), "{} was given {address}", pod.sandbox.name);
        self.run_pod(pod, address, inheritance);
    }

    /// Follows a successful ADD. The pod has traffic before the API has its address.
    pub fn run_pod(&mut self, pod: &Pending, address: Ipv4Addr, inheritance: Vec<Facts>) {
        self.assert_unused(address, &pod.sandbox);
        if self.with_service.insert(address) {
            service::create(&self.api, address);
        }
        let party = Party { id: pod.id, node: pod.node, namespace: pod.sandbox.namespace, address, born: pod.born };
        self.shared.traffic.lock().unwrap().join(party, self.nodes[pod.node].netns(&pod.sandbox), inheritance);
        self.pods.push(Running { party, sandbox: pod.sandbox.clone() });
        self.dwell(2);
        self.oracle().pods.next().get_mut(&pod.id).unwrap().address = Some(address);
        pod.sandbox.publish(&self.api, address);
    }

    /// Returns the UDP flows that it had.
    pub fn delete_pod(&mut self, pod: &Running) -> Vec<Facts> {
        let flows = self.shared.traffic.lock().unwrap().leave(pod.party.id);
        self.pods.retain(|it| it.party.id != pod.party.id);
        // Its own node deletes its flows before it admits the next holder. The other does so when it gets round to it.
        self.nodes[1 - pod.party.node].plant_flow(pod.party.address);
        self.oracle().vacated.insert(pod.party.address, None);
        self.nodes[pod.party.node].del(&pod.sandbox);
        self.delete_object(pod.party.id, &pod.sandbox);
        flows
    }

    pub fn delete_object(&self, id: usize, sandbox: &Sandbox) {
        self.oracle().pods.next().remove(&id);
        sandbox.delete_object(&self.api);
    }

    fn next_name(&mut self) -> (usize, String) {
        self.names += 1;
        (self.names, format!("pod-{:05}", self.names))
    }

    fn start_witness(&mut self, node: usize) -> Witness {
        let (_, name) = self.next_name();
        let sandbox = self.nodes[node].create_object(&self.api, witness::NAMESPACE, name, "none");
        let address = self.add_until_admitted(node, &sandbox, None);
        self.assert_unused(address, &sandbox);
        sandbox.publish(&self.api, address);
        Witness { netns: self.nodes[node].netns(&sandbox), sandbox, address }
    }

    fn add_until_admitted(&self, node: usize, sandbox: &Sandbox, wanted: Option<Ipv4Addr>) -> Ipv4Addr {
        let (node, mut address) = (&self.nodes[node], None);
        self.wait_until("the node has its config", || node.has_config());
        self.wait_until(&format!("{} is admitted", sandbox.name), || {
            match node.add(sandbox, wanted) {
                Ok(given) => address = Some(given),
                Err(error) => assert_eq!(error["code"], 11, "ADD of {}: {error}", sandbox.name),
            }
            address.is_some()
        });
        address.unwrap()
    }

    fn assert_unused(&self, address: Ipv4Addr, taker: &Sandbox) {
        let mut used = self.pods.iter().map(|it| it.party.address).chain(self.witnesses.iter().map(|it| it.address));
        assert!(used.all(|it| it != address), "{} was given {address}, which a running pod has", taker.name);
    }
}
