//! The keys of `host-local`, and its files.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};
use testkit::harness::Test;

use crate::support::*;

pub fn tests() -> Vec<Test> {
    testkit::tests![
        each_range_set_gives_one_address,
        a_range_set_is_one_pool_that_skips_its_gateways,
        a_range_ends_before_broadcast_or_at_the_last_ipv6_address,
        a_freed_address_waits_its_turn,
        runtime_ranges_come_first,
        addresses_can_be_requested_in_three_ways,
        a_request_that_cannot_be_met_undoes_the_other_sets,
        routes_and_resolv_conf_go_into_the_result,
        leases_are_files_in_the_data_dir,
        a_lease_belongs_to_one_interface_of_one_container,
        an_old_lease_that_names_no_interface_still_matches,
    ]
}

/// The addresses that successive containers get from a range, until it is full.
fn drain(keys: Value) -> Vec<String> {
    let host = host();
    let network = host.network(list([host_local(keys)]));
    let pod = host.pod("any");
    let mut given = Vec::new();
    loop {
        let reply = network.add(&renamed(&pod, &format!("c{}", given.len())));
        if !reply.is_success() {
            reply.fails(code::RANGE_FULL, &["no IP addresses available in range set"]);
            return given;
        }
        given.push(addresses(&reply.succeeds()).join(" "));
    }
}

fn each_range_set_gives_one_address() {
    let host = host();
    let ranges = json!([[{"subnet": "fd73:300::/24"}], [{"subnet": "10.81.0.0/16", "gateway": "10.99.0.1"}]]);
    let pod = host.network(list([host_local(json!({"subnet": V4_SUBNET, "ranges": ranges}))])).start("a");
    let expected = json!([
        {"address": "10.80.0.2/24", "gateway": "10.80.0.1"},
        {"address": "fd73:300::2/24", "gateway": "fd73:300::1"},
        {"address": "10.81.0.1/16", "gateway": "10.99.0.1"},
    ]);
    assert_eq!(pod.result["ips"], expected);
}

fn a_range_set_is_one_pool_that_skips_its_gateways() {
    let first =
        json!({"subnet": V4_SUBNET, "rangeStart": "10.80.0.5", "rangeEnd": "10.80.0.7", "gateway": "10.80.0.6"});
    let given = drain(json!({"ranges": [[first, {"subnet": "10.81.0.0/30"}]]}));
    assert_eq!(given, ["10.80.0.5/24", "10.80.0.7/24", "10.81.0.2/30"]);
}

fn a_range_ends_before_broadcast_or_at_the_last_ipv6_address() {
    assert_eq!(drain(json!({"subnet": V4_SUBNET, "rangeStart": "10.80.0.254"})), ["10.80.0.254/24"]);
    assert_eq!(drain(json!({"subnet": "fd00:80::/126"})), ["fd00:80::2/126", "fd00:80::3/126"]);
}

fn a_freed_address_waits_its_turn() {
    let host = host();
    let network = host.network(list([host_local(json!({"subnet": V4_SUBNET, "rangeEnd": "10.80.0.4"}))]));
    let pod = host.pod("a");
    for expected in ["10.80.0.2/24", "10.80.0.3/24", "10.80.0.4/24", "10.80.0.2/24"] {
        assert_eq!(addresses(&network.add(&pod).succeeds()), [expected]);
        network.del(&pod).succeeds();
    }
}

fn runtime_ranges_come_first() {
    let host = host();
    let pod = host.pod("a").with("ipRanges", json!([[{"Subnet": "10.81.0.0/24", "RangeStart": "10.81.0.9"}]]));
    let result = host.network(list([host_local(json!({"subnet": V4_SUBNET}))])).add(&pod).succeeds();
    assert_eq!(addresses(&result), ["10.81.0.9/24", "10.80.0.2/24"]);

    let result = host.network(list([host_local(json!({}))])).named("bare").add(&pod).succeeds();
    assert_eq!(addresses(&result), ["10.81.0.9/24"]);
}

fn addresses_can_be_requested_in_three_ways() {
    let host = host();
    let plugin = host_local(ipam(&[V4_SUBNET, "10.81.0.0/24", V6_SUBNET]));
    let network = host.network(list([merge(plugin, json!({"args": {"cni": {"ips": ["10.81.0.8"]}}}))]));
    let pod = host.pod("a").with_args("IP=10.80.0.7").with("ips", json!(["fd00:80::9/64"]));
    assert_eq!(addresses(&network.add(&pod).succeeds()), ["10.80.0.7/24", "10.81.0.8/24", "fd00:80::9/64"]);
}

fn a_request_that_cannot_be_met_undoes_the_other_sets() {
    let host = host();
    let network = host.network(list([host_local(ipam(&[V6_SUBNET, V4_SUBNET]))]));
    let holder = network.start("holder");
    let before = host.traces();

    for (wanted, code) in [("10.80.0.2", code::CONFLICT), ("10.80.0.1", code::CONFIG), ("10.99.0.2", code::CONFIG)] {
        network.add(&renamed(&holder, "b").with("ips", json!([wanted]))).fails(code, &[wanted]);
        assert_eq!(host.traces(), before);
    }
}

fn routes_and_resolv_conf_go_into_the_result() {
    let host = host();
    let routes = json!([{"dst": "0.0.0.0/0"}, {"dst": "10.9.0.0/16", "gw": "10.80.0.7"}]);
    let plugin = host_local(json!({"subnet": V4_SUBNET, "routes": routes, "resolvConf": "/run/resolv.conf"}));
    let network = host.network(list([plugin]));
    let pod = host.pod("a");
    network.add(&pod).fails(code::IO, &["/run/resolv.conf"]);
    host.assert_clean();

    let lines = "# note\nnameserver 10.96.0.10\nnameserver fd00::a\ndomain lan\nsearch a.lan b.lan\noptions ndots:5\n";
    host.write("/run/resolv.conf", lines);
    let result = network.add(&pod).succeeds();
    assert_eq!(result["routes"], routes);
    let dns = json!({
        "nameservers": ["10.96.0.10", "fd00::a"], "domain": "lan", "search": ["a.lan", "b.lan"], "options": ["ndots:5"],
    });
    assert_eq!(result["dns"], dns);
}

fn leases_are_files_in_the_data_dir() {
    let host = host();
    let plugin = host_local(merge(ipam(&[V4_SUBNET, V6_SUBNET]), json!({"dataDir": "/run/leases"})));
    let network = host.network(list([plugin]));
    let pod = network.start("a");
    let mode = |path| fs::metadata(host.path(path)).expect("it exists").permissions().mode() & 0o777;

    let files = ["10.80.0.2", "fd00:80::2", "last_reserved_ip.0", "last_reserved_ip.1", "lock"];
    assert_eq!(host.list("/run/leases/pods"), files);
    assert_eq!(host.read("/run/leases/pods/fd00:80::2"), "a\r\neth0");
    assert_eq!(host.read("/run/leases/pods/last_reserved_ip.0"), "10.80.0.2");
    assert_eq!((mode("/run/leases/pods"), mode("/run/leases/pods/10.80.0.2")), (0o755, 0o600));

    network.del(&pod).succeeds();
    assert_eq!(host.list("/run/leases/pods"), files[2..]);
    host.assert_clean();
}

fn a_lease_belongs_to_one_interface_of_one_container() {
    let host = host();
    let network = host.network(list([host_local(json!({"subnet": V4_SUBNET}))]));
    let first = network.start("a");
    let second = network.attach(first.interface("eth1"));
    network.attach(renamed(&first, "ab"));
    network.add(&first).fails(code::CONFLICT, &["duplicate allocation is not allowed"]);

    network.del(&first).succeeds();
    assert_eq!(host.leases("pods"), ["10.80.0.3", "10.80.0.4"]);
    network.check(&second).succeeds();
    network.check(&first).fails(code::MISMATCH, &[]);
}

fn an_old_lease_that_names_no_interface_still_matches() {
    let host = host();
    let network = host.network(list([host_local(json!({"subnet": V4_SUBNET}))]));
    host.write(&format!("{LEASES}/10.80.0.2"), "a\n");
    host.write(&format!("{LEASES}/10.80.0.3"), "ab");
    network.del(&host.pod("a")).succeeds();
    assert_eq!(host.leases("pods"), ["10.80.0.3"]);
}
