//! DEL succeeds whatever has already gone, and removes only what is the pod's.

use serde_json::json;
use testkit::Family::V4;
use testkit::harness::Test;
use testkit::{Host, Pod};

use crate::support::*;

pub fn tests() -> Vec<Test> {
    testkit::tests![
        del_needs_no_namespace,
        del_needs_no_namespace_path_or_result,
        del_needs_no_record,
        del_needs_no_readable_record,
        del_needs_nothing_that_a_reboot_takes,
        del_needs_no_runtime_config,
        del_of_a_stranger_succeeds_and_spares_the_namespace,
        a_late_del_spares_the_pod_that_has_the_address_and_port_now,
        del_spares_the_pods_other_attachments,
        the_longest_usual_names_can_be_added_and_deleted,
        no_process_outlives_a_call,
    ]
}

/// Checks that, after `mishap`, DEL of the pod that it returns removes everything, twice over.
fn assert_del_copes(mishap: impl Fn(&Host, Pod) -> Pod) {
    for_each_list(full_lists(), |host, network| {
        let pod = mishap(host, network.attach(demanding(host.pod("a"), 8080)));
        network.del(&pod).succeeds();
        host.assert_clean();
        network.del(&pod).succeeds();
    });
}

fn del_needs_no_namespace() {
    assert_del_copes(|host, pod| {
        host.destroy(&pod);
        let loopback = host.network(list([json!({"type": "loopback"})]));
        loopback.del(&pod).succeeds();
        // A runtime that died between unmounting and unlinking leaves a plain file.
        host.write(&pod.netns_path, "");
        loopback.del(&pod).succeeds();
        pod
    });
}

fn del_needs_no_namespace_path_or_result() {
    assert_del_copes(|_, pod| pod.forgotten());
}

fn del_needs_no_record() {
    assert_del_copes(|host, pod| {
        host.sh("rm /var/lib/cni/podwire/attachments/pods/a:eth0");
        pod.forgotten()
    });
}

fn del_needs_no_readable_record() {
    assert_del_copes(|host, pod| {
        host.write("/var/lib/cni/podwire/attachments/pods/a:eth0", "{\"vers");
        pod
    });
}

fn del_needs_nothing_that_a_reboot_takes() {
    assert_del_copes(|host, pod| {
        host.destroy(&pod);
        host.sh(&format!("nft flush ruleset; ip link del {}; ip link del cni0 || true", ifb(&pod)));
        host.change_boot_id();
        pod
    });
}

fn del_needs_no_runtime_config() {
    assert_del_copes(|_, mut pod| {
        pod.capabilities = json!({});
        pod
    });
}

fn del_of_a_stranger_succeeds_and_spares_the_namespace() {
    for_each_list(full_lists(), |host, network| {
        let pod = demanding(host.pod("a"), 8080);
        network.del(&pod).succeeds();
        host.assert_clean();

        let pod = network.attach(pod);
        network.del(&demanding(renamed(&pod, "stranger"), 8080)).succeeds();
        assert_served(host, &pod, 8080);
        network.check(&pod).succeeds();
    });
}

fn a_late_del_spares_the_pod_that_has_the_address_and_port_now() {
    for_each_list(full_lists(), |host, network| {
        let start = |id| network.attach(demanding(host.pod(id), 8080).with("ips", json!(["10.80.0.9", "fd00:80::9"])));
        let old = start("old");
        network.del(&old).succeeds();
        let new = start("new");

        network.del(&old).succeeds();
        network.del(&old.forgotten()).succeeds();
        assert_served(host, &new, 8080);
        network.check(&new).succeeds();
    });
}

fn del_spares_the_pods_other_attachments() {
    let host = host();
    let network = host.network(chained(full_bridge()));
    let first = network.attach(demanding(host.pod("a"), 8080));
    let before = host.traces();

    let side = json!({"bridge": "side0", "ipam": {"type": "host-local", "subnet": "10.81.0.0/24"}});
    for name in ["pods", "side"] {
        let other = host.network(chained(merge(full_bridge(), side.clone()))).named(name);
        let second = other.attach(demanding(first.interface("eth1"), 8081));
        second.reaches(&host, ip("10.81.0.1"));
        other.del(&second).succeeds();
        assert_eq!(host.traces(), before);
    }
    assert_served(&host, &first, 8080);
    network.check(&first).succeeds();
}

/// Together these names are longer than the 128 bytes that `nft` allows in a comment.
fn the_longest_usual_names_can_be_added_and_deleted() {
    let host = host();
    let network = host.network(merged(full_bridge())).named(&"n".repeat(63));
    let start = |last, port| network.attach(demanding(host.pod(&format!("{}{last}", "c".repeat(63))), port));
    let (a, b) = (start('a', 8080), start('b', 8081));
    host.sh("nft list ruleset >/run/saved; nft flush ruleset; nft -f /run/saved");

    network.del(&a).succeeds();
    assert_served(&host, &b, 8081);
    assert_eq!(host.leases(&"n".repeat(63))[0], b.address(V4).to_string());
    network.gc(&[]).succeeds();
    host.assert_clean();
}

/// The test is PID 1 of its namespace and reaps no orphan, so even one that has exited would show.
fn no_process_outlives_a_call() {
    for_each_list(full_lists(), |host, network| {
        let processes = || Vec::from_iter(host.list("/proc").into_iter().filter(|name| name.parse::<u32>().is_ok()));
        let before = processes();
        network.del(&network.attach(demanding(host.pod("a"), 8080))).succeeds();
        assert_eq!(processes(), before);
    });
}
