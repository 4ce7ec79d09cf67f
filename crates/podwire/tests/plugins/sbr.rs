//! `sbr`.

use serde_json::{Value, json};
use testkit::Family::{V4, V6};
use testkit::Protocol::Tcp;
use testkit::harness::Test;

use crate::support::*;

pub fn tests() -> Vec<Test> {
    testkit::tests![each_source_leaves_by_its_own_link, keys_choose_the_table_the_gateway_and_the_hints]
}

fn with_sbr(keys: Value) -> Value {
    list([on_segment("macvlan", json!({})), merge(json!({"type": "sbr"}), keys)])
}

fn each_source_leaves_by_its_own_link() {
    let host = host();
    let first = host.network(list([ptp(json!({"ipMasq": true}))])).named("first").start("a");
    let rules = || first.run("ip rule") + &first.run("ip -6 rule");
    let (before, network) = (rules(), host.network(with_sbr(json!({}))));
    let second = network.attach(first.interface("net1"));
    for family in [V4, V6] {
        let (far, own) = (host.outside_address(family), second.address(family));
        assert_eq!(first.reaches(&host.outside, far), host.address(family));
        assert_eq!(second.dial(Tcp, far, 80).from(own, 0).arrives(&host.outside, 80), own);
    }
    network.check(&second).succeeds();
    second.run("ip rule delete table 100");
    network.check(&second).fails(code::MISMATCH, &["192.0.2.100"]);
    network.del(&second).succeeds();
    assert_eq!(rules(), before);
}

fn keys_choose_the_table_the_gateway_and_the_hints() {
    let host = host();
    let pod = host.network(with_sbr(json!({"table": 7}))).start("a");
    assert!(pod.run("ip rule").contains("from 192.0.2.100 lookup 7") && pod.run("ip route").contains("default"));

    let network = host.network(with_sbr(json!({"gateways": ["192.0.2.9"], "addSourceHints": true})));
    let pod = network.start("b");
    network.check(&pod).succeeds();
    assert!(pod.run("ip route show table 100").contains("default via 192.0.2.9"));
    assert_eq!(pod.run("ip route").trim(), "192.0.2.0/24 dev eth0 scope link src 192.0.2.101");

    let pod = host.pod("c");
    host.network(with_sbr(json!({"gateways": ["10.99.0.1"]}))).add(&pod).fails(code::KERNEL, &["10.99.0.1"]);
    assert!(!pod.run("ip rule").contains("192.0.2") && pod.run("ip route").contains("default via 192.0.2.1"));
}
