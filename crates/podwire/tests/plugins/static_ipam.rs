//! `static`.

use serde_json::json;
use testkit::harness::Test;

use crate::support::*;

pub fn tests() -> Vec<Test> {
    testkit::tests![variables_add_addresses_and_the_runtime_replaces_them]
}

fn variables_add_addresses_and_the_runtime_replaces_them() {
    let host = host();
    let ipam = json!({"type": "static", "addresses": [{"address": "10.1.0.5/24"}], "dns": {"domain": "lan"}});
    let plugin = json!({"type": "static", "capabilities": {"ips": true}, "ipam": ipam});
    let (network, pod) =
        (host.network(list([plugin.clone()])), host.pod("a").with_args("IP=10.2.0.5/24,fd00::5/64;GATEWAY=10.2.0.1"));
    let result = network.add(&pod).succeeds();
    let ips = json!([{"address": "10.1.0.5/24"}, {"address": "10.2.0.5/24", "gateway": "10.2.0.1"}, {"address": "fd00::5/64"}]);
    assert_eq!((&result["ips"], &result["dns"]), (&ips, &json!({"domain": "lan"})));

    let overridden = host.network(list([merge(plugin, json!({"args": {"cni": {"ips": ["10.3.0.5/24"]}}}))]));
    assert_eq!(addresses(&overridden.add(&pod).succeeds()), ["10.3.0.5/24"]);
    let chosen = overridden.attach(pod.clone().with("ips", json!(["10.4.0.5/24"])));
    assert_eq!(addresses(&chosen.result), ["10.4.0.5/24"]);
    overridden.check(&chosen).succeeds();
    overridden.check(&chosen.with("ips", json!(["10.5.0.5/24"]))).fails(code::MISMATCH, &["10.5.0.5/24"]);
    network.add(&pod.with_args("IP=10.2.0.5")).fails(code::ENVIRONMENT, &["CNI_ARGS IP", "10.1.0.5/24"]);
}
