//! The two nodes. The test plays their kubelets.

use std::cell::{Cell, RefCell};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::path::Path;
use std::process::Output;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};
use testkit::cluster::{Cluster, Host, Options, retry, tools_dir};
use testkit::daemon::Daemon;
use testkit::harness::patience;
use testkit::{Netns, Protocol, binary, items, text};

use crate::agent::rig::{CONFIG, node};
use crate::controller::page_on;

pub const NAMES: [&str; 2] = ["host1", "host2"];
pub const BOTH: [usize; 2] = [0, 1];

#[derive(Clone)]
pub struct Pod {
    pub name: String,
    pub netns: Netns,
    pub addresses: Vec<IpAddr>,
}

pub struct Pair {
    agents: RefCell<[Option<Daemon>; 2]>,
    pod_count: Cell<usize>,
    pub cluster: Cluster,
}

impl Pair {
    /// On one segment, or each behind the router. Neither has a Node yet.
    pub fn bare(routed: bool) -> Self {
        let cluster = Cluster::up(Options { api_only: true, hosts: 2, dual_stack: true, routed, ..Options::default() });
        let pair = Self { agents: RefCell::default(), pod_count: Cell::new(0), cluster };
        pair.on_both("sysctl -qw net.ipv4.conf.all.rp_filter=1; mkdir -p /var/lib/cni; mount -t tmpfs -o size=8m cni /var/lib/cni");
        pair
    }

    /// With an agent and a pod on each.
    pub fn up(routed: bool) -> (Self, [Pod; 2]) {
        let pair = Self::bare(routed);
        let pods = pair.join(BOTH.map(|side| pair.host(side).addresses()), "");
        (pair, pods)
    }

    /// Gives each host its Node, its agent and a pod.
    pub fn join(&self, addresses: [Vec<IpAddr>; 2], flags: &str) -> [Pod; 2] {
        for side in BOTH {
            self.register(side, NAMES[side], &addresses[side]);
            self.start(side, flags);
        }
        BOTH.map(|side| retry("a pod starts", || self.try_pod(side)))
    }

    pub fn host(&self, side: usize) -> Host<'_> {
        self.cluster.host(NAMES[side])
    }

    pub fn on_both(&self, script: &str) {
        BOTH.into_iter().for_each(|side| _ = self.host(side).run(script));
    }

    pub fn register(&self, side: usize, name: &str, addresses: &[IpAddr]) {
        let ranges = [format!("10.244.{}.0/24", side + 1), format!("fd00:244:0:{}::/64", side + 1)];
        let addresses = Vec::from_iter(addresses.iter().map(IpAddr::to_string));
        self.create(&node(
            name,
            &ranges.each_ref().map(String::as_str),
            &Vec::from_iter(addresses.iter().map(String::as_str)),
        ));
    }

    pub fn create(&self, object: &Value) {
        self.cluster.try_kubectl(["create", "--filename=-"], &object.to_string()).unwrap();
    }

    pub fn set_status(&self, node: &str, status: &Value) {
        let patch = json!({"status": status}).to_string();
        self.cluster
            .try_kubectl(["patch", "node", node, "--subresource=status", "--type=merge", "--patch", &patch], "")
            .unwrap();
    }

    /// Starts an agent in place of any other. It has only the capabilities that the manifest gives it.
    pub fn start(&self, side: usize, flags: &str) {
        self.start_with(side, "-all,+bpf,+net_admin,+net_raw", flags);
    }

    pub fn start_with(&self, side: usize, capabilities: &str, flags: &str) {
        self.stop(side);
        let program = binary!("podwire");
        let args =
            ["--bounding-set", capabilities, program.to_str().unwrap(), "agent", "--metrics-bind-address=127.0.0.1:0"];
        let args = args.into_iter().chain(flags.split_whitespace());
        self.agents.borrow_mut()[side] = Some(Daemon::start_on(&self.host(side), Path::new("setpriv"), args));
    }

    pub fn start_kube_proxy(&self, side: usize, mode: &str) -> Daemon {
        let flags = format!(
            "--proxy-mode={mode} --detect-local-mode=NodeCIDR --conntrack-max-per-core=0 --oom-score-adj=0 --kubeconfig={}",
            self.cluster.kubeconfig().display()
        );
        Daemon::start_on(&self.host(side), &tools_dir().join("bin/kube-proxy"), flags.split(' '))
    }

    pub fn stop(&self, side: usize) {
        if let Some(mut agent) = self.agents.borrow_mut()[side].take() {
            assert!(agent.stop().success());
        }
    }

    pub fn kill(&self, side: usize) {
        self.agents.borrow_mut()[side] = None;
    }

    pub fn with_agent<T>(&self, side: usize, work: impl FnOnce(&Daemon) -> T) -> T {
        work(self.agents.borrow()[side].as_ref().expect("an agent"))
    }

    pub fn signal(&self, side: usize, signal: Signal) {
        self.with_agent(side, |agent| agent.signal(signal));
    }

    pub fn page(&self, side: usize, path: &str) -> String {
        self.with_agent(side, |agent| page_on(&self.host(side), agent, path))
    }

    pub fn try_pod(&self, side: usize) -> Result<Pod, String> {
        self.host(side).try_run(&format!("test -e {CONFIG}"))?;
        let name = format!("p{}", self.pod_count.replace(self.pod_count.get() + 1));
        let spec = json!({"nodeName": NAMES[side], "containers": [{"name": "c", "image": "none"}]});
        self.create(&json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}));
        let result: Value = serde_json::from_str(&self.call(side, "ADD", &name)?).unwrap();
        let address = |ip: &Value| text(&ip["address"]).split('/').next().unwrap().parse().unwrap();
        let netns = Netns::at(self.host(side).path(&format!("/run/netns/{name}")));
        Ok(Pod { name, netns, addresses: items(&result["ips"]).iter().map(address).collect() })
    }

    pub fn call(&self, side: usize, verb: &str, name: &str) -> Result<String, String> {
        let list: Value = serde_json::from_str(&self.host(side).try_run(&format!("cat {CONFIG}"))?).unwrap();
        let mut config = list["plugins"][0].clone();
        (config["name"], config["cniVersion"]) = (list["name"].clone(), list["cniVersion"].clone());
        self.host(side).try_run(&format!(
            "[ -e /run/netns/{name} ] || ip netns add {name}
             echo '{config}' | CNI_COMMAND={verb} CNI_CONTAINERID={name} CNI_IFNAME=eth0 CNI_NETNS=/run/netns/{name} \
             CNI_ARGS='IgnoreUnknown=1;K8S_POD_NAMESPACE=default;K8S_POD_NAME={name}' /opt/cni/bin/podwire"
        ))
    }

    /// Whether a pod can be started and stopped.
    pub fn takes_pods(&self, side: usize) -> bool {
        self.try_pod(side).is_ok_and(|pod| self.call(side, "DEL", &pod.name).is_ok())
    }

    pub fn podwire(&self, side: usize, line: &str) -> Output {
        self.host(side).command(binary!("podwire")).args(line.split_whitespace()).output().unwrap()
    }

    pub fn report(&self, side: usize, line: &str) -> Value {
        let output = self.podwire(side, &format!("{line} --output json"));
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"))
    }

    /// Every finding of `doctor` that is neither fine nor skipped.
    pub fn findings(&self, side: usize) -> Vec<Value> {
        let report = self.report(side, "doctor");
        let matters = |it: &&Value| it["severity"] != "ok" && it["severity"] != "skipped";
        let findings = Vec::from_iter(items(&report["findings"]).iter().filter(matters).cloned());
        assert_eq!(report["healthy"], findings.iter().all(|it| it["severity"] == "warning"), "{report:#}");
        findings
    }

    /// Waits for a Warning about a node that has these words, and returns it.
    #[track_caller]
    pub fn warning(&self, name: &str, reason: &str, words: &str) -> String {
        retry(&format!("{name} has a Warning {reason} with {words:?}"), || {
            let events =
                self.cluster.get(&format!("events --field-selector involvedObject.name={name},reason={reason}"));
            let mut messages = items(&events["items"]).iter().map(|event| text(&event["message"]));
            messages.find(|it| it.contains(words)).map(String::from).ok_or_else(|| events["items"].to_string())
        })
    }

    /// Waits until neither `status` nor `doctor` has anything to say on either node.
    #[track_caller]
    pub fn await_green(&self) {
        for side in BOTH {
            retry(&format!("{} is green", NAMES[side]), || {
                let mut complaints = items(&self.report(side, "status")["problems"]).to_vec();
                if complaints.is_empty() {
                    complaints = self.findings(side);
                }
                if complaints.is_empty() { Ok(()) } else { Err(format!("{complaints:#?}")) }
            });
            assert!(self.page(side, "/readyz").contains("200"));
        }
    }

    #[track_caller]
    pub fn await_path(&self, path: &str) {
        for side in BOTH {
            retry(&format!("the path is {path}"), || {
                let peers = self.report(side, "status")["peers"].take();
                let is_right = |it: &Value| it["path"] == path && !it["mtu"].is_null();
                (items(&peers).len() == 2 && items(&peers).iter().all(is_right)).then_some(()).ok_or(peers.to_string())
            });
        }
    }

    /// Everything that pods and nodes may expect of each other, in both families, and then that all is green.
    #[track_caller]
    pub fn assert_sound(&self, pods: &[Pod; 2]) {
        retry("pods talk", || talk(pods).then_some(()).ok_or_else(String::new));
        let outside = self.cluster.host("outside");
        for (side, family) in BOTH.into_iter().flat_map(|side| [(side, 0), (side, 1)]) {
            let (near, far, host) = (&pods[side], &pods[1 - side], self.host(side).netns());
            assert_eq!(near.netns.reaches(&far.netns, far.addresses[family]), near.addresses[family]);
            near.netns.upload(&far.netns, far.addresses[family], 1 << 18);
            assert!(carries(near, far, family, 4000), "datagrams from {}", near.addresses[family]);
            near.netns.reaches(&outside.netns(), outside.addresses()[family]);
            let own = text(&self.report(side, "status")["node"]["addresses"][family]).parse().unwrap();
            near.netns.reaches(&host, own);
            for pod in [near, far] {
                host.dial(Protocol::Tcp, pod.addresses[family], 81).from(own, 0).arrives(&pod.netns, 81);
            }
        }
        self.await_green();
    }
}

/// Whether connections open both ways in both families, and carry packets of full size.
pub fn talk(pods: &[Pod; 2]) -> bool {
    [(0, 0), (0, 1), (1, 0), (1, 1)].into_iter().all(|(side, family)| {
        let (near, far) = (&pods[side], &pods[1 - side]);
        let listener = far.netns.enter(|| TcpListener::bind((far.addresses[family], 0))).unwrap();
        let connect = || TcpStream::connect_timeout(&listener.local_addr()?, patience(Duration::from_millis(1500)));
        near.netns.enter(connect).is_ok() && carries(near, far, family, 4000)
    })
}

/// The first datagram may only teach the sender the path's MTU.
pub fn carries(near: &Pod, far: &Pod, family: usize, size: usize) -> bool {
    let bind = |pod: &Pod| pod.netns.enter(|| UdpSocket::bind(SocketAddr::new(pod.addresses[family], 0))).unwrap();
    let (sender, receiver) = (bind(near), bind(far));
    receiver.set_read_timeout(Some(patience(Duration::from_millis(400)))).unwrap();
    (0..3).any(|_| {
        let _ = sender.send_to(&vec![0; size], receiver.local_addr().unwrap());
        receiver.recv(&mut vec![0; size]).is_ok_and(|length| length == size)
    })
}
