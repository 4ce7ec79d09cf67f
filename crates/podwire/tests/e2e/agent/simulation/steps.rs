//! What can happen to the cluster. Each step starts with nodes that know everything, and leaves them able to catch up.

use std::time::Duration;
use std::{fs, io};

use rustix::process::Signal;
use serde_json::Value;
use testkit::{items, text};

use super::node::WATCHES;
use super::objects::{ClusterPolicy, LABELS, NAMESPACES, Peer, Policy, RANGES, Rule, Selector, opposite, pick};
use super::oracle::Lapse;
use super::world::{PODS_ON_A_NODE, Pending, Running, World};

#[derive(Clone, Copy)]
pub struct Step {
    pub name: &'static str,
    /// How often it comes in one pass.
    pub times: usize,
    pub take: fn(&mut World<'_>),
}

pub const STEPS: [Step; 14] = [
    Step { name: "churn", times: 2, take: churn },
    Step { name: "reuse", times: 2, take: reuse },
    Step { name: "policy", times: 6, take: change_policy },
    Step { name: "cluster-policy", times: 4, take: change_cluster_policy },
    Step { name: "pod-label", times: 3, take: relabel_pod },
    Step { name: "namespace-label", times: 2, take: relabel_namespace },
    Step { name: "kill", times: 2, take: kill },
    Step { name: "outage", times: 1, take: outage },
    Step { name: "flush", times: 1, take: flush },
    Step { name: "flush-without-agent", times: 1, take: flush_without_agent },
    Step { name: "records", times: 1, take: lose_records },
    Step { name: "leases", times: 1, take: lose_leases },
    Step { name: "all-files", times: 1, take: lose_all_files },
    Step { name: "range", times: 1, take: change_range },
];

const POLICIES_IN_A_NAMESPACE: usize = 2;
const STATE: &str = "/var/lib/cni/podwire";
const LEASES: &str = "/var/lib/cni/networks/podwire";

fn pods_on(world: &World<'_>, node: usize) -> Vec<Running> {
    world.pods.iter().filter(|pod| pod.party.node == node).cloned().collect()
}

fn any_pod_on(world: &mut World<'_>, node: usize) -> Running {
    let pods = pods_on(world, node);
    world.rng.choice(pods).unwrap()
}

fn create_any_pod(world: &mut World<'_>, node: usize) -> Pending {
    let (namespace, label) = (pick(&mut world.rng, &NAMESPACES), pick(&mut world.rng, &LABELS));
    world.create_pod(node, namespace, label)
}

fn churn(world: &mut World<'_>) {
    let node = world.rng.usize(..2);
    churn_on(world, node);
}

fn churn_on(world: &mut World<'_>, node: usize) {
    let old = any_pod_on(world, node);
    world.delete_pod(&old);
    let new = create_any_pod(world, node);
    world.start_pod(&new, None, Vec::new());
}

fn reuse(world: &mut World<'_>) {
    let node = world.rng.usize(..2);
    reuse_on(world, node);
    world.catch_up();
    world.await_settled_pods();
}

/// A pod with the other label gets a pod's address, and carries on its UDP flows.
fn reuse_on(world: &mut World<'_>, node: usize) {
    let old = any_pod_on(world, node);
    // Otherwise a deletion of its predecessor's flows could pass for a deletion of its own.
    world.await_settled(&old);
    let label = opposite(world.oracle().pods.latest()[&old.party.id].label);
    let (flows, namespace) = (world.delete_pod(&old), pick(&mut world.rng, &NAMESPACES));
    let heir = world.create_pod(node, namespace, label);
    world.start_pod(&heir, Some(old.party.address), flows);
}

fn change_policy(world: &mut World<'_>) {
    let (namespace, number) = (pick(&mut world.rng, &NAMESPACES), world.rng.usize(..POLICIES_IN_A_NAMESPACE));
    let policy = (world.rng.u8(..4) > 0).then(|| Policy::random(&mut world.rng));
    world.set_policy(namespace, number, policy);
}

fn change_cluster_policy(world: &mut World<'_>) {
    let (priority, policy) =
        (world.rng.usize(..3), (world.rng.u8(..4) > 0).then(|| ClusterPolicy::random(&mut world.rng)));
    world.set_cluster_policy(priority, policy);
}

fn relabel_pod(world: &mut World<'_>) {
    let node = world.rng.usize(..2);
    let pod = any_pod_on(world, node);
    let label = opposite(world.oracle().pods.latest()[&pod.party.id].label);
    world.label_pod(&pod, label);
}

fn relabel_namespace(world: &mut World<'_>) {
    let name = pick(&mut world.rng, &NAMESPACES);
    let label = opposite(world.oracle().namespaces.latest()[name]);
    world.label_namespace(name, label);
}

/// The cluster moves on while one agent is dead.
fn kill(world: &mut World<'_>) {
    let node = world.rng.usize(..2);
    world.nodes[node].end_agent(Signal::KILL);
    if world.rng.bool() {
        reuse_on(world, 1 - node);
    }
    match world.rng.u8(..4) {
        0 => change_policy(world),
        2 => change_cluster_policy(world),
        1 => relabel_pod(world),
        _ => relabel_namespace(world),
    }
    world.catch_up_on(&[1 - node]);
    world.dwell(3);
    world.nodes[node].start_agent();
    // This one dies somewhere in its start.
    std::thread::sleep(Duration::from_millis(world.rng.u64(..300)));
    world.nodes[node].end_agent(Signal::KILL);
    world.nodes[node].start_agent();
}

/// A node is cut off, a namespace is closed, and a pod is created in it. The node hears of that pod first, and its
/// other watches resume one by one.
fn outage(world: &mut World<'_>) {
    let (node, namespace) = (world.rng.usize(..2), pick(&mut world.rng, &NAMESPACES));
    let old = any_pod_on(world, node);
    world.nodes[node].disconnect();
    world.delete_pod(&old);
    relabel_namespace(world);
    // It admits no one, or only the namespaces that have one label.
    let peer = Peer::Pods { namespaces: Selector::Is(pick(&mut world.rng, &LABELS)), pods: Selector::All };
    let rules = if world.rng.bool() { Vec::new() } else { vec![Rule { peer, port: None }] };
    let closing = Policy { pods: Selector::All, ingress: Some(rules.clone()), egress: Some(rules) };
    world.set_policy(namespace, 0, Some(closing));
    let second = world.rng.bool().then(|| Policy::random(&mut world.rng));
    world.set_policy(namespace, 1, second);
    change_cluster_policy(world);
    let label = pick(&mut world.rng, &LABELS);
    let pod = world.create_pod(node, namespace, label);

    let (mut withheld, only_watches) = (WATCHES.to_vec(), world.rng.bool());
    withheld.retain(|kind| *kind != "pods");
    world.rng.shuffle(&mut withheld);
    if world.rng.bool() {
        withheld.pop();
    }
    world.nodes[node].withhold(&withheld, only_watches);
    // The node may refuse the pod. If it does not, it is held to all that is older than the pod.
    let outcome = world.nodes[node].add(&pod.sandbox, None);
    match &outcome {
        Ok(address) => world.run_pod(&pod, *address, Vec::new()),
        Err(error) => assert_eq!(error["code"], 11, "{error}"),
    }
    while withheld.pop().is_some() {
        world.dwell(4);
        world.nodes[node].withhold(&withheld, only_watches);
    }
    if outcome.is_err() {
        world.start_pod(&pod, None, Vec::new());
    }
    world.catch_up();
    world.dwell(3);
    let policy = Policy::random(&mut world.rng);
    world.set_policy(namespace, 0, Some(policy));
}

/// Linux 6.9 brought tables that a flush leaves alone and that outlast their owner.
pub fn can_protect_tables() -> bool {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse::<u32>().unwrap());
    (numbers.next(), numbers.next()) >= (Some(6), Some(9))
}

/// The agent is paused, as on a busy node, so that a quick repair cannot hide that the rules were gone.
fn flush(world: &mut World<'_>) {
    let node = world.rng.usize(..2);
    if !can_protect_tables() {
        world.oracle().begin(node, Lapse::Open);
    }
    world.nodes[node].signal_agent(Signal::STOP);
    world.nodes[node].flush();
    world.dwell(6);
    world.nodes[node].signal_agent(Signal::CONT);
}

/// Nothing can keep this node closed. But the next agent must close it without the API server, and end what got through
/// once it has the policies.
fn flush_without_agent(world: &mut World<'_>) {
    let node = world.rng.usize(..2);
    world.nodes[node].end_agent(Signal::TERM);
    world.oracle().begin(node, Lapse::Open);
    world.oracle().begin(node, Lapse::Lenient);
    world.nodes[node].flush();
    world.dwell(8);
    world.nodes[node].disconnect();
    world.nodes[node].start_agent();
    world.await_closed(node);
    world.oracle().end(node, Lapse::Open);
    world.dwell(4);
    world.nodes[node].withhold(&[], false);
}

/// Deletes, empties or zeroes a file, or gives it a later version if it has one.
fn damage(world: &mut World<'_>, node: usize, path: &str) {
    let (path, way) = (world.nodes[node].host.path(path), world.rng.u8(..4));
    let content = match fs::read(&path) {
        Ok(content) => content,
        Err(error) if error.kind() == io::ErrorKind::NotFound => return,
        Err(error) => panic!("{}: {error}", path.display()),
    };
    let text = String::from_utf8_lossy(&content);
    let outcome = match way {
        0 => fs::write(&path, ""),
        1 => fs::write(&path, vec![0; content.len()]),
        2 if text.contains(r#""version":1"#) => fs::write(&path, text.replace(r#""version":1"#, r#""version":99"#)),
        _ => fs::remove_file(&path),
    };
    outcome.unwrap();
}

fn record_of(pod: &Running) -> String {
    format!("{STATE}/attachments/podwire/{}:eth0", pod.sandbox.name)
}

fn has_record(world: &World<'_>, pod: &Running) -> bool {
    let record = fs::read_to_string(world.nodes[pod.party.node].host.path(&record_of(pod)));
    record.is_ok_and(|record| record.contains(r#""version":1"#))
}

fn lose_records(world: &mut World<'_>) {
    let node = world.rng.usize(..2);
    world.nodes[node].end_agent(Signal::KILL);
    for pod in pods_on(world, node) {
        damage(world, node, &record_of(&pod));
    }
    if world.rng.bool() {
        damage(world, node, &format!("{STATE}/agent/state.json"));
    }
    world.oracle().begin(node, Lapse::Closed);
    world.nodes[node].start_agent();
}

fn lose_leases(world: &mut World<'_>) {
    let node = world.rng.usize(..2);
    for pod in pods_on(world, node) {
        damage(world, node, &format!("{LEASES}/{}", pod.party.address));
    }
    damage(world, node, &format!("{LEASES}/last_reserved_ip.0"));
    damage(world, node, &format!("{STATE}/lease-index/podwire"));
    ask_for_addresses(world, node);
}

fn lose_all_files(world: &mut World<'_>) {
    let node = world.rng.usize(..2);
    world.nodes[node].end_agent(Signal::KILL);
    fs::remove_dir_all(world.nodes[node].host.path("/var/lib/cni")).unwrap();
    world.oracle().begin(node, Lapse::Closed);
    world.nodes[node].start_agent();
    world.catch_up();
    ask_for_addresses(world, node);
}

/// One new pod asks for a running pod's address, and another for any.
fn ask_for_addresses(world: &mut World<'_>, node: usize) {
    let (taken, rival) = (any_pod_on(world, node).party.address, create_any_pod(world, node));
    let outcome = world.nodes[node].add(&rival.sandbox, Some(taken));
    assert!(outcome.is_err(), "{} was given {outcome:?}, though a running pod has {taken}", rival.sandbox.name);
    world.delete_object(rival.id, &rival.sandbox);
    churn_on(world, node);
}

/// A Node registers again with the spare range while its pods run. Its old range is the next to be given out.
fn change_range(world: &mut World<'_>) {
    let node = world.rng.usize(..2);
    let stale = pods_on(world, node);
    for either in 0..2 {
        world.oracle().begin(either, Lapse::Closed);
    }
    world.api.send("DELETE", &format!("/api/v1/nodes/{}", world.nodes[node].name), Value::Null);
    world.nodes[node].range = RANGES.into_iter().find(|it| world.nodes.iter().all(|node| node.range != *it)).unwrap();
    world.nodes[node].register(&world.api);
    // The node admits this pod in its new range, so it knows of that range by then.
    world.replace_witness(node);
    for _ in 0..PODS_ON_A_NODE {
        let new = create_any_pod(world, node);
        world.start_pod(&new, None, Vec::new());
    }
    // The pods of the old range are owed nothing meanwhile, so the lapses must not end yet.
    world.await_mark(&[0, 1]);
    for pod in &stale {
        world.oracle().cut_off(pod.party.id);
    }
    world.catch_up();
    world.dwell(8);
    // A pod whose record is lost has no name that the node could give.
    let named = Vec::from_iter(stale.iter().filter(|pod| has_record(world, pod)).map(|pod| &pod.sandbox.name));
    world.wait_until("an Event names the pods of the old range", || {
        let events = world.api.send("GET", "/api/v1/events", Value::Null);
        named.iter().all(|name| items(&events["items"]).iter().any(|event| text(&event["message"]).contains(*name)))
    });
    for pod in &stale {
        world.delete_pod(pod);
    }
}
