//! Nodes on the segments of one router, which is the guest itself. The test plays their kubelets.

use std::cell::{Cell, RefCell};
use std::io::{Read, Write};
use std::net::{IpAddr, TcpStream};
use std::path::Path;
use std::process::{Command, Output};

use serde_json::{Value, json};
use testkit::cluster::retry;
use testkit::daemon::Daemon;
use testkit::guest::Guest;
use testkit::{Host, Netns, binary, items, text};

use super::wire::Wire;
use crate::agent::hosts::pair::Pod;
use crate::agent::rig::node;

pub const KEY_FILE: &str = "/var/lib/cni/podwire/agent/wireguard.json";
pub const NODES: &str = "/api/v1/nodes";
const PODS: &str = "/api/v1/namespaces/default/pods";

pub struct Site {
    pub guest: Guest,
    pub wire: Wire,
}

/// Number 1 is `n1`, has the ranges 10.244.1.0/24 and fd00:244:0:1::/64, and on segment 2 the address 172.31.2.11.
pub struct Machine<'a> {
    pub name: String,
    pub addresses: Vec<IpAddr>,
    agent: RefCell<Option<Daemon>>,
    pub host: Host,
    site: &'a Site,
    number: u8,
    pod_count: Cell<u8>,
}

impl Site {
    pub fn new(guest: Guest) -> Self {
        let site = Self { wire: Wire::tap(&guest.netns), guest };
        site.router(
            "sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1 net.ipv6.conf.default.accept_dad=0
             for n in 1 2 3; do
                 ip link add lan$n up type bridge
                 ip address add 172.31.$n.1/24 dev lan$n; ip address add fd00:31:$n::1/64 dev lan$n
             done
             nft 'table ip api { chain out { type nat hook postrouting priority 100; oifname eth0 masquerade; }; }'",
        );
        site
    }

    /// Runs a script there.
    #[track_caller]
    pub fn router(&self, script: &str) {
        assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success(), "{script}");
    }

    /// One with strict `rp_filter`, and no Node yet.
    pub fn machine(&self, number: u8, segment: u8) -> Machine<'_> {
        let (host, last) = (Host::start(), 10 + number);
        let addresses = [format!("172.31.{segment}.{last}"), format!("fd00:31:{segment}::{last}")];
        host.sh(&format!(
            "ip link delete uplink
             sysctl -qw net.ipv4.conf.all.rp_filter=1 net.ipv6.conf.default.accept_dad=0
             ip link add eth0 up type veth peer name to{number} netns 1
             ip address add {}/24 dev eth0; ip address add {}/64 dev eth0
             ip route add default via 172.31.{segment}.1; ip route add ::/0 via fd00:31:{segment}::1",
            addresses[0], addresses[1]
        ));
        self.router(&format!("ip link set to{number} master lan{segment} up"));
        host.write("/run/kubeconfig", self.guest.kubeconfig());
        let (addresses, (agent, pod_count)) = (addresses.map(|it| it.parse().unwrap()).into(), Default::default());
        Machine { name: format!("n{number}"), addresses, agent, host, site: self, number, pod_count }
    }

    /// The same, with its Node.
    pub fn node(&self, number: u8, segment: u8) -> Machine<'_> {
        let machine = self.machine(number, segment);
        machine.register(&machine.addresses);
        machine
    }

    /// Panics if the marker has been seen since the last look.
    #[track_caller]
    pub fn assert_nothing_in_clear(&self) {
        assert_eq!(self.wire.take_clear(), [].into());
    }

    /// Waits for a Warning about a Node that has these words.
    #[track_caller]
    pub fn warning(&self, node: &str, reason: &str, words: &str) {
        let path = format!("/api/v1/events?fieldSelector=involvedObject.name={node},reason={reason}");
        retry(&format!("{node} has a Warning {reason} with {words:?}"), || {
            let events = self.guest.call("GET", &path, &Value::Null)["items"].take();
            items(&events).iter().any(|it| text(&it["message"]).contains(words)).then_some(()).ok_or(events.to_string())
        });
    }
}

impl Machine<'_> {
    pub fn register(&self, addresses: &[IpAddr]) {
        let ranges = [format!("10.244.{}.0/24", self.number), format!("fd00:244:0:{}::/64", self.number)];
        let addresses = Vec::from_iter(addresses.iter().map(IpAddr::to_string));
        let addresses = Vec::from_iter(addresses.iter().map(String::as_str));
        self.site.guest.call("POST", NODES, &node(&self.name, &[&ranges[0], &ranges[1]], &addresses));
    }

    /// Starts an agent in place of any other. It has only the capabilities that the manifest gives it.
    pub fn start(&self, flags: &str) {
        self.start_program(&binary!("podwire"), flags);
    }

    pub fn start_program(&self, program: &Path, flags: &str) {
        self.stop();
        let mut command = self.host.command("setpriv");
        command
            .args(["--bounding-set", "-all,+bpf,+net_admin,+net_raw"])
            .arg(program)
            .env("KUBECONFIG", "/run/kubeconfig");
        command.args(["agent", "--node-name", &self.name, "--cni-bin-dir=/run/bin", "--cni-conf-dir=/run/conf"]);
        command.arg("--metrics-bind-address=127.0.0.1:9620").args(flags.split_whitespace());
        self.agent.replace(Some(Daemon::start(&self.host, &mut command)));
    }

    /// The same, and waits until it is ready.
    #[track_caller]
    pub fn serve(&self, flags: &str) {
        self.start(flags);
        self.await_log("ready for pods");
    }

    pub fn stop(&self) {
        self.agent.take().into_iter().for_each(|mut agent| _ = agent.stop());
    }

    #[track_caller]
    pub fn await_log(&self, words: &str) -> String {
        self.agent.borrow().as_ref().expect("an agent").await_log(words)
    }

    pub fn log(&self) -> String {
        self.agent.borrow().as_ref().expect("an agent").log()
    }

    pub fn metrics(&self) -> String {
        let (mut stream, mut page) = (self.host.enter(|| TcpStream::connect("127.0.0.1:9620")).unwrap(), String::new());
        stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").and_then(|()| stream.read_to_string(&mut page)).unwrap();
        page
    }

    pub fn podwire(&self, line: &str) -> Output {
        let mut command = self.host.command(binary!("podwire"));
        command.env("KUBECONFIG", "/run/kubeconfig").args(line.split_whitespace()).output().unwrap()
    }

    pub fn report(&self, line: &str) -> Value {
        let output = self.podwire(&format!("{line} --output json"));
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"))
    }

    /// What `doctor` has against the node.
    pub fn findings(&self) -> Vec<Value> {
        let matters = |it: &&Value| it["severity"] != "ok" && it["severity"] != "skipped";
        items(&self.report("doctor")["findings"]).iter().filter(matters).cloned().collect()
    }

    #[track_caller]
    pub fn await_green(&self) {
        retry(&format!("{} is green", self.name), || {
            let complaints = [items(&self.report("status")["problems"]), &self.findings()].concat();
            complaints.is_empty().then_some(()).ok_or_else(|| format!("{complaints:#?}"))
        });
    }

    /// As its Node has it.
    pub fn annotation(&self) -> Value {
        let node = self.site.guest.call("GET", &format!("{NODES}/{}", self.name), &Value::Null);
        serde_json::from_str(node["metadata"]["annotations"]["podwire/network"].as_str().unwrap_or("null")).unwrap()
    }

    pub fn annotate(&self, text: &str) {
        let patch = json!({"metadata": {"annotations": {"podwire/network": text}}});
        self.site.guest.call("PATCH", &format!("{NODES}/{}", self.name), &patch);
    }

    /// `None` is no link at all.
    #[track_caller]
    pub fn await_phase(&self, phase: Option<&str>) {
        retry(&format!("{} is in the phase {phase:?}", self.name), || {
            let annotation = self.annotation();
            (annotation["wireguard"]["phase"].as_str() == phase).then_some(()).ok_or(annotation.to_string())
        });
    }

    /// Waits until `status` gives this path to each range of a peer.
    #[track_caller]
    pub fn await_path(&self, peer: &Self, path: &str) -> Value {
        retry(&format!("the path from {} to {} is {path}", self.name, peer.name), || {
            let all = self.report("status")["peers"].take();
            let rows = Vec::from_iter(items(&all).iter().filter(|it| it["name"] == peer.name));
            let is_right = rows.iter().all(|it| it["path"] == path);
            rows.first().filter(|_| is_right).map(|it| (*it).clone()).ok_or(all.to_string())
        })
    }

    /// Its label `name` is its name.
    pub fn pod(&self) -> Pod {
        let name = format!("{}-{}", self.name, self.pod_count.replace(self.pod_count.get() + 1));
        let spec = json!({"nodeName": self.name, "containers": [{"name": "c", "image": "none"}]});
        self.site.guest.call(
            "POST",
            PODS,
            &json!({"metadata": {"name": name, "labels": {"name": name}}, "spec": spec}),
        );
        let list: Value = serde_json::from_str(&self.host.read("/run/conf/10-podwire.conflist")).unwrap();
        let mut config = list["plugins"][0].clone();
        (config["name"], config["cniVersion"]) = (list["name"].clone(), list["cniVersion"].clone());
        let result = self.host.sh(&format!(
            "ip netns add {name}
             echo '{config}' | CNI_COMMAND=ADD CNI_CONTAINERID={name} CNI_IFNAME=eth0 CNI_NETNS=/run/netns/{name} \
             CNI_ARGS='IgnoreUnknown=1;K8S_POD_NAMESPACE=default;K8S_POD_NAME={name}' /run/bin/podwire >/run/result ||
                 {{ cat /run/result >&2; exit 1; }}
             cat /run/result"
        ));
        let result: Value = serde_json::from_str(&result).unwrap();
        let address = |ip: &Value| text(&ip["address"]).split('/').next().unwrap().parse().unwrap();
        let addresses: Vec<IpAddr> = items(&result["ips"]).iter().map(address).collect();
        let status = json!({"podIP": addresses[0], "podIPs": [{"ip": addresses[0]}, {"ip": addresses[1]}]});
        self.site.guest.call("PATCH", &format!("{PODS}/{name}/status"), &json!({"status": status}));
        Pod { netns: Netns::at(self.host.path(format!("/run/netns/{name}"))), name, addresses }
    }
}

impl Pod {
    /// As [`crate::meter::Flows`] takes a server.
    pub fn end(&self) -> (&Netns, &[IpAddr]) {
        (&self.netns, &self.addresses)
    }
}

/// Waits until connections open both ways in both families, and carry packets of full size.
#[track_caller]
pub fn await_talk(pods: &[Pod; 2]) {
    retry("the pods talk", || crate::agent::hosts::pair::talk(pods).then_some(()).ok_or_else(String::new));
}
