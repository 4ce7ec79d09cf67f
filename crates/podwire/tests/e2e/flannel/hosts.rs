//! Three hosts of flannel's on a real API server. The tests play their kubelets, with libcni's own `cnitool`.

use std::cell::RefCell;
use std::net::IpAddr;
use std::path::Path;

use serde_json::{Value, json};
use testkit::cluster::{Cluster, Host, Options, retry};
use testkit::daemon::Daemon;
use testkit::{Netns, Protocol, binary, items, text};

use super::{LABEL, daemon_script, prepare};
use crate::agent::rig::node;

pub const NAMES: [&str; 3] = ["host1", "host2", "host3"];

pub struct Pod {
    pub name: String,
    pub netns: Netns,
    pub addresses: Vec<IpAddr>,
}

pub struct Hosts {
    pub flannel: RefCell<[Option<Daemon>; 3]>,
    pub agents: RefCell<[Option<Daemon>; 3]>,
    pub cluster: Cluster,
}

impl Hosts {
    /// None has a Node yet.
    pub fn up(net_conf: &Value) -> Self {
        let cluster = Cluster::up(Options { api_only: true, hosts: 3, dual_stack: true, ..Options::default() });
        NAMES.iter().for_each(|name| prepare(&cluster.host(name), net_conf));
        Self { flannel: RefCell::default(), agents: RefCell::default(), cluster }
    }

    pub fn host(&self, side: usize) -> Host<'_> {
        self.cluster.host(NAMES[side])
    }

    pub fn create(&self, object: &Value) {
        self.cluster.try_kubectl(["create", "--filename=-"], &object.to_string()).unwrap();
    }

    pub fn register(&self, side: usize) {
        let ranges = [format!("10.244.{}.0/24", side + 1), format!("fd00:244:0:{}::/64", side + 1)];
        let addresses = Vec::from_iter(self.host(side).addresses().iter().map(IpAddr::to_string));
        let mut node = node(NAMES[side], &[&ranges[0], &ranges[1]], &[&addresses[0], &addresses[1]]);
        // flannel counts on the kubelet to have added one.
        node["metadata"]["annotations"] = json!({"volumes.kubernetes.io/controller-managed-attach-detach": "true"});
        self.create(&node);
    }

    /// With an object for its pod.
    pub fn start_flannel(&self, side: usize) {
        let metadata = json!({"name": format!("flannel-{side}"), "labels": {"app": "flannel"}});
        let spec =
            json!({"nodeName": NAMES[side], "hostNetwork": true, "containers": [{"name": "c", "image": "none"}]});
        self.create(&json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}));
        let script = format!("export NODE_NAME={}; {}", NAMES[side], daemon_script(&self.cluster));
        self.host(side).run("rm -f /run/flannel/subnet.env");
        self.flannel.borrow_mut()[side] = Some(Daemon::start_on(&self.host(side), Path::new("sh"), ["-ec", &script]));
        retry("flannel has started", || self.host(side).try_run("cat /run/flannel/subnet.env"));
    }

    pub fn stop_flannel(&self, side: usize) {
        // As the kubelet does, since the real daemon does not always end by itself.
        let daemon = self.flannel.borrow_mut()[side].take().expect("a daemon");
        daemon.signal(rustix::process::Signal::TERM);
        std::thread::sleep(std::time::Duration::from_millis(500));
        drop(daemon);
        self.cluster.kubectl(&format!("delete pod flannel-{side} --force --grace-period 0"));
    }

    /// Any earlier one is killed. It has only the capabilities that the manifest gives it.
    pub fn start_agent(&self, side: usize) {
        self.agents.borrow_mut()[side] = None;
        let program = binary!("podwire");
        let args = ["--bounding-set", "-all,+bpf,+net_admin,+net_raw", program.to_str().unwrap(), "agent"];
        self.agents.borrow_mut()[side] = Some(Daemon::start_on(&self.host(side), Path::new("setpriv"), args));
    }

    #[track_caller]
    pub fn await_log(&self, side: usize, words: &str) -> String {
        self.agents.borrow()[side].as_ref().expect("an agent").await_log(words)
    }

    /// An empty value removes the label.
    pub fn label(&self, side: usize, value: &str) {
        let change = if value.is_empty() { format!("{LABEL}-") } else { format!("{LABEL}={value}") };
        self.cluster.kubectl(&format!("label --overwrite node {} {change}", NAMES[side]));
    }

    pub fn take_over(&self, side: usize) {
        self.label(side, "flannel");
        self.stop_flannel(side);
        self.await_ours(side);
    }

    #[track_caller]
    pub fn await_ours(&self, side: usize) {
        retry("podwire has the node", || {
            self.host(side).try_run("cd /etc/cni/net.d; test -e 10-podwire.conflist -a ! -e 10-flannel.conflist")?;
            self.annotation(side).map(drop).ok_or_else(String::new)
        });
    }

    pub fn hand_back(&self, side: usize) {
        self.label(side, "rollback");
        retry("every agent is ready for it", || {
            let roles =
                Vec::from_iter((0..3).filter_map(|side| self.annotation(side)).map(|it| it["flannel"]["role"].clone()));
            (roles.contains(&"returning".into()) && !roles.contains(&"unused".into()))
                .then_some(())
                .ok_or(format!("{roles:?}"))
        });
        self.label(side, "");
        self.start_flannel(side);
        retry("the agent has left", || self.annotation(side).map_or(Ok(()), |it| Err(it.to_string())));
    }

    pub fn annotation(&self, side: usize) -> Option<Value> {
        let node =
            self.cluster.get(&format!("nodes --field-selector metadata.name={}", NAMES[side]))["items"][0].take();
        node["metadata"]["annotations"]["podwire/network"].as_str().map(|text| serde_json::from_str(text).unwrap())
    }

    /// Through the config that a runtime would use now.
    pub fn call(&self, side: usize, verb: &str, name: &str, host_port: Option<u16>) -> Result<String, String> {
        let ports = Vec::from_iter(
            host_port.map(|it| json!({"HostPort": it, "ContainerPort": 80, "Protocol": "tcp", "HostIP": ""})),
        );
        self.host(side).try_run(&format!(
            "network=podwire; [ ! -e /etc/cni/net.d/10-flannel.conflist ] || network=cbr0
             CNI_PATH=/opt/cni/bin CAP_ARGS='{}' CNI_ARGS='IgnoreUnknown=1;K8S_POD_NAMESPACE=default;K8S_POD_NAME={name}' \
             cnitool {verb} $network /run/netns/{name}",
            json!({"portMappings": ports})
        ))
    }

    pub fn add_pod(&self, side: usize, name: &str, host_port: Option<u16>) -> Pod {
        let spec = json!({"nodeName": NAMES[side], "containers": [{"name": "c", "image": "none"}]});
        self.create(&json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": {"app": name}}, "spec": spec}));
        self.host(side).run(&format!("ip netns add {name}"));
        let result: Value = serde_json::from_str(&self.call(side, "add", name, host_port).unwrap()).unwrap();
        let addresses =
            Vec::from_iter(items(&result["ips"]).iter().map(|ip| text(&ip["address"]).split('/').next().unwrap()));
        let status = json!({"status": {"phase": "Running", "podIP": addresses[0], "podIPs": [{"ip": addresses[0]}, {"ip": addresses[1]}]}});
        let patch = ["patch", "pod", name, "--subresource=status", "--type=merge", "--patch", &status.to_string()];
        self.cluster.try_kubectl(patch, "").unwrap();
        let netns = Netns::at(self.host(side).path(&format!("/run/netns/{name}")));
        Pod { name: name.into(), netns, addresses: addresses.iter().map(|it| it.parse().unwrap()).collect() }
    }

    pub fn delete_pod(&self, side: usize, pod: &Pod) {
        self.call(side, "del", &pod.name, None).unwrap();
        self.host(side).run(&format!("ip netns del {}", pod.name));
    }

    /// Waits until a host routes to a pod by this link.
    #[track_caller]
    pub fn await_link(&self, side: usize, pod: &Pod, links: [&str; 2]) {
        for (address, link) in pod.addresses.iter().zip(links) {
            retry(&format!("{address} is behind {link}"), || {
                self.host(side).try_run(&format!("ip route get {address} | grep ' dev {link} '"))
            });
        }
    }
}

/// Each reaches each other one in both families, and under its own address.
#[track_caller]
pub fn assert_all_talk(pods: &[&Pod]) {
    for (from, to) in
        pods.iter().flat_map(|from| pods.iter().map(move |to| (from, to))).filter(|(from, to)| from.name != to.name)
    {
        for (own, address) in from.addresses.iter().zip(&to.addresses) {
            assert_ne!(own, address);
            assert_eq!(from.netns.dial(Protocol::Tcp, *address, 81).arrives(&to.netns, 81), *own);
        }
    }
}
