//! An ADD that fails leaves nothing behind, even if no DEL follows.

use serde_json::json;
use testkit::harness::Test;
use testkit::{Host, Pod};

use crate::support::*;

pub fn tests() -> Vec<Test> {
    testkit::tests![
        an_interface_that_exists_is_left_alone,
        a_link_that_is_not_a_bridge_is_left_alone,
        a_full_second_range_gives_back_the_first_address,
        a_route_that_the_kernel_refuses_undoes_the_rest,
        a_port_clash_undoes_the_whole_all_in_one_add,
        a_full_disk_is_reported_and_del_still_works,
        del_finishes_off_an_add_that_was_killed,
    ]
}

#[track_caller]
fn assert_nothing_left(host: &Host, pod: &Pod) {
    host.assert_clean();
    assert!(!pod.has_link("eth0"));
}

fn an_interface_that_exists_is_left_alone() {
    for_each_list(full_lists(), |host, network| {
        let pod = host.pod("a");
        pod.run("ip link add eth0 type bridge");
        network.add(&pod).fails(code::CONFLICT, &["eth0"]);
        host.assert_clean();

        network.del(&pod).succeeds();
        assert!(pod.has_link("eth0"), "the DEL that follows a failed ADD took an interface that was not ours");
    });
}

fn a_link_that_is_not_a_bridge_is_left_alone() {
    let host = host();
    let pod = host.pod("a");
    host.network(list([bridge(json!({"bridge": "uplink"}))])).add(&pod).fails(code::CONFLICT, &["uplink", "bridge"]);
    assert_nothing_left(&host, &pod);
    assert_eq!(host.link("uplink").addresses(), ["192.0.2.2/24", "2001:db8::2/64"]);
}

fn a_full_second_range_gives_back_the_first_address() {
    let keys = || json!({"ipMasq": true, "macspoofchk": true, "ipam": ipam(&[V6_SUBNET, TINY_SUBNET])});
    for_each_list([list([bridge(keys())]), list([ptp(keys())])], |host, network| {
        network.start("a");
        let before = host.traces();
        let pod = host.pod("b");
        network.add(&pod).fails(code::RANGE_FULL, &["no IP addresses available in range set", "10.80.0."]);
        assert_eq!(host.traces(), before);
        assert!(!pod.has_link("eth0"));
    });
}

fn a_route_that_the_kernel_refuses_undoes_the_rest() {
    let routes = json!([{"dst": "10.9.0.0/16", "gw": "10.99.0.1"}]);
    let keys = || json!({"ipam": merge(ipam(&[V4_SUBNET]), json!({"routes": routes}))});
    for_each_list([chained(merge(full_bridge(), keys())), merged(merge(full_ptp(), keys()))], |host, network| {
        let pod = demanding(host.pod("a"), 8080);
        network.add(&pod).fails(code::KERNEL, &["10.9.0.0/16"]);
        assert_nothing_left(host, &pod);
    });
}

fn a_port_clash_undoes_the_whole_all_in_one_add() {
    let host = host();
    let network = host.network(merged(full_bridge()));
    network.attach(publishing(host.pod("holder"), 8081));
    let before = host.traces();

    let mappings = [8080, 8081, 8082].map(|port| json!({"hostPort": port, "containerPort": 80, "protocol": "tcp"}));
    let pod = demanding(host.pod("a"), 8080).with("portMappings", json!(mappings));
    network.add(&pod).fails(code::CONFLICT, &["8081"]);
    assert_eq!(host.traces(), before);
    assert!(!pod.has_link("eth0"));
}

fn a_full_disk_is_reported_and_del_still_works() {
    for dir in [Host::LEASE_DIR, "/var/lib/cni/podwire"] {
        println!("with {dir} full");
        let host = host();
        let network = host.network(chained(full_bridge()));
        let fill = || host.sh(&format!("cat /dev/zero >>{dir}/filler 2>/dev/null || true"));
        host.sh(&format!("mkdir -p {dir}; mount -t tmpfs -o size=256k small {dir}"));
        let first = network.attach(demanding(host.pod("first"), 8080));
        let before = host.traces();

        fill();
        let second = host.pod("second");
        network.add(&second).fails(code::IO, &[dir, "No space left"]);
        assert_eq!(host.traces(), before);
        assert!(!second.has_link("eth0"));

        fill();
        network.del(&first).succeeds();
        host.assert_clean();
        host.sh(&format!("rm {dir}/filler"));
        network.add(&second).succeeds();
    }
}

fn del_finishes_off_an_add_that_was_killed() {
    let keys = || json!({"ipam": merge(ipam(&[V4_SUBNET, V6_SUBNET]), json!({"type": "fatal"}))});
    for_each_list([chained(merge(full_bridge(), keys())), merged(merge(full_ptp(), keys()))], |host, network| {
        let pod = demanding(host.pod("a"), 8080);
        host.install_script("fatal", "/run/plugins/host-local; kill -9 $PPID");
        assert!(!network.add(&pod).is_success());
        assert_eq!(host.leases("pods").len(), 2);

        host.install_script("fatal", "exec /run/plugins/host-local");
        network.del(&pod).succeeds();
        assert_nothing_left(host, &pod);
        assert_served(host, &network.attach(pod), 8080);
    });
}
