//! Breaking a node, and seeing it mended. How soon is for the benchmark to say.

use serde_json::Value;
use testkit::cluster::{Host, retry};
use testkit::harness::eventually;
use testkit::{items, text};

use super::simulation::steps::can_protect_tables;
use super::site::{HOST_PORT, Site, published};
use crate::web::Client;

/// All that a node's pod network consists of, without what differs from one making to the next.
fn state(node: &Host) -> Result<Vec<String>, String> {
    let script = "ip -4 route; ip -6 route show proto 112; ip -6 route show proto boot; ip neighbour show nud permanent
        bridge fdb show dev podwire0; ip -brief link show podwire0; cat /sys/class/net/podwire0/mtu
        ip -brief address show podwire0 scope global; sysctl net.ipv4.ip_forward net.ipv6.conf.all.forwarding
        nft --stateless list table inet podwire-node; nft --stateless list table inet podwire";
    let mut lines: Vec<_> = node.try_run(script)?.lines().map(|line| line.trim().to_owned()).collect();
    lines.retain(|line| !line.is_empty());
    lines.sort();
    Ok(lines)
}

/// The path must be the tunnel, on routed segments and in both families.
pub fn check_each_break_is_mended(site: &Site) {
    let (near, far, node) = (site.pod("near"), site.pod("far"), site.cluster.host("node1"));
    let sound = state(&node).expect("a sound node");
    let flap = "ip link set eth0 down; ip link set eth0 up; ip address add fd00:30:1::11/64 dev eth0 nodad
        ip route add default via 172.30.1.1; ip route add ::/0 via fd00:30:1::1";
    let pod_routes = format!("ip route del {}; ip route del {}", near.addresses[0], near.addresses[1]);
    for damage in [
        "ip -4 route flush proto 112; ip -6 route flush proto 112",
        &pod_routes,
        "ip link del podwire0",
        "ip link set podwire0 down",
        "ip link set podwire0 address 02:00:00:00:00:01",
        "ip link set podwire0 mtu 1300",
        "ip address flush dev podwire0 scope global",
        "ip neighbour flush dev podwire0 nud permanent",
        "bridge fdb del $(bridge fdb show dev podwire0 | cut -d' ' -f1) dev podwire0",
        "sysctl -qw net.ipv4.ip_forward=0 net.ipv6.conf.all.forwarding=0",
        "nft flush map inet podwire hostports_any4",
        "nft flush ruleset",
        flap,
    ] {
        node.run(damage);
        // This waits a third of the agent's slow pass, which therefore cannot be what mends them all.
        eventually(&format!("`{damage}` is undone"), || state(&node).is_ok_and(|state| state == sound));
        for (family, &address) in far.addresses.iter().enumerate() {
            assert_eq!(near.netns.reaches(&far.netns, address), near.addresses[family], "after `{damage}`");
        }
    }
    let outside = site.cluster.host("outside");
    for (&at_node, at_outside) in node.addresses().iter().zip(outside.addresses()) {
        assert_eq!(Client::Host(site.cluster.host("outside")).ask(at_node, HOST_PORT).server, "near");
        assert_eq!(near.netns.reaches(&outside.netns(), at_outside), at_node);
    }
}

/// The path must be the tunnel, and no pod may have been isolated. Under `--services` the kernel may refuse the damage.
pub fn check_the_node_table_holds(site: &Site) {
    let (near, far, node) = (site.pod("near"), site.pod("far"), site.cluster.host("node1"));
    let (sound, is_protected) = (state(&node).expect("a sound node"), site.serves_services && can_protect_tables());
    for damage in [
        "nft flush set inet podwire-node nodes4",
        "nft flush chain inet podwire-node masquerading",
        "(echo delete table inet podwire-node; nft list table inet podwire-node) >/run/saved; nft -f /run/saved
         nft delete table inet podwire-node",
    ] {
        assert_eq!(node.try_run(damage).is_err(), is_protected, "{damage}");
        eventually(&format!("`{damage}` is undone"), || state(&node).is_ok_and(|state| state == sound));
        near.netns.reaches(&far.netns, far.addresses[0]);
    }
}

/// Does to the first node what a reboot does: its containers end, and the kernel forgets its rules and links.
pub fn restart_node(site: &Site) {
    let (node, before) = (site.cluster.host("node1"), site.pod("near").addresses);
    node.without("kubelet", || {
        node.run("for it in $(ctr -n k8s.io tasks list -q); do ctr -n k8s.io tasks kill -s KILL $it || :; done");
        retry("its containers have ended", || node.try_run("! ctr -n k8s.io tasks list | grep RUNNING"));
        node.run(
            r#"nft flush ruleset; conntrack --flush; ip link del podwire0
               sed -i 's/"bootId":"/&earlier-/' /var/lib/cni/podwire/attachments/*/*"#,
        );
    });
    retry("its pod has a new sandbox", || {
        let addresses = site.cluster.get("pod near")["status"]["podIP"].take();
        addresses.as_str().filter(|it| *it != before[0].to_string()).map(drop).ok_or(addresses.to_string())
    });
    site.await_paths("vxlan");
}

pub fn check_a_vanished_pod_is_reclaimed(site: &Site) {
    let node = site.cluster.host("node1");
    let mut doomed = published("doomed", "node1");
    doomed["spec"]["containers"][0]["ports"][0]["hostPort"] = 9090.into();
    site.cluster.apply(&doomed.to_string());
    let (near, doomed) = (site.pod("near"), site.pod("doomed"));
    let names = || {
        let status = site.status("node1").expect("a status");
        items(&status["pods"]).iter().map(|pod| text(&pod["pod"]["name"]).to_owned()).collect::<Vec<_>>()
    };
    let has_traces = |address: std::net::IpAddr| {
        let lease = node.path(&format!("/var/lib/cni/networks/podwire/{address}"));
        (lease.exists(), node.run("nft list table inet podwire").contains(&format!("{address} . 80")))
    };
    assert_eq!((names(), has_traces(doomed.addresses[0])), (vec!["near".into(), "doomed".into()], (true, true)));

    doomed.netns.run("ip link del eth0");
    eventually("the pod is reclaimed", || names() == ["near"]);
    assert_eq!([doomed.addresses[0], near.addresses[0]].map(has_traces), [(false, false), (true, true)]);
}

/// The kubelet goes on reporting the old address, as one with `--node-ip` does.
pub fn check_a_new_node_address_is_followed(site: &Site) {
    let (near, far) = (site.pod("near"), site.pod("far"));
    let change = "ip address del 172.30.2.12/24 dev eth0; ip address add 172.30.2.99/24 dev eth0
        ip route add default via 172.30.2.1";
    site.cluster.host("node2").run(change);
    retry("node1 knows the new address", || {
        let peers: Value = site.status("node1")?["peers"].take();
        if peers[0]["via"] == "172.30.2.99" { Ok(()) } else { Err(peers.to_string()) }
    });
    for (family, &address) in far.addresses.iter().enumerate() {
        assert_eq!(near.netns.reaches(&far.netns, address), near.addresses[family]);
    }
}
