//! The `bridge` plugin. Its VLAN keys are in `stock_kernel`.

use serde_json::{Value, json};
use testkit::Family::{V4, V6};
use testkit::Protocol::{Tcp, Udp};
use testkit::harness::Test;
use testkit::text;

use crate::support::*;

pub fn tests() -> Vec<Test> {
    testkit::tests![
        pods_reach_each_other_and_the_host_in_either_family_or_both,
        neighbours_learn_at_once_who_has_taken_over_an_address,
        the_result_describes_the_real_links,
        without_is_gateway_the_host_stays_out_of_the_subnet,
        is_default_gateway_adds_the_default_routes_that_ipam_did_not,
        routes_keep_their_gateway_priority_table_and_scope,
        a_new_subnet_needs_force_address,
        only_an_overlapping_ipv6_address_is_a_conflict,
        mtu_applies_to_the_bridge_only_when_it_is_made,
        hairpin_and_promiscuous_modes_are_off_unless_asked_for,
        isolated_ports_reach_the_gateway_but_not_each_other,
        without_ipam_pods_share_a_bare_segment,
        the_pods_end_can_be_left_down,
        the_strongest_source_gives_the_mac,
        macspoofchk_drops_frames_from_another_mac,
        top_level_dns_replaces_ipams,
        the_gateways_mac_never_follows_the_ports,
        a_bridge_keeps_the_mac_it_was_given,
    ]
}

fn pods_reach_each_other_and_the_host_in_either_family_or_both() {
    for subnets in [&[V4_SUBNET][..], &[V6_SUBNET], &[V4_SUBNET, V6_SUBNET]] {
        let host = host();
        let network = host.network(list([bridge(json!({"ipam": ipam(subnets)}))]));
        let [a, b] = ["a", "b"].map(|id| network.start(id));

        for (family, subnet, switch) in
            [(V4, V4_SUBNET, "ipv4/ip_forward"), (V6, V6_SUBNET, "ipv6/conf/all/forwarding")]
        {
            assert_eq!(host.sysctl(switch) == "1", subnets.contains(&subnet), "{switch} with {subnets:?}");
            if subnets.contains(&subnet) {
                assert_eq!(a.dial(Udp, b.address(family), 53).arrives(&b, 53), a.address(family));
                assert_eq!(b.reaches(&host, host.address(family)), b.address(family));
                host.reaches(&a, a.address(family));
            }
        }
        network.del(&a).succeeds();
        network.del(&b).succeeds();
        host.assert_clean();
        assert!(host.has_link("cni0") && !a.has_link("eth0"));
    }
}

fn neighbours_learn_at_once_who_has_taken_over_an_address() {
    let host = host();
    let network = host.network(list([bridge(json!({}))]));
    let neighbour = network.start("neighbour");
    for id in ["earlier", "later"] {
        let pod = network.attach(host.pod(id).with_args("IP=10.80.0.9,fd00:80::9"));
        for family in [V4, V6] {
            host.dial(Udp, pod.address(family), 53).arrives(&pod, 53);
            neighbour.dial(Udp, pod.address(family), 53).arrives(&pod, 53);
        }
        network.del(&pod).succeeds();
    }
}

fn the_result_describes_the_real_links() {
    let host = host();
    let mut pod = host.pod("a");
    pod.ifname = "net1".to_owned();
    let pod = host.network(list([bridge(json!({"bridge": "br7"}))])).speaking("1.0.0").attach(pod);
    let (bridge, port, inside) = (host.link("br7"), host.link(pod.host_link()), pod.link("net1"));

    let expected = json!([
        {"name": "br7", "mac": bridge["address"]},
        {"name": port["ifname"], "mac": port["address"]},
        {"name": "net1", "mac": inside["address"], "sandbox": pod.netns_path},
    ]);
    assert_eq!(pod.result["interfaces"], expected);
    assert_eq!(inside.addresses(), addresses(&pod.result));
    assert_eq!(bridge.addresses(), ["10.80.0.1/24", "fd00:80::1/64"]);
    assert_eq!(port["master"], "br7");
    assert_eq!(pod.sysctl("ipv4/conf/net1/arp_notify"), "1");
    assert!(pod.host_link().starts_with("vethpw"), "{}", pod.host_link());
}

fn without_is_gateway_the_host_stays_out_of_the_subnet() {
    let host = host();
    let network = host.network(list([bridge(json!({"isGateway": false}))]));
    let [a, b] = ["a", "b"].map(|id| network.start(id));

    a.reaches(&b, b.address(V4));
    assert_eq!(host.link("cni0").addresses(), [""; 0]);
    assert_eq!(host.sysctl("ipv4/ip_forward"), "0");
}

fn is_default_gateway_adds_the_default_routes_that_ipam_did_not() {
    let host = host();
    let default_routes = |id, keys: Value, routes: Value| {
        let ipam = merge(ipam(&[V4_SUBNET, V6_SUBNET]), json!({"routes": routes}));
        let mut routes = host.network(list([merge(bridge(json!({"ipam": ipam})), keys)])).start(id).routes();
        routes.retain(|route| route.starts_with("default"));
        routes
    };
    let as_default = || json!({"isGateway": false, "isDefaultGateway": true});
    let ipv6 = "default via fd00:80::1 dev eth0 metric 1024";

    assert_eq!(default_routes("a", as_default(), json!([])), ["default via 10.80.0.1 dev eth0", ipv6]);
    assert_eq!(host.link("cni0").addresses(), ["10.80.0.1/24", "fd00:80::1/64"]);
    let own = json!([{"dst": "0.0.0.0/0", "gw": "10.80.0.99"}]);
    assert_eq!(default_routes("b", as_default(), own), ["default via 10.80.0.99 dev eth0", ipv6]);
    let no_gateway = json!([{"dst": "0.0.0.0/0"}, {"dst": "::/0"}]);
    assert_eq!(default_routes("c", as_default(), no_gateway), ["default via 10.80.0.1 dev eth0", ipv6]);
    assert_eq!(default_routes("d", json!({}), json!([])), [""; 0]);
}

fn routes_keep_their_gateway_priority_table_and_scope() {
    let host = host();
    let routes = json!([
        {"dst": "10.1.0.0/16"},
        {"dst": "10.2.0.0/16", "gw": "10.80.0.99", "priority": 50},
        {"dst": "10.3.0.0/16", "table": 1000},
        {"dst": "10.4.0.0/16", "scope": 200},
    ]);
    let network = host.network(list([bridge(json!({"ipam": merge(ipam(&[V4_SUBNET]), json!({"routes": routes}))}))]));
    let pod = network.start("a");

    let expected = [
        "10.1.0.0/16 via 10.80.0.1 dev eth0",
        "10.2.0.0/16 via 10.80.0.99 dev eth0 metric 50",
        "10.3.0.0/16 via 10.80.0.1 dev eth0 table 1000",
        "10.4.0.0/16 via 10.80.0.1 dev eth0 scope site",
        "10.80.0.0/24 dev eth0 proto kernel scope link src 10.80.0.2",
    ];
    assert_eq!(pod.routes(), expected);
    assert_eq!(pod.result["routes"], routes);
    network.check(&pod).succeeds();
}

fn a_new_subnet_needs_force_address() {
    let host = host();
    let on = |subnet, force| host.network(list([bridge(json!({"ipam": ipam(&[subnet]), "forceAddress": force}))]));
    let pod = on("10.61.1.0/24", false).start("a");
    on("10.61.1.0/24", false).del(&pod).succeeds();

    let pod = renamed(&pod, "b");
    on("10.61.2.0/24", false).add(&pod).fails(code::CONFLICT, &["cni0", "10.61.1.1", "10.61.2.1", "forceAddress"]);
    host.assert_clean();
    assert_eq!(host.link("cni0").addresses(), ["10.61.1.1/24"]);

    on("10.61.2.0/24", true).attach(pod).reaches(&host, ip("10.61.2.1"));
    assert_eq!(host.link("cni0").addresses(), ["10.61.2.1/24"]);
}

fn only_an_overlapping_ipv6_address_is_a_conflict() {
    let host = host();
    let on = |subnet, force| host.network(list([bridge(json!({"ipam": ipam(&[subnet]), "forceAddress": force}))]));
    on("fd00:61::/64", false).start("a");
    on("fd00:62::/64", false).start("b");

    let pod = host.pod("c");
    on("fd00:62:0:0:1::/80", false).add(&pod).fails(code::CONFLICT, &["fd00:62::1", "forceAddress"]);
    on("fd00:62:0:0:1::/80", true).add(&pod).succeeds();
    assert_eq!(host.link("cni0").addresses(), ["fd00:61::1/64", "fd00:62::1:0:0:1/80"]);
}

fn mtu_applies_to_the_bridge_only_when_it_is_made() {
    let host = host();
    for (id, mtu) in [("a", 1400), ("b", 9000)] {
        let pod = host.network(list([bridge(json!({"mtu": mtu}))])).start(id);
        assert_eq!(pod.link("eth0")["mtu"], mtu);
        assert_eq!(host.link(pod.host_link())["mtu"], mtu);
        assert_eq!(host.link("cni0")["mtu"], 1400);
    }
}

fn hairpin_and_promiscuous_modes_are_off_unless_asked_for() {
    let host = host();
    let modes = |id, keys| {
        let pod = host.network(list([bridge(keys)])).start(id);
        let hairpin = host.link(pod.host_link())["linkinfo"]["info_slave_data"]["hairpin"] == true;
        (hairpin, host.link("cni0").is("PROMISC"))
    };
    assert_eq!(modes("a", json!({})), (false, false));
    assert_eq!(modes("b", json!({"hairpinMode": true})), (true, false));
    assert_eq!(modes("c", json!({"promiscMode": true})), (false, true));
}

fn isolated_ports_reach_the_gateway_but_not_each_other() {
    let host = host();
    let network = host.network(list([bridge(json!({"portIsolation": true}))]));
    let [a, b] = ["a", "b"].map(|id| network.start(id));
    a.reaches(&host, ip("10.80.0.1"));
    b.reaches(&host, ip("10.80.0.1"));
    a.cannot_reach(&b, b.address(V4));
}

fn without_ipam_pods_share_a_bare_segment() {
    let host = host();
    let [a, b] = [("a", json!({})), ("b", Value::Null)].map(|(id, ipam)| {
        let network = host.network(list([json!({"type": "bridge", "ipam": ipam})]));
        let pod = network.start(id);
        assert_eq!(addresses(&pod.result), [""; 0]);
        network.check(&pod).succeeds();
        pod
    });
    a.run("ip address add 10.9.0.1/24 dev eth0");
    b.run("ip address add 10.9.0.2/24 dev eth0");
    a.reaches(&b, ip("10.9.0.2"));
}

fn the_pods_end_can_be_left_down() {
    let host = host();
    let network = host.network(list([json!({"type": "bridge", "disableContainerInterface": true})]));
    let pod = network.start("a");
    assert!(!pod.link("eth0").is("UP"));
    assert!(host.link(pod.host_link()).is("UP"));
    network.del(&pod).succeeds();
    host.assert_clean();
}

fn the_strongest_source_gives_the_mac() {
    let host = host();
    let mac = |id, keys| {
        let pod =
            host.network(list([bridge(keys)])).attach(host.pod(id).with_args("IgnoreUnknown=1;MAC=02:00:00:00:00:01"));
        assert_eq!(pod.link("eth0")["address"], pod.result["interfaces"][2]["mac"]);
        text(&pod.result["interfaces"][2]["mac"]).to_owned()
    };
    let args = json!({"cni": {"mac": "02:00:00:00:00:02"}});
    assert_eq!(mac("a", json!({})), "02:00:00:00:00:01");
    assert_eq!(mac("b", json!({"args": args})), "02:00:00:00:00:02");
    assert_eq!(mac("c", json!({"args": args, "runtimeConfig": {"mac": "02:00:00:00:00:0A"}})), "02:00:00:00:00:0a");
}

fn macspoofchk_drops_frames_from_another_mac() {
    let host = host();
    let checked = host.network(list([bridge(json!({"macspoofchk": true}))])).start("checked");
    let free = host.network(list([bridge(json!({}))])).start("free");
    let to_gateway = |pod: &testkit::Pod| pod.dial(Tcp, ip("10.80.0.1"), 80).arrives(&host, 80);
    to_gateway(&checked);

    checked.run("ip link set eth0 address 02:00:00:00:00:01");
    free.run("ip link set eth0 address 02:00:00:00:00:02");
    to_gateway(&free);
    checked.dial(Udp, ip("10.80.0.1"), 53).misses(&host, 53);
    checked.dial(Udp, free.address(V4), 53).misses(&free, 53);
}

fn top_level_dns_replaces_ipams() {
    let host = host();
    host.write("/run/resolv.conf", "nameserver 10.96.0.10\n");
    let ipam = merge(ipam(&[V4_SUBNET]), json!({"resolvConf": "/run/resolv.conf"}));
    let dns = |id, dns| host.network(list([bridge(json!({"ipam": ipam, "dns": dns}))])).start(id).result["dns"].take();

    assert_eq!(dns("a", json!({})), json!({"nameservers": ["10.96.0.10"]}));
    assert_eq!(dns("b", json!({"search": ["lan"]})), json!({"search": ["lan"]}));
}

fn the_gateways_mac_never_follows_the_ports() {
    for made_beforehand in [false, true] {
        let host = host();
        if made_beforehand {
            host.run("ip link add cni0 type bridge");
        }
        let network = host.network(list([bridge(json!({}))]));
        let mut pods = ["a", "b", "c"].map(|id| network.start(id));
        let mac = host.link("cni0")["address"].clone();
        assert!(pods.iter().all(|pod| pod.result["interfaces"][0]["mac"] == mac), "{mac} in {pods:#?}");

        // Left to itself, a bridge takes the lowest MAC among its ports.
        pods.sort_by_key(|pod| pod.result["interfaces"][1]["mac"].to_string());
        let [lowest, _, survivor] = &pods;
        survivor.reaches(&host, ip("10.80.0.1"));
        network.del(lowest).succeeds();
        assert_eq!(host.link("cni0")["address"], mac);
        survivor.dial(Udp, ip("10.80.0.1"), 53).arrives(&host, 53);
    }
}

fn a_bridge_keeps_the_mac_it_was_given() {
    let host = host();
    host.run("ip link add cni0 address fe:ff:00:00:00:01 type bridge");
    host.network(list([bridge(json!({}))])).start("a").reaches(&host, ip("10.80.0.1"));
    assert_eq!(host.link("cni0")["address"], "fe:ff:00:00:00:01");
}
