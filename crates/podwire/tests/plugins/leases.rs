//! A lease frees itself when its owner is provably gone, and never otherwise.

use std::fs::File;
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};
use testkit::Family::V4;
use testkit::Host;
use testkit::harness::{Test, patience};

use crate::support::*;

pub fn tests() -> Vec<Test> {
    testkit::tests![
        a_full_range_takes_back_the_addresses_of_vanished_pods,
        a_wanted_address_is_taken_back_from_a_vanished_pod,
        the_first_add_after_a_reboot_frees_the_last_boots_leases,
        a_foreign_plugins_lease_is_freed_by_a_reboot_only,
        a_lease_with_no_record_is_never_taken,
        a_lease_that_changed_hands_is_not_judged_by_the_old_record,
        empty_lease_files_are_free,
        an_id_can_come_back_once_its_pod_has_gone,
        a_second_add_of_a_live_pod_fails_and_does_it_no_harm,
        add_waits_for_the_lease_lock,
        add_gives_up_on_a_lock_that_is_never_released,
    ]
}

fn bridge_on(subnet: &str) -> Value {
    list([bridge(json!({"ipMasq": true, "ipam": ipam(&[subnet])}))])
}

fn a_full_range_takes_back_the_addresses_of_vanished_pods() {
    let host = host();
    let network = host.network(bridge_on("10.80.0.0/29"));
    let [survivor, lost @ ..] = ["a", "b", "c", "d", "e"].map(|id| network.start(id));
    let sixth = host.pod("f");
    network.add(&sixth).fails(code::RANGE_FULL, &["no IP addresses available in range set"]);

    for pod in &lost {
        host.destroy(pod);
    }
    let sixth = network.attach(sixth);
    assert_eq!(sixth.reaches(&survivor, survivor.address(V4)), sixth.address(V4));
    network.check(&survivor).succeeds();
}

fn a_wanted_address_is_taken_back_from_a_vanished_pod() {
    let host = host();
    let network = host.network(bridge_on(V4_SUBNET));
    let old = network.start("old");
    let new = host.pod("new").with("ips", json!(["10.80.0.2"]));
    network.add(&new).fails(code::CONFLICT, &["10.80.0.2"]);

    host.destroy(&old);
    let new = network.attach(new);
    network.del(&old).succeeds();
    assert_eq!(host.read(&format!("{LEASES}/10.80.0.2")), "new\r\neth0");
    new.reaches(&host.outside, host.outside_address(V4));
}

fn the_first_add_after_a_reboot_frees_the_last_boots_leases() {
    let host = host();
    let network = host.network(bridge_on(V4_SUBNET));
    for id in ["a", "b"] {
        host.destroy(&network.start(id));
    }
    host.change_boot_id();

    let pod = network.start("c");
    assert_eq!(host.leases("pods"), [pod.address(V4).to_string()]);
    network.del(&pod).succeeds();
    host.assert_clean();
}

fn a_foreign_plugins_lease_is_freed_by_a_reboot_only() {
    let host = host();
    let network = host.network(list([host_local(json!({"subnet": TINY_SUBNET}))]));
    // The address may serve a virtual machine, so a vanished namespace proves nothing.
    host.destroy(&network.start("a"));
    let next = host.pod("b");
    network.add(&next).fails(code::RANGE_FULL, &[]);

    host.change_boot_id();
    assert_eq!(network.attach(next).address(V4), ip("10.80.0.2"));
}

fn a_lease_with_no_record_is_never_taken() {
    let host = host();
    host.write(&format!("{LEASES}/10.80.0.2"), "stranger\r\neth0");
    host.change_boot_id();
    host.network(bridge_on(TINY_SUBNET)).add(&host.pod("a")).fails(code::RANGE_FULL, &[]);
    assert_eq!(host.traces(), ["lease pods/10.80.0.2"]);
}

fn a_lease_that_changed_hands_is_not_judged_by_the_old_record() {
    let host = host();
    let network = host.network(bridge_on(TINY_SUBNET));
    let lease = format!("{LEASES}/10.80.0.2");
    host.destroy(&network.start("a"));
    host.sh(&format!(r"rm {lease}; printf 'stranger\r\neth0' >{lease}"));

    network.add(&host.pod("b")).fails(code::RANGE_FULL, &[]);
    assert_eq!(host.read(&lease), "stranger\r\neth0");
}

fn empty_lease_files_are_free() {
    let host = host();
    for last in 2..=6 {
        host.write(&format!("{LEASES}/10.80.0.{last}"), "");
    }
    let pod = host.network(bridge_on("10.80.0.0/29")).start("a");
    assert_eq!(host.read(&format!("{LEASES}/{}", pod.address(V4))), "a\r\neth0");
}

fn an_id_can_come_back_once_its_pod_has_gone() {
    for_each_list(full_lists(), |host, network| {
        host.destroy(&network.attach(demanding(host.pod("a"), 8080)));

        let pod = network.attach(demanding(host.pod("a"), 8080));
        assert_eq!(host.leases("pods").len(), 2, "one for each family");
        assert_served(host, &pod, 8080);
        network.del(&pod).succeeds();
        host.assert_clean();
    });
}

fn a_second_add_of_a_live_pod_fails_and_does_it_no_harm() {
    for_each_list(full_lists(), |host, network| {
        let pod = network.attach(demanding(host.pod("a"), 8080));
        let before = host.traces();

        network.add(&pod).fails(code::CONFLICT, &[]);
        network.add(&host.pod("a")).fails(code::CONFLICT, &["duplicate allocation is not allowed"]);
        assert_eq!(host.traces(), before);
        assert_served(host, &pod, 8080);
        network.check(&pod).succeeds();
    });
}

/// Takes the lock as the reference's `host-local` does.
fn lock_leases(host: &Host) -> File {
    let path = format!("{LEASES}/lock");
    host.write(&path, "");
    let lock = File::open(host.path(path)).expect("it was just written");
    lock.lock().expect("flock works");
    lock
}

fn add_waits_for_the_lease_lock() {
    let host = host();
    let pod = host.pod("a");
    let lock = lock_leases(&host);
    thread::scope(|scope| {
        let add = scope.spawn(|| host.network(bridge_on(V4_SUBNET)).attach(pod));
        thread::sleep(patience(Duration::from_millis(200)));
        host.write(&format!("{LEASES}/10.80.0.2"), "stranger\r\neth0");
        drop(lock);
        assert_eq!(add.join().expect("ADD succeeds").address(V4), ip("10.80.0.3"));
    });
}

fn add_gives_up_on_a_lock_that_is_never_released() {
    let host = host();
    let _lock = lock_leases(&host);
    host.network(bridge_on(V4_SUBNET)).add(&host.pod("a")).fails(code::TRY_AGAIN, &["lock"]);
    host.assert_clean();
}
