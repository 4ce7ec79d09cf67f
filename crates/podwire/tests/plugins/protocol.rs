//! Versions, verbs and the shape of results.

use serde_json::{Value, json};
use testkit::Protocol::Tcp;
use testkit::harness::Test;
use testkit::{Family, Host, items};

use crate::support::*;

const VERSIONS: [&str; 7] = ["0.1.0", "0.2.0", "0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"];

pub fn tests() -> Vec<Test> {
    testkit::tests![
        every_plugin_lists_its_versions,
        a_chain_works_and_answers_in_every_version,
        a_missing_version_means_the_first,
        an_unknown_version_is_refused,
        a_verb_is_refused_in_versions_before_its_own,
        a_chained_plugin_with_nothing_to_do_passes_the_result_on,
    ]
}

fn every_plugin_lists_its_versions() {
    let host = host();
    for plugin in Host::PLUGINS {
        let answer = host.call("VERSION", plugin).send(&json!({"cniVersion": "1.1.0"})).succeeds();
        assert_eq!(answer["cniVersion"], "1.1.0");
        // Results before 0.3.0 name no interfaces, so bandwidth has nothing to shape in them.
        let required = match plugin {
            "bandwidth" => &VERSIONS[2..],
            "firewall" => &VERSIONS[4..],
            _ => &VERSIONS,
        };
        let required: Vec<Value> = required.iter().map(|&version| version.into()).collect();
        assert!(items(&answer["supportedVersions"]).ends_with(&required), "{plugin}: {answer}");
    }
}

fn a_chain_works_and_answers_in_every_version() {
    let host = host();
    let pod = publishing(host.pod("a"), 8080).with("ips", json!(["10.80.0.9", "fd00:80::9"]));
    for version in VERSIONS {
        println!("in version {version}");
        let network = host.network(list([bridge(json!({})), portmap(json!({}))])).speaking(version);
        let pod = network.attach(pod.clone());
        assert_shape(&pod.result, version);
        host.outside.dial(Tcp, host.address(Family::V4), 8080).arrives(&pod, 80);
        if version >= "0.4.0" {
            assert_eq!(network.check(&pod).succeeds(), Value::Null);
        }
        assert_eq!(network.del(&pod).succeeds(), Value::Null);
    }
    host.assert_clean();
}

fn assert_shape(result: &Value, version: &str) {
    assert_eq!(result["cniVersion"], version);
    if version < "0.3.0" {
        let ip4 = json!({"ip": "10.80.0.9/24", "gateway": "10.80.0.1", "routes": [{"dst": "0.0.0.0/0"}]});
        let ip6 = json!({"ip": "fd00:80::9/64", "gateway": "fd00:80::1", "routes": [{"dst": "::/0"}]});
        assert_eq!([&result["ip4"], &result["ip6"]], [&ip4, &ip6]);
        assert!(result["ips"].is_null() && result["interfaces"].is_null(), "{result}");
        return;
    }
    let mut ips = json!([
        {"address": "10.80.0.9/24", "gateway": "10.80.0.1", "interface": 2},
        {"address": "fd00:80::9/64", "gateway": "fd00:80::1", "interface": 2},
    ]);
    if version < "1.0.0" {
        ips[0]["version"] = "4".into();
        ips[1]["version"] = "6".into();
    }
    assert_eq!(result["ips"], ips);
    assert_eq!(result["routes"], json!([{"dst": "0.0.0.0/0"}, {"dst": "::/0"}]));
    assert_eq!(result["interfaces"][2]["mtu"], if version < "1.1.0" { Value::Null } else { json!(1500) });
}

fn a_missing_version_means_the_first() {
    let host = host();
    let pod = host.network(json!({"name": "pods", "plugins": [ptp(json!({}))]})).start("a");
    assert_eq!(pod.result["cniVersion"], "0.1.0");
    assert_eq!(pod.result["ip4"]["ip"], "10.80.0.2/24");
}

fn an_unknown_version_is_refused() {
    let host = host();
    let pod = host.pod("a");
    for version in ["0.5.0", "2.0.0"] {
        host.network(list([bridge(json!({}))])).speaking(version).add(&pod).fails(code::VERSION, &[version]);
    }
    host.assert_clean();
}

fn a_verb_is_refused_in_versions_before_its_own() {
    let host = host();
    let speaking = |version| host.network(list([bridge(json!({}))])).speaking(version);
    let pod = speaking("0.3.1").start("a");

    let error = speaking("0.3.1").check(&pod).fails(code::VERSION, &["CHECK"]);
    assert_eq!(error["cniVersion"], "0.3.1");
    speaking("1.0.0").status().fails(code::VERSION, &["STATUS"]);
    speaking("1.0.0").gc(&[]).fails(code::VERSION, &["GC"]);
    assert!(pod.has_link("eth0"));
}

fn a_chained_plugin_with_nothing_to_do_passes_the_result_on() {
    let host = host();
    let pod = host.pod("a");
    let previous = json!({
        "cniVersion": "1.1.0",
        "interfaces": [{"name": "eth0", "mtu": 9000, "sandbox": pod.netns_path, "pciID": "0000:00:1f.6"}],
        "ips": [{"address": "10.80.0.2/24", "gateway": "10.80.0.1", "interface": 0}],
        "routes": [{"dst": "10.9.0.0/16", "gw": "10.80.0.7", "mtu": 1400, "advmss": 1360, "priority": 5, "table": 7}],
        "dns": {"nameservers": ["10.96.0.10"], "domain": "local", "search": ["svc.local"], "options": ["ndots:5"]},
    });
    for plugin in ["loopback", "portmap", "bandwidth"] {
        let config = request(json!({"type": plugin, "prevResult": previous}));
        assert_eq!(host.call("ADD", plugin).about(&pod).send(&config).succeeds(), previous, "{plugin}");
    }
}
