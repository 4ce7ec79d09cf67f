//! GC.

use serde_json::{Value, json};
use testkit::Family::V4;
use testkit::harness::Test;

use crate::support::*;

pub fn tests() -> Vec<Test> {
    testkit::tests![
        everything_unlisted_is_removed,
        an_attachment_is_listed_by_id_and_interface,
        other_networks_are_spared,
        unlisted_leases_go_even_with_no_record,
        a_lease_that_cannot_be_read_is_spared,
        orphaned_elements_go_even_with_no_record,
        without_a_list_only_the_provably_gone_is_removed,
        the_older_name_of_the_list_is_understood,
        every_plugin_succeeds_with_nothing_to_collect,
    ]
}

fn everything_unlisted_is_removed() {
    for_each_list(full_lists(), |host, network| {
        let kept = network.attach(demanding(host.pod("kept"), 8080));
        let before = host.traces();
        network.attach(demanding(host.pod("unlisted"), 8081));
        host.destroy(&network.attach(demanding(host.pod("vanished"), 8082)));

        assert_eq!(network.gc(&[&kept]).succeeds(), Value::Null);
        assert_eq!(host.traces(), before);
        assert_served(host, &kept, 8080);

        network.gc(&[]).succeeds();
        host.assert_clean();
    });
}

fn an_attachment_is_listed_by_id_and_interface() {
    let host = host();
    let network = host.network(list([bridge(json!({"ipam": {"type": "host-local", "subnet": V4_SUBNET}}))]));
    let first = network.start("a");
    let second = network.attach(first.interface("eth1"));

    network.gc(&[&second]).succeeds();
    assert_eq!(host.leases("pods"), ["10.80.0.3"]);
    assert!(!first.has_link("eth0") && second.has_link("eth1"));
}

fn other_networks_are_spared() {
    let host = host();
    let other = host.network(chained(full_ptp())).named("pods2");
    let pod = other.attach(demanding(host.pod("a"), 8080));
    let before = host.traces();

    host.network(chained(full_ptp())).gc(&[]).succeeds();
    assert_eq!(host.traces(), before);
    assert_served(&host, &pod, 8080);
}

fn a_lease_that_cannot_be_read_is_spared() {
    let host = host();
    let network = host.network(list([bridge(json!({}))]));
    let pod = network.start("a");
    host.sh(&format!("ln -s 10.80.0.77 {LEASES}/10.80.0.77"));

    network.gc(&[&pod]).succeeds();
    assert!(host.list(LEASES).contains(&"10.80.0.77".to_owned()));
}

fn unlisted_leases_go_even_with_no_record() {
    let host = host();
    for (last, owner) in [(2, "a\r\neth0"), (3, "a\r\neth1"), (4, "b\r\neth0"), (5, "a"), (6, "b"), (7, "")] {
        host.write(&format!("{LEASES}/10.80.0.{last}"), owner);
    }
    host.network(list([bridge(json!({}))])).gc(&[&host.pod("a")]).succeeds();
    assert_eq!(host.leases("pods"), ["10.80.0.2", "10.80.0.5"]);
}

fn orphaned_elements_go_even_with_no_record() {
    for_each_list(full_lists(), |host, network| {
        host.destroy(&network.attach(publishing(host.pod("a"), 8080)));
        host.sh("rm -r /var/lib/cni/podwire");
        network.gc(&[]).succeeds();
        host.assert_clean();
    });
}

fn without_a_list_only_the_provably_gone_is_removed() {
    for_each_list(full_lists(), |host, network| {
        let live = network.attach(demanding(host.pod("live"), 8080));
        host.write(&format!("{LEASES}/10.80.0.99"), "stranger\r\neth0");
        let before = host.traces();
        host.destroy(&network.attach(demanding(host.pod("vanished"), 8081)));

        network.call_all("GC", &json!({})).succeeds();
        assert_eq!(host.traces(), before);
        assert_served(host, &live, 8080);
    });
}

fn the_older_name_of_the_list_is_understood() {
    let host = host();
    let network = host.network(list([ptp(json!({"ipam": ipam(&[V4_SUBNET])}))]));
    let [kept, _] = ["kept", "unlisted"].map(|id| network.start(id));
    network.call_all("GC", &json!({"cni.dev/attachments": [{"containerID": "kept", "ifname": "eth0"}]})).succeeds();
    assert_eq!(host.leases("pods"), [kept.address(V4).to_string()]);
}

fn every_plugin_succeeds_with_nothing_to_collect() {
    let host = host();
    let plugins = testkit::Host::PLUGINS.map(|name| ptp(json!({"type": name})));
    host.network(list(plugins)).gc(&[]).succeeds();
    host.assert_clean();
}
