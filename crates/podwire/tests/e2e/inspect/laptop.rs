//! A machine that has only a kubeconfig, and a cluster with a stand-in for its DNS.

use std::net::{SocketAddr, UdpSocket};
use std::path::PathBuf;
use std::process::{Command, Output};
use std::thread;

use serde_json::{Value, json};
use testkit::cluster::retry;
use testkit::{binary, items, text};

use crate::agent::site::{Pod, Site};
use crate::controller::assert_mentions;
use crate::install::sign_in;

pub struct Laptop<'a> {
    pub site: &'a Site,
    pub near: Pod,
    pub far: Pod,
    pub resolver: SocketAddr,
    kubeconfig: PathBuf,
}

impl<'a> Laptop<'a> {
    /// The pod `far` echoes the queries of the Service `kube-dns`.
    pub fn new(site: &'a Site) -> Self {
        let (cluster, near, far) = (&site.cluster, site.pod("near"), site.pod("far"));
        cluster.apply(include_str!("../../../../../deploy/inspector-role.yaml"));
        cluster.kubectl("create serviceaccount --namespace kube-system operator");
        for (kind, place) in [("clusterrole", ""), ("role", "--namespace kube-system")] {
            cluster.kubectl(&format!(
                "create {kind}binding operator --{kind} podwire-inspector --serviceaccount kube-system:operator {place}"
            ));
        }
        let socket = far.netns.enter(|| UdpSocket::bind((far.addresses[0], 53))).unwrap();
        thread::spawn(move || {
            let mut query = [0; 512];
            while let Ok((length, client)) = socket.recv_from(&mut query) {
                let _ = socket.send_to(&query[..length], client);
            }
        });
        let (ports, labels) =
            (json!([{"port": 53, "protocol": "UDP"}]), json!({"kubernetes.io/service-name": "kube-dns"}));
        let metadata = json!({"name": "kube-dns", "namespace": "kube-system", "labels": labels});
        cluster.apply(
            &json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"ports": ports}}).to_string(),
        );
        let slice = json!({
            "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "metadata": metadata, "addressType": "IPv4",
            "ports": ports, "endpoints": [{"addresses": [far.addresses[0]]}],
        });
        cluster.apply(&slice.to_string());
        let resolver =
            (crate::web::addresses(cluster, "service/kube-dns --namespace kube-system", ".spec.clusterIPs[*]")[0], 53)
                .into();
        Self { site, near, far, resolver, kubeconfig: sign_in(cluster, "operator", "operator") }
    }

    pub fn command(&self, line: &str) -> Command {
        let mut command = self.site.cluster.host("outside").command(binary!("podwire"));
        command.args(line.split_whitespace()).arg("--kubeconfig").arg(&self.kubeconfig);
        command
    }

    /// What it prints on both streams, which is shown with `--nocapture`, and its status.
    pub fn run(&self, line: &str) -> (String, i32) {
        let Output { status, stdout, stderr } = self.command(line).output().unwrap();
        let printed = String::from_utf8([stderr, stdout].concat()).unwrap();
        println!("$ podwire {line}\n{printed}");
        (printed, status.code().unwrap())
    }

    /// Repeats a command until it has this status, and returns its JSON. Nodes hear of a change a moment later.
    #[track_caller]
    pub fn await_report(&self, line: &str, wanted: i32) -> Value {
        retry(&format!("`podwire {line}` exits with {wanted}"), || {
            let Output { status, stdout, stderr } = self.command(&format!("{line} --output json")).output().unwrap();
            match serde_json::from_slice(&stdout) {
                Ok(report) if status.code() == Some(wanted) => Ok(report),
                _ => Err(String::from_utf8([stderr, stdout].concat()).unwrap()),
            }
        })
    }

    #[track_caller]
    pub fn await_health(&self) {
        assert_eq!(self.await_report("check", 0)["healthy"], true);
    }

    /// Waits until `check` has one fault, which is of these nodes and has these words. Returns its cure.
    #[track_caller]
    pub fn await_fault(&self, nodes: &[&str], words: &str) -> String {
        retry(&format!("the one fault is {words:?} on {nodes:?}"), || {
            let report = self.await_report("check", 1);
            let is_bad = |it: &&Value| it["severity"] == "fault" || it["severity"] == "unknown";
            match Vec::from_iter(items(&report["findings"]).iter().filter(is_bad))[..] {
                [it] if it["nodes"] == json!(nodes) && text(&it["message"]).contains(words) => {
                    Ok(text(&it["cure"]).into())
                }
                _ => Err(format!("{report:#}")),
            }
        })
    }

    /// The step that fails in a trace from `near`, with these words. `place` is as in `node1 firewall`.
    #[track_caller]
    pub fn failed_step(&self, to: &str, place: &str, words: &str) -> Value {
        let report = self.await_report(&format!("trace default/near {to}"), 1);
        assert_eq!(report["reaches"], false);
        let is_it = |it: &&Value| {
            let found = format!("{} {}", it["node"].as_str().unwrap_or("-"), text(&it["stage"]));
            it["outcome"] == "fail" && found == place && text(&it["detail"]).contains(words)
        };
        items(&report["steps"])
            .iter()
            .find(is_it)
            .unwrap_or_else(|| panic!("no {place} says {words:?}: {report:#}"))
            .clone()
    }
}

pub fn check_the_way_to_the_agents(laptop: &Laptop<'_>) {
    let says = |line: &str, status, words: &[&str]| {
        let (printed, found) = laptop.run(line);
        assert_mentions(&printed, words);
        assert_eq!(found, status, "{printed}");
    };
    says("check", 0, &["asked 3 of 3 nodes", "6 paths", "the cluster's DNS answers on 3 nodes", "is healthy"]);
    says("status node2", 0, &["default/far", "fast path"]);
    says("doctor --node node1", 0, &["answer at full size"]);
    says("policy drops node1 --once", 0, &["node node1: no pod on this node is isolated"]);
    says("status node9", 1, &["node node9 gives no answer"]);
    laptop.await_report("trace default/near svc/default/far --port 80", 0);
    says(
        "trace default/near svc/default/far --port 80",
        0,
        &["this node translates", "observed", "worked out", "gets through"],
    );
    for (from, to) in [
        ("default/near".to_owned(), laptop.far.addresses[1].to_string()),
        ("default/near".into(), "default/near".into()),
        ("default/near".into(), laptop.site.cluster.host("outside").addresses()[0].to_string()),
        (laptop.site.cluster.host("node3").addresses()[0].to_string(), "default/far".into()),
    ] {
        assert_eq!(laptop.await_report(&format!("trace {from} {to} --port 80"), 0)["reaches"], true);
    }
    laptop.await_report(&format!("trace default/near {} --port 53/udp", laptop.resolver.ip()), 0);
    let unknown = laptop.await_report("trace default/nea default/far --port 80", 2);
    assert!(unknown["reaches"].is_null() && text(&unknown["steps"][0]["detail"]).contains("did you mean default/near"));

    let (outside, program) = (laptop.site.cluster.host("outside"), binary!("podwire"));
    let as_plugin = "PATH=/run/plugins:$PATH kubectl podwire check";
    let printed = outside
        .run(&format!("mkdir /run/plugins; ln -s '{}' /run/plugins/kubectl-podwire; {as_plugin}", program.display()));
    assert_mentions(&printed, &["is healthy"]);
    let stranger = sign_in(&laptop.site.cluster, "stranger", "default");
    let refusal = outside.command(program).args(["check", "--kubeconfig"]).arg(stranger).output().unwrap();
    assert_eq!((refusal.status.code(), &refusal.stdout[..]), (Some(2), &[][..]));
    assert_mentions(
        &String::from_utf8(refusal.stderr).unwrap(),
        &["list nodes", "create pods/exec in namespace kube-system"],
    );
}
