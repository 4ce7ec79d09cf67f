//! IPv6 works from the first packet, and costs the node nothing.

use std::net::Ipv6Addr;

use serde_json::{Value, json};
use testkit::Family::V6;
use testkit::Protocol::Udp;
use testkit::harness::{Test, eventually};
use testkit::items;

use crate::support::*;

pub fn tests() -> Vec<Test> {
    testkit::tests![
        addresses_are_usable_the_moment_add_returns,
        the_first_packet_from_outside_is_forwarded,
        enabledad_detects_a_duplicate,
        ipv6_is_turned_on_in_a_pod_that_had_it_off,
        the_node_keeps_its_advertised_default_route,
    ]
}

fn both_kinds_of_link() -> [Value; 2] {
    [list([bridge(json!({}))]), list([ptp(json!({}))])]
}

fn addresses_are_usable_the_moment_add_returns() {
    for_each_list(both_kinds_of_link(), |host, network| {
        for id in ["first", "second"] {
            let pod = network.start(id);
            // With a single solicitation, a deaf gateway is a failure and not a delay.
            pod.set_sysctl("ipv6/neigh/eth0/mcast_solicit", "1");
            pod.dial(Udp, ip("fd00:80::1"), 53).from(pod.address(V6), 0).arrives(host, 53);

            let gateway = if host.has_link("cni0") { "cni0" } else { pod.host_link() };
            for link in [pod.link("eth0"), host.link(gateway)] {
                assert!(!link.is_tentative(), "{link:#?}");
            }
        }
    });
}

/// To solicit on behalf of a forwarded packet, the host needs a link-local address that is ready.
fn the_first_packet_from_outside_is_forwarded() {
    for_each_list(both_kinds_of_link(), |host, network| {
        host.outside.run(&format!("ip route add {V6_SUBNET} via {}", host.address(V6)));
        let pod = network.start("a");
        let gateway = if host.has_link("cni0") { "cni0" } else { pod.host_link() };
        host.set_sysctl(&format!("ipv6/neigh/{gateway}/mcast_solicit"), "1");
        host.outside.dial(Udp, pod.address(V6), 53).arrives(&pod, 53);
    });
}

fn enabledad_detects_a_duplicate() {
    let host = host();
    let network = host.network(list([bridge(json!({"enabledad": true}))]));
    let first = network.start("a");
    let link = first.link("eth0");
    let global = items(&link["addr_info"]).iter().find(|address| address["local"] == "fd00:80::2");
    assert!(global.is_some_and(|address| address["nodad"].is_null() && address["tentative"].is_null()), "{link:#?}");

    first.run("ip address add fd00:80::3/64 dev eth0 nodad");
    let before = host.traces();
    network.add(&host.pod("b")).fails(code::CONFLICT, &["fd00:80::3"]);
    assert_eq!(host.traces(), before);
}

fn ipv6_is_turned_on_in_a_pod_that_had_it_off() {
    for_each_list(both_kinds_of_link(), |host, network| {
        let pod = host.pod("a");
        pod.set_sysctl("ipv6/conf/all/disable_ipv6", "1");
        let pod = network.attach(pod);

        pod.reaches(host, ip("fd00:80::1"));
        assert_eq!(pod.sysctl("ipv6/conf/lo/disable_ipv6"), "0");
        assert_eq!(pod.sysctl("ipv6/conf/eth0/keep_addr_on_down"), "1");
    });
}

fn the_node_keeps_its_advertised_default_route() {
    for_each_list(both_kinds_of_link(), |host, network| {
        let has_route = || host.run("ip -6 route show default").contains("proto ra");
        host.run("ip -6 route del default");
        host.run("ip link add deaf type veth peer name mute");
        host.set_sysctl("ipv6/conf/deaf/accept_ra", "0");
        host.outside.advertise_router("downlink", Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 2));
        eventually("the host learns its default route", has_route);

        let pod = network.start("a");
        assert_eq!(host.sysctl("ipv6/conf/all/forwarding"), "1");
        assert!(has_route());
        let accept_ra = |link: &str| host.sysctl(&format!("ipv6/conf/{link}/accept_ra"));
        assert_eq!(accept_ra("uplink"), "2");
        assert_eq!(accept_ra("deaf"), "0");
        if host.has_link("cni0") {
            assert_eq!(accept_ra("cni0"), "0");
            assert_eq!(host.sysctl(&format!("ipv6/conf/{}/disable_ipv6", pod.host_link())), "1");
        } else {
            assert_eq!(accept_ra(pod.host_link()), "0");
        }
    });
}
