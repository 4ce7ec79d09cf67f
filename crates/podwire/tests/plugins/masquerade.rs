//! `ipMasq`.

use std::net::{Ipv4Addr, UdpSocket};
use std::time::Duration;

use serde_json::json;
use testkit::Family::{V4, V6};
use testkit::harness::{Test, patience};

use crate::support::*;

pub fn tests() -> Vec<Test> {
    testkit::tests![
        only_traffic_that_leaves_the_subnet_is_masqueraded,
        a_pod_without_ip_masq_keeps_its_address_beside_one_with_it,
        multicast_keeps_its_source,
    ]
}

fn only_traffic_that_leaves_the_subnet_is_masqueraded() {
    for_each_list([bridge, ptp].map(|plugin| list([plugin(json!({"ipMasq": true}))])), |host, network| {
        let [a, b] = ["a", "b"].map(|id| network.start(id));
        for family in [V4, V6] {
            assert_eq!(a.reaches(&host.outside, host.outside_address(family)), host.address(family));
            assert_eq!(a.reaches(&b, b.address(family)), a.address(family));
        }
    });
}

fn a_pod_without_ip_masq_keeps_its_address_beside_one_with_it() {
    let host = host();
    let hidden = host.network(list([bridge(json!({"ipMasq": true}))])).start("hidden");
    let open = host.network(list([bridge(json!({}))])).start("open");
    for (family, subnet) in [(V4, V4_SUBNET), (V6, V6_SUBNET)] {
        host.outside.run(&format!("ip route add {subnet} via {}", host.address(family)));
        assert_eq!(hidden.reaches(&host.outside, host.outside_address(family)), host.address(family));
        assert_eq!(open.reaches(&host.outside, host.outside_address(family)), open.address(family));
    }
}

fn multicast_keeps_its_source() {
    let host = host();
    // Only with br_netfilter does bridged multicast meet the NAT rules.
    set_bridge_netfilter(&host, true);
    let network = host.network(list([bridge(json!({"ipMasq": true}))]));
    let [a, b] = ["a", "b"].map(|id| network.start(id));

    let group = Ipv4Addr::new(224, 0, 0, 251);
    let received = b.enter(|| {
        let listener = UdpSocket::bind((group, 5353))?;
        listener.join_multicast_v4(&group, &Ipv4Addr::UNSPECIFIED)?;
        listener.set_read_timeout(Some(patience(Duration::from_secs(5))))?;
        a.enter(|| UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?.send_to(b"?", (group, 5353)))?;
        listener.recv_from(&mut [0])
    });
    assert_eq!(received.expect("the datagram arrives").1.ip(), a.address(V4));
}
