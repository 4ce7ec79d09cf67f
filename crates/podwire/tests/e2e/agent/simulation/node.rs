//! One node: its agent, its way to the API server, and the calls that its runtime would make.

use std::io::Write;
use std::net::Ipv4Addr;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::NamedTempFile;
use testkit::cluster::{Cluster, Host};
use testkit::relay::{Action, Relay};
use testkit::{Netns, binary, text};

use super::api::{self, Api};
use super::objects::cidr;
use crate::agent::rig::{self, CONFIG};

/// The kinds that an agent watches, as they are named in a request.
pub const WATCHES: [&str; 5] = ["pods", "networkpolicies", "clusternetworkpolicies", "namespaces", "nodes"];

const LIFE_IN_CACHE: Duration = Duration::from_millis(800);

/// A pod as the kubelet knows it.
#[derive(Clone)]
pub struct Sandbox {
    pub namespace: &'static str,
    pub name: String,
    uid: String,
}

impl Sandbox {
    pub fn path(&self) -> String {
        format!("{}/{}", api::pods(self.namespace), self.name)
    }

    pub fn publish(&self, api: &Api, address: Ipv4Addr) {
        let status = json!({"phase": "Running", "podIP": address, "podIPs": [{"ip": address}]});
        api.send("PATCH", &format!("{}/status", self.path()), json!({"status": status}));
    }

    pub fn delete_object(&self, api: &Api) {
        api.send("DELETE", &self.path(), json!({"gracePeriodSeconds": 0}));
    }
}

pub struct Node<'a> {
    pub name: &'static str,
    pub host: Host<'a>,
    pub range: Ipv4Addr,
    relay: Relay<'a>,
    agent: Option<Child>,
    started: Instant,
    log: NamedTempFile,
}

impl<'a> Node<'a> {
    /// `name` is one of the cluster's hosts.
    pub fn new(cluster: &'a Cluster, name: &'static str, range: Ipv4Addr) -> Self {
        let (relay, log) = (Relay::start_on(cluster, name), NamedTempFile::new().unwrap());
        Self { name, host: cluster.host(name), range, relay, agent: None, started: Instant::now(), log }
    }

    pub fn register(&self, api: &Api) {
        let address = self.host.addresses()[0].to_string();
        api.send("POST", "/api/v1/nodes", rig::node(self.name, &[&cidr(self.range)], &[&address]));
    }

    pub fn start_agent(&mut self) {
        self.started = Instant::now();
        let log = || fs::File::options().append(true).open(self.log.path()).unwrap();
        self.agent = Some(self.host.spawn_directly(binary!("podwire").to_str().unwrap(), |command| {
            command
                .args(["agent", "--services", "--node-name", self.name, "--kubeconfig"])
                .arg(self.relay.kubeconfig());
            command.env_clear().env("PATH", env::var("PATH").unwrap()).stdin(Stdio::null()).stdout(log()).stderr(log())
        }));
    }

    /// Waits for what an earlier agent's fast path has cached to lapse, if this agent started after `since`.
    pub fn outlast_old_cache(&self, since: Instant) {
        if self.started > since {
            thread::sleep(LIFE_IN_CACHE);
        }
    }

    /// How many packets the present agent's fast path has served.
    pub fn fast_packets(&self) -> u64 {
        let output = self.host.command(binary!("podwire")).args(["status", "--output=json"]).output().unwrap();
        serde_json::from_slice::<Value>(&output.stdout).unwrap()["fastPath"]["packets"].as_u64().unwrap_or_default()
    }

    pub fn signal_agent(&mut self, signal: Signal) {
        let agent = self.agent.as_mut().unwrap();
        assert_eq!(agent.try_wait().unwrap(), None, "the agent of {} has ended by itself", self.name);
        kill_process(Pid::from_child(agent), signal).unwrap();
    }

    pub fn end_agent(&mut self, signal: Signal) {
        self.signal_agent(signal);
        self.agent.take().unwrap().wait().unwrap();
    }

    /// Breaks the agent's connections, and loses its later requests.
    pub fn disconnect(&self) {
        self.withhold(&WATCHES, false);
        self.relay.cut();
    }

    /// Loses the requests for these kinds, or only those that watch them, and passes all others.
    pub fn withhold(&self, kinds: &[&'static str], only_watches: bool) {
        let kinds = kinds.to_vec();
        self.relay.set_rule(move |request| {
            let target = request.split(' ').nth(1).unwrap_or_default();
            let (path, query) = target.split_once('?').unwrap_or((target, ""));
            let kind = WATCHES.into_iter().find(|kind| path.split('/').any(|word| word == *kind));
            let is_withheld = kind.is_some_and(|kind| kinds.contains(&kind));
            if is_withheld && (!only_watches || query.contains("watch=")) { Action::LoseRequest } else { Action::Pass }
        });
    }

    /// Reloads a firewall that lets everything pass. It tracks connections, so the kernel remembers what gets through.
    pub fn flush(&self) {
        let chain = "chain input { type filter hook input priority 0; ct state established accept; }";
        self.host.netns().run(&format!("nft flush ruleset; table inet firewall {{ {chain}; }}"));
    }

    /// Makes the kernel track a flow that no packet belongs to. When it has gone, the agent has deleted an address'
    /// flows.
    pub fn plant_flow(&self, address: Ipv4Addr) {
        assert!(self.has_planted_flow(address) || self.conntrack("--create", address, &["--timeout", "600"]));
    }

    pub fn has_planted_flow(&self, address: Ipv4Addr) -> bool {
        self.conntrack("--get", address, &[])
    }

    fn conntrack(&self, verb: &str, address: Ipv4Addr, more: &[&str]) -> bool {
        let flow = format!("--proto udp --src {address} --dst 192.0.2.1 --sport 1 --dport 1");
        let mut command = Command::new("conntrack");
        command.arg(verb).args(flow.split(' ')).args(more);
        self.host.netns().enter(|| command.output()).unwrap().status.success()
    }

    /// Whether the agent has written a config for the Node's present range.
    pub fn has_config(&self) -> bool {
        fs::read_to_string(self.host.path(CONFIG)).is_ok_and(|config| config.contains(&cidr(self.range)))
    }

    pub fn create_object(&self, api: &Api, namespace: &'static str, name: String, label: &str) -> Sandbox {
        let spec = json!({"nodeName": self.name, "containers": [{"name": "c", "image": "none"}]});
        let pod = json!({"metadata": {"name": name, "labels": {"team": label}}, "spec": spec});
        let uid = text(&api.send("POST", &api::pods(namespace), pod)["metadata"]["uid"]).into();
        Sandbox { namespace, name, uid }
    }

    pub fn netns(&self, sandbox: &Sandbox) -> Netns {
        Netns::at(self.host.path(&format!("/run/netns/{}", sandbox.name)))
    }

    /// Makes a namespace and calls ADD. After a failure it cleans up as a runtime does, and returns the error.
    pub fn add(&self, sandbox: &Sandbox, wanted: Option<Ipv4Addr>) -> Result<Ipv4Addr, Value> {
        self.ip_netns("add", sandbox);
        let result = self.call("ADD", sandbox, &wanted.map(|it| format!(";IP={it}")).unwrap_or_default());
        let result = result.inspect_err(|_| self.del(sandbox))?;
        Ok(text(&result["ips"][0]["address"]).split('/').next().unwrap().parse().unwrap())
    }

    pub fn del(&self, sandbox: &Sandbox) {
        self.call("DEL", sandbox, "").unwrap_or_else(|error| panic!("DEL of {}: {error}", sandbox.name));
        self.ip_netns("delete", sandbox);
    }

    fn ip_netns(&self, verb: &str, sandbox: &Sandbox) {
        assert!(self.host.spawn_directly("ip", |ip| ip.args(["netns", verb, &sandbox.name])).wait().unwrap().success());
    }

    fn call(&self, verb: &str, Sandbox { namespace, name, uid }: &Sandbox, more_args: &str) -> Result<Value, Value> {
        let list: Value = serde_json::from_slice(&fs::read(self.host.path(CONFIG)).unwrap()).unwrap();
        let mut config = list["plugins"][0].clone();
        (config["name"], config["cniVersion"]) = (list["name"].clone(), list["cniVersion"].clone());
        let args = format!("IgnoreUnknown=1;K8S_POD_NAMESPACE={namespace};K8S_POD_NAME={name};K8S_POD_UID={uid}");
        let mut child = self.host.spawn_directly("/opt/cni/bin/podwire", |command| {
            command.envs([("CNI_COMMAND", verb), ("CNI_CONTAINERID", name), ("CNI_IFNAME", "eth0")]);
            command.env("CNI_NETNS", format!("/run/netns/{name}")).env("CNI_PATH", "/opt/cni/bin");
            command.env("CNI_ARGS", args + more_args).stdin(Stdio::piped()).stdout(Stdio::piped())
        });
        child.stdin.take().unwrap().write_all(config.to_string().as_bytes()).unwrap();
        let output = child.wait_with_output().unwrap();
        let answer = serde_json::from_slice(&output.stdout).unwrap_or(Value::Null);
        if output.status.success() { Ok(answer) } else { Err(answer) }
    }
}

impl Drop for Node<'_> {
    fn drop(&mut self) {
        if let Some(mut agent) = self.agent.take() {
            let _ = agent.kill();
            let _ = agent.wait();
        }
        if thread::panicking() {
            let log = fs::read_to_string(self.log.path()).unwrap_or_default();
            let lines = Vec::from_iter(log.lines());
            eprintln!("---- the agents of {}\n{}", self.name, lines[lines.len().saturating_sub(30)..].join("\n"));
        }
    }
}
