//! Starting controllers, and looking at what they did through kubectl.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use testkit::cluster::{Cluster, Host, Options, retry};
use testkit::daemon::Daemon;
use testkit::{items, text};

/// An election that a test need not wait long for.
pub const BRISK: &str = "--leader-elect-lease-duration 2s --leader-elect-retry-period 250ms";

pub fn api_server() -> Cluster {
    Cluster::up(Options { api_only: true, ..Options::default() })
}

pub fn start(cluster: &Cluster, flags: &str) -> Daemon {
    start_with(cluster, &cluster.kubeconfig(), flags)
}

pub fn start_with(cluster: &Cluster, kubeconfig: &Path, flags: &str) -> Daemon {
    let mut command = podwire(kubeconfig, &format!("controller --metrics-bind-address 127.0.0.1:0 {flags}"));
    Daemon::start(&cluster.host("control").netns(), &mut command)
}

/// Starts a controller, and waits until it allocates.
pub fn lead(cluster: &Cluster, flags: &str) -> Daemon {
    let controller = start(cluster, flags);
    controller.await_log("allocating");
    controller
}

pub fn podwire(kubeconfig: &Path, line: &str) -> Command {
    let mut command = Command::new(testkit::binary!("podwire"));
    command.env_clear().env("KUBECONFIG", kubeconfig).args(line.split_whitespace());
    command
}

/// What `podwire ranges` prints.
pub fn ranges_report(cluster: &Cluster, flags: &str) -> String {
    let mut command = podwire(&cluster.kubeconfig(), &format!("ranges {flags}"));
    let output = cluster.host("control").netns().enter(|| command.output()).expect("a program");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

pub fn node(name: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}})
}

pub fn holding(name: &str, ranges: &[&str]) -> Value {
    let mut node = node(name);
    node["spec"] = json!({"podCIDR": ranges[0], "podCIDRs": ranges});
    node
}

/// Creates the objects in order.
#[track_caller]
pub fn create(cluster: &Cluster, objects: impl IntoIterator<Item = Value>) {
    let list = json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter(objects)});
    let created = cluster.try_kubectl(["create", "--validate=false", "--filename", "-"], &list.to_string());
    created.unwrap_or_else(|error| panic!("{error}"));
}

/// Each Node's ranges, joined by commas.
pub fn held(cluster: &Cluster) -> BTreeMap<String, String> {
    let entry = |node: &Value| (text(&node["metadata"]["name"]).to_owned(), ranges_of(node).join(","));
    items(&cluster.get("nodes")["items"]).iter().map(entry).collect()
}

pub fn ranges_of(node: &Value) -> Vec<&str> {
    node["spec"]["podCIDRs"].as_array().into_iter().flatten().map(text).collect()
}

/// Waits until the Node has its ranges, and returns them.
#[track_caller]
pub fn served(cluster: &Cluster, name: &str) -> String {
    retry(&format!("{name} has a range"), || {
        let held = held(cluster);
        held.get(name).filter(|ranges| !ranges.is_empty()).cloned().ok_or_else(|| format!("{held:?}"))
    })
}

/// Creates a Node, and returns the ranges that it gets.
#[track_caller]
pub fn join(cluster: &Cluster, name: &str) -> String {
    create(cluster, [node(name)]);
    served(cluster, name)
}

/// Waits for a Warning about an object, and returns its message.
#[track_caller]
pub fn warning(cluster: &Cluster, name: &str, reason: &str) -> String {
    let selector = format!("events --field-selector type=Warning,involvedObject.name={name},reason={reason}");
    retry(&format!("{name} has the warning {reason}"), || {
        let events = cluster.get(&selector);
        items(&events["items"]).first().map(|event| text(&event["message"]).to_owned()).ok_or_else(String::new)
    })
}

/// The status line and body of a page of the controller's.
pub fn page(cluster: &Cluster, controller: &Daemon, path: &str) -> String {
    page_on(&cluster.host("control"), controller, path)
}

pub fn page_on(host: &Host, daemon: &Daemon, path: &str) -> String {
    let address = daemon.await_log("serving metrics and health address=");
    let mut stream = host.netns().enter(|| TcpStream::connect(address)).expect("a listener");
    let mut response = String::new();
    write!(stream, "GET {path} HTTP/1.0\r\n\r\n").and_then(|()| stream.read_to_string(&mut response)).expect("a page");
    response
}

#[track_caller]
pub fn await_metric(cluster: &Cluster, controller: &Daemon, line: &str) {
    retry(&format!("the metrics have {line}"), || {
        let page = page(cluster, controller, "/metrics");
        if page.lines().any(|other| other == line) { Ok(()) } else { Err(page) }
    });
}

#[track_caller]
pub fn assert_mentions(text: &str, words: &[&str]) {
    assert!(words.iter().all(|word| text.contains(word)), "{text:?} lacks some of {words:?}");
}
