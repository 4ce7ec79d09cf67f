//! A cluster that has been given its network as a user would give it, with a pod on each node.

use std::net::IpAddr;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use testkit::cluster::{Cluster, Options, retry};
use testkit::{Netns, binary, items, text};

use crate::web::{self, PORT};

pub const HOST_PORT: u16 = 8080;

pub struct Site {
    pub cluster: Cluster,
    pub families: usize,
    pub serves_services: bool,
}

impl Site {
    /// Every node has the image, strict `rp_filter`, and no plugin at all.
    pub fn bare(options: Options) -> Self {
        let families = if options.dual_stack { 2 } else { 1 };
        let site = Self { cluster: Cluster::up(options), families, serves_services: options.no_kube_proxy };
        let archive = binary!("podwire").with_file_name("podwire-image.tar");
        assert!(archive.is_file(), "{} is missing; run this with `cargo xtask test e2e`", archive.display());
        for node in (1..=options.nodes).map(|number| site.cluster.host(&format!("node{number}"))) {
            assert_eq!(node.run("ls -A /opt/cni/bin"), "");
            node.run("sysctl -qw net.ipv4.conf.all.rp_filter=1");
            node.run(&format!("ctr --namespace k8s.io images import '{}'", archive.display()));
        }
        site
    }

    /// `prepare` runs on the [bare](Self::bare) nodes. Where no kube-proxy runs, the agents serve Services.
    pub fn up(mut options: Options, flags: &str, prepare: impl FnOnce(&Cluster)) -> Self {
        options.no_kube_proxy |= std::env::var_os("PODWIRE_TEST_NO_KUBE_PROXY").is_some();
        let site = Self::bare(options);
        prepare(&site.cluster);
        site.apply_manifest(flags);
        site.cluster.kubectl("wait nodes --all --for condition=Ready --timeout 90s");

        web::prepare(&site.cluster);
        let mut service = web::service("far");
        service["spec"]["type"] = json!("NodePort");
        let items = [published("near", "node1"), published("far", "node2"), service];
        site.cluster.apply(&json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string());
        site
    }

    /// Returns once every agent is the new one, and ready.
    pub fn apply_manifest(&self, flags: &str) {
        let server = self.cluster.host("control").addresses()[0];
        let more =
            if self.serves_services { format!("--services --api-server https://{server}:6443") } else { String::new() };
        self.cluster.apply(&manifest(&format!("{flags} {more}")));
        self.await_rollout();
    }

    pub fn await_rollout(&self) {
        self.cluster.kubectl("--namespace kube-system rollout status daemonset/podwire --timeout 120s");
    }

    pub fn pod(&self, name: &str) -> Pod {
        let addresses = web::ready(&self.cluster, name);
        assert_eq!(addresses.len(), self.families);
        let node = self.cluster.host(text(&self.cluster.get(&format!("pod {name}"))["spec"]["nodeName"]));
        let sandboxes = std::fs::read_dir(node.path("/run/netns")).expect("the runtime's namespaces").flatten();
        let is_its = |netns: &Netns| netns.run("ip -brief address").contains(&format!(" {}/", addresses[0]));
        let netns = sandboxes.map(|file| Netns::at(file.path())).find(is_its).expect("the pod's namespace");
        Pod { netns, addresses }
    }

    /// The agent's pod on a node, as `pod/NAME`.
    pub fn agent(&self, node: &str) -> String {
        let selector = format!("--selector app.kubernetes.io/component=agent --field-selector spec.nodeName={node}");
        self.cluster.kubectl(&format!("--namespace kube-system get pods {selector} --output name"))
    }

    /// What `podwire status` says in the agent's pod.
    pub fn status(&self, node: &str) -> Result<Value, String> {
        let pod = self.agent(node);
        let line = format!("--namespace kube-system exec {pod} -- podwire status --output json");
        Ok(serde_json::from_str(&self.cluster.try_kubectl(line.split_whitespace(), "")?).expect("JSON"))
    }

    /// Waits until each node reaches the other by `path` in every family, by its own account and the kernel's.
    #[track_caller]
    pub fn await_paths(&self, path: &str) {
        for node in ["node1", "node2"] {
            let peers = retry(&format!("{node} uses the path {path}"), || {
                let peers = self.status(node)?["peers"].take();
                let is_right =
                    items(&peers).len() == self.families && items(&peers).iter().all(|it| it["path"] == path);
                if is_right { Ok(peers) } else { Err(peers.to_string()) }
            });
            for peer in items(&peers) {
                let first = text(&peer["range"]).split('/').next().expect("an address");
                let route = self.cluster.host(node).run(&format!("ip route get {first}"));
                assert!(route.contains(if path == "direct" { " dev eth0 " } else { " dev podwire0 " }), "{route}");
            }
        }
    }
}

pub struct Pod {
    pub netns: Netns,
    pub addresses: Vec<IpAddr>,
}

pub fn manifest(flags: &str) -> String {
    manifest_from(&binary!("podwire"), flags)
}

pub fn manifest_from(program: &Path, flags: &str) -> String {
    let output = Command::new(program).arg("manifest").args(flags.split_whitespace()).output();
    let output = output.expect("a program");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).expect("text")
}

pub fn published(name: &str, node: &str) -> Value {
    let mut pod = web::pod(name, node);
    pod["spec"]["containers"][0]["ports"] = json!([{"containerPort": PORT, "hostPort": HOST_PORT}]);
    pod
}
