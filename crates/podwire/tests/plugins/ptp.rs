//! The `ptp` plugin.

use serde_json::json;
use testkit::Family::{V4, V6};
use testkit::Protocol::Udp;
use testkit::harness::Test;

use crate::support::*;

pub fn tests() -> Vec<Test> {
    testkit::tests![
        pods_reach_each_other_and_the_host_in_either_family_or_both,
        the_subnet_is_reached_through_the_gateway,
        mtu_and_dns_are_applied,
        the_gateway_stays_when_another_pod_leaves,
        a_pod_can_be_the_next_hop_of_a_host_route,
    ]
}

fn pods_reach_each_other_and_the_host_in_either_family_or_both() {
    for (subnets, families) in
        [(&[V4_SUBNET][..], &[V4][..]), (&[V6_SUBNET], &[V6]), (&[V4_SUBNET, V6_SUBNET], &[V4, V6])]
    {
        let host = host();
        let routes_before = host.routes();
        let network = host.network(list([ptp(json!({"ipam": ipam(subnets)}))]));
        let [a, b] = ["a", "b"].map(|id| network.start(id));

        for &family in families {
            assert_eq!(a.dial(Udp, b.address(family), 53).arrives(&b, 53), a.address(family));
            assert_eq!(b.reaches(&host, host.address(family)), b.address(family));
            host.reaches(&a, a.address(family));
        }
        network.del(&a).succeeds();
        network.del(&b).succeeds();
        host.assert_clean();
        assert_eq!(host.routes(), routes_before);
    }
}

fn the_subnet_is_reached_through_the_gateway() {
    let host = host();
    let pod = host.network(list([ptp(json!({}))])).speaking("1.0.0").start("a");
    let (outer, inner) = (host.link(pod.host_link()), pod.link("eth0"));

    let interfaces = json!([
        {"name": outer["ifname"], "mac": outer["address"]},
        {"name": "eth0", "mac": inner["address"], "sandbox": pod.netns_path},
    ]);
    assert_eq!(pod.result["interfaces"], interfaces);
    assert_eq!(pod.result["ips"][0], json!({"address": "10.80.0.2/24", "gateway": "10.80.0.1", "interface": 1}));
    assert_eq!(inner.addresses(), ["10.80.0.2/24", "fd00:80::2/64"]);
    assert_eq!(outer.addresses(), ["10.80.0.1/32", "fd00:80::1/128"]);
    let routes = [
        "10.80.0.0/24 via 10.80.0.1 dev eth0 src 10.80.0.2",
        "10.80.0.1 dev eth0 scope link src 10.80.0.2",
        "default via 10.80.0.1 dev eth0",
        "default via fd00:80::1 dev eth0 metric 1024",
        "fd00:80::/64 via fd00:80::1 dev eth0 src fd00:80::2 metric 1024",
        "fd00:80::1 dev eth0 src fd00:80::2 metric 1024",
    ];
    assert_eq!(pod.routes(), routes);
}

fn mtu_and_dns_are_applied() {
    let host = host();
    let dns = json!({"nameservers": ["10.96.0.10"], "search": ["lan"]});
    let pod = host.network(list([ptp(json!({"mtu": 1460, "dns": dns}))])).start("a");
    assert_eq!(pod.link("eth0")["mtu"], 1460);
    assert_eq!(host.link(pod.host_link())["mtu"], 1460);
    assert_eq!(pod.result["dns"], dns);
}

fn the_gateway_stays_when_another_pod_leaves() {
    let host = host();
    let network = host.network(list([ptp(json!({}))]));
    let [a, b] = ["a", "b"].map(|id| network.start(id));
    network.del(&a).succeeds();
    b.reaches(&host, ip("10.80.0.1"));
    b.reaches(&host, ip("fd00:80::1"));
}

fn a_pod_can_be_the_next_hop_of_a_host_route() {
    let host = host();
    let router = host.network(list([ptp(json!({}))])).start("router");
    router.run("ip address add 10.9.0.1/32 dev eth0");
    host.run(&format!("ip route add 10.9.0.0/16 via {}", router.address(V4)));
    host.reaches(&router, ip("10.9.0.1"));
}
