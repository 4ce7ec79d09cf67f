//! `flannel`.

use serde_json::{Value, json};
use testkit::Family::{V4, V6};
use testkit::harness::Test;

use crate::support::*;

const FILE: &str = "/run/flannel/subnet.env";

pub fn tests() -> Vec<Test> {
    testkit::tests![
        the_delegate_is_configured_from_the_subnet_file,
        without_a_usable_subnet_file_add_says_try_again_and_del_succeeds,
        del_and_gc_work_whatever_has_become_of_the_files,
        another_partys_delegate_is_run,
    ]
}

fn flannel(keys: Value) -> Value {
    list([merge(json!({"type": "flannel"}), keys)])
}

fn the_delegate_is_configured_from_the_subnet_file() {
    let host = host();
    let ipv6 = "FLANNEL_IPV6_NETWORK=fd00:42::/56\nFLANNEL_IPV6_SUBNET=fd00:42:0:7::1/64\n";
    host.write(FILE, SUBNET_ENV.replace("true", "false") + ipv6);
    let network = host.network(flannel(
        json!({"delegate": {"IsDefaultGateway": true}, "ipam": {"routes": [{"dst": "10.96.0.0/12"}]}}),
    ));
    let pod = network.start("a");
    assert_eq!(addresses(&pod.result), ["10.42.7.2/24", "fd00:42:0:7::2/64"]);
    assert_eq!(pod.link("eth0")["mtu"], 1450);
    assert!(["10.96.0.0/12 via", "10.42.0.0/16 via"].iter().all(|route| pod.run("ip route").contains(route)));
    for family in [V4, V6] {
        assert_eq!(pod.reaches(&host.outside, host.outside_address(family)), host.address(family));
    }
    network.status().succeeds();
    network.check(&pod).succeeds();
    pod.run("ip link set eth0 down");
    network.check(&pod).fails(code::MISMATCH, &["down"]);
    host.network(flannel(json!({"delegate": {"name": "x"}}))).add(&pod).fails(code::CONFIG, &["delegate.name"]);
}

fn without_a_usable_subnet_file_add_says_try_again_and_del_succeeds() {
    let host = host();
    let (network, pod) = (host.network(flannel(json!({}))), host.pod("a"));
    network.add(&pod).fails(code::TRY_AGAIN, &[FILE, "No such file", "flanneld"]);
    network.status().fails(code::NOT_READY, &[FILE]);
    network.del(&pod).succeeds();
    host.write(FILE, &SUBNET_ENV[..SUBNET_ENV.find("FLANNEL_MTU").expect("it is there")]);
    network.add(&pod).fails(code::TRY_AGAIN, &["FLANNEL_MTU is missing"]);
    host.write(FILE, SUBNET_ENV);
    host.network(flannel(json!({"delegate": {"mtu": 1}}))).add(&pod).fails(code::CONFIG, &["mtu"]);
    host.assert_clean();
}

fn del_and_gc_work_whatever_has_become_of_the_files() {
    let host = host();
    host.write(FILE, SUBNET_ENV);
    let network = host.network(flannel(json!({})));
    let [kept, torn, _orphan] = ["kept", "torn", "orphan"].map(|id| network.start(id));
    host.write("/run/second.env", SUBNET_ENV.replace("42", "43"));
    let second =
        host.network(flannel(json!({"subnetFile": "/run/second.env", "delegate": {"bridge": "cni1"}}))).named("second");
    let other_interface = second.attach(kept.interface("eth1"));
    host.sh(&format!("rm {FILE}; : >/var/lib/cni/flannel/torn"));
    network.del(&torn).succeeds();
    network.gc(&[&kept]).succeeds();
    assert_eq!(host.list("/var/lib/cni/flannel"), ["kept", "kept@second"]);
    network.del(&kept).succeeds();
    second.check(&other_interface).succeeds();
    second.del(&other_interface).succeeds();
    host.assert_clean();
}

fn another_partys_delegate_is_run() {
    let host = host();
    host.write(FILE, SUBNET_ENV);
    let answer = r#"{"cniVersion": "1.1.0", "ips": [{"address": "10.42.7.9/24"}]}"#;
    host.install_script(
        "other",
        &format!("read -r config; echo \"$config\" >/run/$CNI_COMMAND-$CNI_CONTAINERID; echo '{answer}'"),
    );
    let network = host.network(flannel(json!({"delegate": {"type": "other"}})));
    let pod = network.start("a");
    assert_eq!(pod.address(V4), ip("10.42.7.9"));
    host.write(FILE, SUBNET_ENV.replace("42.7", "42.8"));
    network.del(&pod).succeeds();
    let told: Value = serde_json::from_str(&host.read("/run/DEL-a")).expect("it was given JSON");
    assert!(told["ipam"]["ranges"][0][0]["subnet"] == "10.42.7.0/24" && told["isGateway"].is_null(), "{told}");
}
