//! `install-cni` on a node that is in use.

use std::process::Stdio;
use std::thread;

use serde_json::json;
use testkit::harness::{Need, Test, is_slow, reference_dir};
use testkit::{Host, binary, items};

use crate::support::{self, Judge, bridge, podwire, portmap, same_content};

pub fn tests() -> Vec<Test> {
    testkit::tests![
        a_running_plugin_is_replaced_while_pods_come_and_go.needs(Need::Reference),
        rollback_names_the_pods_whose_rules_would_stay,
    ]
}

const INSTALL: &str = "install-cni --bin-dir /run/plugins";

fn host() -> Host {
    let host = support::host();
    host.sh(&format!("cp '{}' /run/bin/podwire-cni", binary!("podwire-cni").display()));
    host
}

fn a_running_plugin_is_replaced_while_pods_come_and_go() {
    let host = host();
    let reference = reference_dir();
    host.sh(&format!("mkdir /run/plugins; cd '{}'; cp bridge host-local portmap /run/plugins", reference.display()));
    let hold = || {
        let mut command = host.command("/run/plugins/portmap");
        command.envs(["CNI_CONTAINERID", "CNI_NETNS", "CNI_IFNAME", "CNI_PATH"].map(|name| (name, "x")));
        command.env("CNI_COMMAND", "ADD").stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap()
    };
    let mut plugin = bridge();
    plugin["ipMasq"] = false.into();
    let network = host.network(json!({"cniVersion": "1.0.0", "name": "pods", "plugins": [plugin, portmap()]}));

    let mut held = vec![hold()];
    thread::scope(|scope| {
        let pods = scope.spawn(|| {
            for serial in 0..if is_slow() { 4 } else { 25 } {
                network.del(&network.start(&format!("pod{serial}"))).succeeds();
            }
        });
        loop {
            podwire(&host, INSTALL).succeeds();
            held.push(hold());
            host.sh("echo upgrade >>/run/bin/podwire-cni");
            podwire(&host, INSTALL).succeeds();
            assert!(same_content(&host, "/run/plugins/portmap", "/run/bin/podwire-cni"));
            podwire(&host, INSTALL).arg("--rollback").succeeds();
            if pods.is_finished() {
                break;
            }
        }
    });
    assert!(same_content(&host, "/run/plugins/portmap", reference.canonicalize().unwrap().join("portmap")));
    assert_eq!(host.leases("pods"), [""; 0]);
    for mut plugin in held {
        assert_eq!(plugin.try_wait().unwrap(), None, "it was running all along");
        plugin.wait().unwrap();
    }
}

fn rollback_names_the_pods_whose_rules_would_stay() {
    let host = host();
    podwire(&host, INSTALL).succeeds();
    let mut plugin = bridge();
    plugin["ipMasq"] = false.into();
    let network = host.network(json!({"cniVersion": "1.0.0", "name": "pods", "plugins": [plugin, portmap()]}));
    let named =
        |id, name| host.pod(id).with_args(&format!("IgnoreUnknown=1;K8S_POD_NAMESPACE=shop;K8S_POD_NAME={name}"));
    network.attach(named("a", "web").with("portMappings", json!([{"hostPort": 8080, "containerPort": 80}])));
    network.attach(named("b", "worker"));

    let said = podwire(&host, INSTALL).arg("--rollback").succeeds();
    assert!(said.contains("shop/web") && said.contains("nft delete table inet podwire"), "{said}");
    assert!(!said.contains("worker"), "{said}");
    let report = podwire(&host, INSTALL).args(["--rollback", "--output", "json"]).json(0);
    let [pod] = items(&report["podsWithRules"]) else { panic!("{report}") };
    assert_eq!((&pod["pod"]["name"], &pod["containerID"]), (&json!("web"), &json!("a")));
}
