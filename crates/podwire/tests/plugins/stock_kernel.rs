//! VLANs, SCTP and some types of link, which small kernels leave out and distributions' kernels have.

use serde_json::{Value, json};
use testkit::Family::{V4, V6};
use testkit::Protocol::Sctp;
use testkit::harness::{Need, Test};
use testkit::{Host, Pod, items, text};

use crate::differential::assert_equivalent;
use crate::faults::{Faults, assert_survives};
use crate::support::*;

pub fn tests() -> Vec<Test> {
    testkit::tests![
        vlans_keep_pods_apart.needs(Need::VlanFiltering),
        each_vlan_has_a_gateway_of_its_own.needs(Need::VlanFiltering),
        a_port_carries_the_vlans_that_its_keys_name.needs(Need::VlanFiltering),
        a_trunk_carries_tagged_frames.needs(Need::VlanFiltering),
        an_sctp_port_can_be_published.needs(Need::Sctp),
        ipvlan_pods_share_the_uplink.needs(Need::Driver("ipvlan")),
        a_vlan_pod_has_its_tag_to_itself.needs(Need::Driver("vlan")),
        a_vrf_takes_interfaces_with_their_routes_and_goes_with_the_last.needs(Need::Driver("vrf")),
        a_vlan_in_a_vrf_survives_every_kill.needs(Need::Driver("vrf")).needs(Need::Program("strace")),
        these_links_are_as_the_reference_makes_them.needs(Need::Driver("ipvlan")).needs(Need::Reference),
    ]
}

fn start(host: &Host, id: &str, keys: Value) -> Pod {
    host.network(list([bridge(merge(json!({"isGateway": false}), keys))])).start(id)
}

fn vlans_keep_pods_apart() {
    let host = host();
    let [a, b, other] = [("a", 100), ("b", 100), ("c", 200)].map(|(id, vlan)| start(&host, id, json!({"vlan": vlan})));
    a.reaches(&b, b.address(V4));
    a.cannot_reach(&other, other.address(V4));
}

fn each_vlan_has_a_gateway_of_its_own() {
    let host = host();
    for vlan in [100, 200] {
        let (v4, v6, gateway) = (format!("10.80.{vlan}"), format!("fd00:{vlan}:"), format!("cni0.{vlan}"));
        let keys = json!({"vlan": vlan, "ipam": ipam(&[&format!("{v4}.0/24"), &format!("{v6}:/64")])});
        let network = host.network(list([bridge(keys), portmap(json!({}))])).named(&format!("vlan{vlan}"));
        let first = network.start("a");
        let second = network.attach(publishing(host.pod("b"), 8000 + vlan));

        assert_eq!(second.result["interfaces"][3]["name"], gateway);
        assert_eq!(host.link(&gateway).addresses(), [format!("{v4}.1/24"), format!("{v6}:1/64")]);
        network.del(&first).succeeds();
        network.gc(&[&second]).succeeds();
        second.reaches(&host, host.address(V4));
        second.reaches(&host, host.address(V6));
        host.dial(testkit::Protocol::Tcp, ip("127.0.0.1"), 8000 + vlan).arrives(&second, 80);
        network.check(&second).succeeds();
    }
    assert_eq!(host.link("cni0").addresses(), [""; 0]);
}

fn a_port_carries_the_vlans_that_its_keys_name() {
    let host = host();
    let trunk = json!([{"id": 10}, {"minID": 20, "maxID": 22}]);
    let cases = [
        (json!({"vlan": 100}), "100(native)"),
        (json!({"vlan": 100, "preserveDefaultVlan": true}), "1 100(native)"),
        (json!({"vlan": 100, "vlanTrunk": trunk}), "10 20 21 22 100(native)"),
        (json!({"vlanTrunk": trunk}), "1(native) 10 20 21 22"),
    ];
    for (index, (keys, expected)) in cases.into_iter().enumerate() {
        let pod = start(&host, &format!("p{index}"), keys.clone());
        let ports = host.json(&format!("bridge -j vlan show dev {}", pod.host_link()));
        let describe = |vlan: &Value| {
            let is_native = items(&vlan["flags"]).iter().map(text).eq(["PVID", "Egress Untagged"]);
            format!("{}{}", vlan["vlan"], if is_native { "(native)" } else { "" })
        };
        assert_eq!(Vec::from_iter(items(&ports[0]["vlans"]).iter().map(describe)).join(" "), expected, "{keys}");
    }
}

fn a_trunk_carries_tagged_frames() {
    let host = host();
    let access = start(&host, "access", json!({"vlan": 10}));
    let trunk = start(&host, "trunk", json!({"vlanTrunk": [{"id": 10}], "ipam": null}));
    trunk.run("ip link add link eth0 name tagged up type vlan id 10");
    trunk.run("ip address add 10.80.0.99/24 dev tagged");
    assert_eq!(trunk.reaches(&access, access.address(V4)), ip("10.80.0.99"));
}

fn an_sctp_port_can_be_published() {
    let host = host();
    let mappings = json!([{"hostPort": 3868, "containerPort": 868, "protocol": "sctp"}]);
    let pod = host.network(chained(bridge(json!({})))).attach(host.pod("a").with("portMappings", mappings));
    for family in [V4, V6] {
        let client = host.outside_address(family);
        assert_eq!(host.outside.dial(Sctp, host.address(family), 3868).from(client, 0).arrives(&pod, 868), client);
    }
}

fn ipvlan_pods_share_the_uplink() {
    let host = host();
    let network = host.network(list([on_segment("ipvlan", json!({}))]));
    let (a, b) = (network.start("a"), network.start("b"));
    for family in [V4, V6] {
        assert_eq!(a.reaches(&host.outside, host.outside_address(family)), a.address(family));
        a.reaches(&b, b.address(family));
    }
    network.check(&a).succeeds();
    host.network(list([on_segment("ipvlan", json!({"mode": "l3"}))])).check(&a).fails(code::MISMATCH, &["ipvlan"]);

    let chained = host.pod("chained");
    let earlier =
        json!({"cniVersion": "1.1.0", "interfaces": [{"name": "uplink"}], "ips": [{"address": "192.0.2.50/24"}]});
    host.call("ADD", "ipvlan")
        .about(&chained)
        .send(&request(json!({"type": "ipvlan", "prevResult": earlier})))
        .succeeds();
    host.outside.reaches(&chained, ip("192.0.2.50"));
    network.gc(&[]).succeeds();
    assert!(![a, b, chained].iter().any(|pod| pod.has_link("eth0")));
    host.assert_clean();
}

fn a_vlan_pod_has_its_tag_to_itself() {
    let host = host();
    host.outside.run("ip link add link downlink name tagged up type vlan id 7");
    host.outside.run("ip address add 10.80.0.1/24 dev tagged");
    let network =
        host.network(list([json!({"type": "vlan", "master": "uplink", "vlanId": 7, "ipam": ipam(&[V4_SUBNET])})]));
    let pod = network.start("a");
    pod.reaches(&host.outside, ip("10.80.0.1"));
    network.add(&host.pod("b")).fails(code::CONFLICT, &["VLAN 7", "macvlan"]);
    network.check(&pod).succeeds();
    network.del(&pod).succeeds();
    host.assert_clean();
}

fn a_vrf_takes_interfaces_with_their_routes_and_goes_with_the_last() {
    let host = host();
    let vrf = |table| json!({"type": "vrf", "vrfname": "blue", "table": table});
    let routed = host.network(list([ptp(json!({})), vrf(0)]));
    let dummy = |table| {
        host.network(list([on_segment("dummy", json!({"ipam": ipam(&["10.81.0.0/24"])})), vrf(table)])).named("second")
    };
    let first = routed.start("a");
    for (family, address) in [("-4", host.address(V4)), ("-6", host.address(V6))] {
        assert!(first.run(&format!("ip {family} route get {address} vrf blue")).contains("dev eth0"));
    }
    let second = first.interface("eth1");
    dummy(9).add(&second).fails(code::CONFLICT, &["has table 1"]);
    dummy(9).del(&second).succeeds();
    routed.check(&first).succeeds();

    let second = dummy(1).attach(second);
    routed.del(&first).succeeds();
    dummy(1).check(&second).succeeds();
    dummy(1).del(&second).succeeds();
    assert_eq!(first.link_names(), ["lo"]);
    host.assert_clean();
}

fn these_links_are_as_the_reference_makes_them() {
    let vrf = json!({"type": "vrf", "vrfname": "blue"});
    assert_equivalent(&list([on_segment("ipvlan", json!({"mode": "l3s", "mtu": 1400}))]), "1.0.0");
    assert_equivalent(&list([on_segment("vlan", json!({"master": "uplink", "vlanId": 7}))]), "1.0.0");
    let without_routes = json!({"ipam": {"type": "host-local", "subnet": V4_SUBNET}});
    assert_equivalent(&list([on_segment("dummy", without_routes), vrf]), "1.0.0");
}

fn a_vlan_in_a_vrf_survives_every_kill() {
    let plugins = [json!({"type": "vlan", "master": "uplink", "vlanId": 7}), json!({"type": "vrf", "vrfname": "blue"})];
    assert_survives(&host(), list(plugins), Faults::Kills);
}
