//! The `loopback` plugin.

use serde_json::json;
use testkit::harness::Test;

use crate::support::*;

pub fn tests() -> Vec<Test> {
    testkit::tests![lo_is_up_from_add_to_del, only_the_addresses_that_lo_has_are_reported, a_foreign_address_is_refused]
}

fn lo_is_up_from_add_to_del() {
    let host = host();
    let network = host.network(list([json!({"type": "loopback"})])).speaking("1.0.0");
    let pod = network.start("a");

    let lo = json!({"name": "lo", "mac": "00:00:00:00:00:00", "sandbox": pod.netns_path});
    assert_eq!(pod.result["interfaces"], json!([lo]));
    assert_eq!(addresses(&pod.result), ["127.0.0.1/8", "::1/128"]);
    pod.reaches(&pod, ip("127.0.0.1"));
    pod.reaches(&pod, ip("::1"));
    network.check(&pod).succeeds();

    network.del(&pod).succeeds();
    assert!(!pod.link("lo").is("UP"));
    network.check(&pod).fails(code::MISMATCH, &["lo"]);
}

fn only_the_addresses_that_lo_has_are_reported() {
    let host = host();
    let pod = host.pod("a");
    pod.set_sysctl("ipv6/conf/lo/disable_ipv6", "1");
    let result = host.network(list([json!({"type": "loopback"})])).add(&pod).succeeds();
    assert_eq!(addresses(&result), ["127.0.0.1/8"]);
}

fn a_foreign_address_is_refused() {
    let host = host();
    let pod = host.pod("a");
    pod.run("ip address add 10.9.9.9/32 dev lo");
    host.network(list([json!({"type": "loopback"})])).add(&pod).fails(code::CONFLICT, &["10.9.9.9"]);
}
