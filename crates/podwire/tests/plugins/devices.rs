//! `macvlan`, `tap` and `host-device`, and what they share with the other plugins whose link has no end on the node.

use serde_json::json;
use testkit::Family::{V4, V6};
use testkit::harness::{self, Need, Test};

use crate::support::*;

pub fn tests() -> Vec<Test> {
    testkit::tests![
        macvlan_pods_are_on_the_uplinks_segment,
        a_macvlan_can_ride_on_a_link_of_the_pod_and_go_without_addresses,
        a_failed_add_leaves_neither_link_nor_lease,
        del_after_a_refused_add_spares_the_link_that_had_the_name,
        gc_and_a_late_del_free_everything,
        a_missing_type_of_link_is_named_on_a_lesser_kernel.needs(Need::LackingDriver),
        a_tap_can_join_a_bridge_of_the_pod,
        a_lent_link_comes_back_as_it_was,
        a_link_is_found_by_its_hardware,
        pods_of_the_reference_are_checked_and_removed.needs(Need::Reference),
    ]
}

fn macvlan_pods_are_on_the_uplinks_segment() {
    let host = host();
    // The pod's interface may have the name of one of the node's.
    host.run("ip link add eth0 type bridge");
    let network = host.network(list([on_segment("macvlan", json!({"mac": "02:00:00:00:00:01", "bcqueuelen": 2000}))]));
    let (a, b) = (network.start("a"), network.attach(host.pod("b").with_args("MAC=02:00:00:00:00:02")));
    for family in [V4, V6] {
        assert_eq!(a.reaches(&host.outside, host.outside_address(family)), a.address(family));
        a.reaches(&b, b.address(family));
    }
    assert_eq!([&a, &b].map(|pod| pod.link("eth0")["address"].clone()), ["02:00:00:00:00:01", "02:00:00:00:00:02"]);
    assert_eq!(a.link("eth0")["linkinfo"]["info_data"]["bcqueuelen"], 2000);
    network.status().succeeds();
    network.check(&a).succeeds();
    a.run("ip route delete 10.9.0.0/16");
    network.check(&a).fails(code::MISMATCH, &["10.9.0.0/16"]);
    for pod in [&a, &b, &a] {
        network.del(pod).succeeds();
        assert_eq!(pod.link_names(), ["lo"]);
    }
    host.assert_clean();
}

fn a_macvlan_can_ride_on_a_link_of_the_pod_and_go_without_addresses() {
    let host = host();
    let first = host.network(list([bridge(json!({}))])).start("a");
    let network = host.network(list([json!({"type": "macvlan", "linkInContainer": true})])).named("second");
    let second = network.attach(first.interface("eth1"));
    assert!(
        second.link("eth1").is("UP") && second.link("eth1")["link"] == "eth0" && addresses(&second.result).is_empty()
    );
    network.check(&second).succeeds();
}

fn a_failed_add_leaves_neither_link_nor_lease() {
    let (host, unreachable) = (host(), json!([{"dst": "10.1.0.0/16", "gw": "10.99.0.1"}]));
    let pod = host.pod("a");
    for (kind, keys, code, words) in [
        ("macvlan", json!({"master": "nope"}), code::CONFIG, "has no link \"nope\""),
        ("macvlan", json!({"mtu": 9000}), code::CONFIG, "above the 1500 of master \"uplink\""),
        ("macvlan", json!({"mtu": -1}), code::CONFIG, "mtu"),
        ("macvlan", json!({"mtu": 1000}), code::CONFIG, "IPv6 needs 1280"),
        ("macvlan", json!({"mode": "loud"}), code::CONFIG, "passthru"),
        ("macvlan", json!({"ipam": {"type": "static"}}), code::CONFIG, "no address is given"),
        (
            "macvlan",
            json!({"ipam": merge(ipam(&[V4_SUBNET]), json!({"routes": unreachable}))}),
            code::KERNEL,
            "10.1.0.0/16",
        ),
        ("tap", json!({"bridge": "nope"}), code::CONFIG, "no bridge \"nope\""),
        ("vlan", json!({}), code::CONFIG, "master is missing"),
        ("vlan", json!({"master": "uplink", "vlanId": 4095}), code::CONFIG, "0 to 4094"),
        ("dummy", json!({"ipam": null}), code::CONFIG, "ipam.type is missing"),
        ("host-device", json!({}), code::CONFIG, "set device"),
        ("host-device", json!({"device": "nope"}), code::CONFLICT, "no link \"nope\""),
        ("host-device", json!({"device": "lo"}), code::KERNEL, "\"lo\""),
        ("host-device", json!({"kernelpath": "/sys/devices/../class"}), code::CONFIG, "kernelpath"),
        ("host-device", json!({"pciBusID": "../.."}), code::CONFIG, "pciBusID"),
    ] {
        let network = host.network(list([on_segment(kind, keys)]));
        network.add(&pod).fails(code, &[words]);
        assert_eq!((host.traces(), pod.link_names()), (vec![], vec!["lo".into()]), "after {words}");
        network.del(&pod).succeeds();
    }
}

fn del_after_a_refused_add_spares_the_link_that_had_the_name() {
    let host = host();
    let [first, second] =
        ["first", "second"].map(|name| host.network(list([on_segment("macvlan", json!({}))])).named(name));
    let pod = first.start("a");
    second.add(&pod).fails(code::CONFLICT, &["eth0 already exists"]);
    second.del(&pod).succeeds();
    first.check(&pod).succeeds();
}

fn gc_and_a_late_del_free_everything() {
    let host = host();
    let network = host.network(list([on_segment("macvlan", json!({}))]));
    let [kept, orphan, late] = ["kept", "orphan", "late"].map(|id| network.start(id));
    network.del(&late.forgotten()).succeeds();
    network.gc(&[&kept]).succeeds();
    assert!(!orphan.has_link("eth0") && !late.has_link("eth0"));
    network.check(&kept).succeeds();
    host.sh(&format!("umount {0}; rm {0}", kept.netns_path));
    network.del(&kept).succeeds();
    host.assert_clean();
}

fn a_missing_type_of_link_is_named_on_a_lesser_kernel() {
    let (host, kind) = (host(), harness::lacking_driver().expect("the test needs one"));
    let network = host.network(list([on_segment(kind, json!({"master": "uplink"}))]));
    let words = format!("this kernel has no {kind} links");
    network.add(&host.pod("a")).fails(code::KERNEL, &[&words]);
    network.status().fails(code::NOT_READY, &[&words]);
    host.assert_clean();
}

fn a_tap_can_join_a_bridge_of_the_pod() {
    let (host, keys) = (host(), json!({"type": "tap", "bridge": "br0", "mac": "02:00:00:00:00:03", "owner": 107}));
    let (network, pod) = (host.network(list([keys])), host.pod("a"));
    pod.run("ip link add br0 type bridge");
    let pod = network.attach(pod);
    let link = pod.link("eth0");
    assert!(link.is("UP") && link["master"] == "br0" && link["address"] == "02:00:00:00:00:03");
    network.check(&pod).succeeds();
    network.del(&pod).succeeds();
    assert_eq!(pod.link_names(), ["br0", "lo"]);
}

fn a_lent_link_comes_back_as_it_was() {
    let host = host();
    add_spare_link(&host);
    host.run("ip link set spare0 up alias rack-7");
    host.outside.run("ip address add 10.80.0.1/24 dev spare1");
    let device = json!({"type": "host-device", "hwaddr": "02:00:00:00:00:07", "ipam": ipam(&[V4_SUBNET])});
    let network = host.network(list([device, json!({"type": "tuning", "mtu": 1300, "mac": "02:00:00:00:00:08"})]));
    let assert_back = || {
        let link = host.link("spare0");
        assert!(link.is("UP") && link["ifalias"] == "rack-7" && link.addresses().is_empty());
        assert!(link["mtu"] == 1500 && link["address"] == "02:00:00:00:00:07");
        assert_eq!(host.traces(), ["link spare0"]);
    };
    let pod = network.start("a");
    pod.reaches(&host.outside, ip("10.80.0.1"));
    network.check(&pod).succeeds();
    network.add(&host.pod("b")).fails(code::CONFLICT, &["another pod may have it"]);
    network.del(&pod).succeeds();
    assert_back();

    // This is what the kernel does with the hardware of a namespace that ends.
    let pod = network.start("c");
    host.sh(&format!("nsenter --net={0} ip link set eth0 netns $$; umount {0}; ip link set eth0 up", pod.netns_path));
    network.del(&pod.forgotten()).succeeds();
    assert_back();
}

/// The folders stand in for those of a PCI card, which a test cannot have.
fn a_link_is_found_by_its_hardware() {
    let host = host();
    add_spare_link(&host);
    host.sh("mount -t tmpfs bus /sys/bus; mkdir -p /sys/bus/pci/devices; cd /sys/bus/pci/devices
        mkdir -p 0000:00:05.0/virtio2/net/spare0 0000:00:06.0; ln -s ../../drivers/vfio-pci 0000:00:06.0/driver");
    let network = host.network(list([
        json!({"type": "host-device", "pciBusID": "0000:00:05.0", "capabilities": {"deviceID": true}}),
    ]));
    assert_eq!(network.start("a").link("eth0")["ifalias"], "spare0");
    let driven_by_pod = network.attach(host.pod("b").with("deviceID", json!("0000:00:06.0")));
    assert_eq!(driven_by_pod.result["interfaces"][0]["pciID"], "0000:00:06.0");
    network.check(&driven_by_pod).succeeds();
    network.del(&driven_by_pod).succeeds();
}

fn pods_of_the_reference_are_checked_and_removed() {
    for main in [on_segment("macvlan", json!({})), on_segment("host-device", json!({"device": "spare0"}))] {
        let host = reference_host();
        add_spare_link(&host);
        let network = host.network(list([main, json!({"type": "tuning", "mtu": 1300})])).speaking("1.0.0");
        let pod = network.start("a");
        install_ours(&host);
        network.check(&pod).succeeds();
        network.del(&pod).succeeds();
        assert_eq!((host.traces(), pod.link_names()), (vec!["link spare0".into()], vec!["lo".into()]));
        assert_eq!(host.link("spare0")["mtu"], 1500);
    }
}
