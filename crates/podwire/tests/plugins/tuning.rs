//! `tuning`.

use serde_json::{Value, json};
use testkit::harness::Test;
use testkit::{Host, Network, Pod};

use crate::support::*;

pub fn tests() -> Vec<Test> {
    testkit::tests![
        the_pod_is_tuned_and_the_node_is_not,
        nothing_outside_the_pods_net_settings_is_written,
        a_failure_puts_back_what_was_changed,
        the_nodes_allowlist_is_obeyed,
    ]
}

/// A running pod, and a network of only `tuning` to call about it.
fn tune(host: &Host, pod: &Pod, keys: Value) -> testkit::Reply {
    let config = request(merge(json!({"type": "tuning", "prevResult": pod.result}), keys));
    host.call("ADD", "tuning").about(pod).send(&config)
}

fn plain(host: &Host) -> Network<'_> {
    host.network(list([ptp(json!({}))]))
}

fn the_pod_is_tuned_and_the_node_is_not() {
    let host = host();
    let tuning = json!({
        "type": "tuning", "capabilities": {"mac": true}, "mac": "02:00:00:00:00:01", "mtu": 1400, "txQLen": 0, "allmulti": true,
        "sysctl": {"net.ipv4.conf.IFNAME.arp_ignore": "2", "net.ipv4.ip_local_port_range": "20000 30000", "net.core.somaxconn": "9"},
        "args": {"cni": {"mtu": 1300, "sysctl": {"net.core.somaxconn": "77"}}},
    });
    let network = host.network(list([ptp(json!({})), tuning]));
    let pod = network.attach(host.pod("a").interface("lan.7").with("mac", json!("02:00:00:00:00:02")));
    let link = pod.link("lan.7");
    assert!(link["mtu"] == 1300 && link["address"] == "02:00:00:00:00:02" && link.is("ALLMULTI"), "{}", *link);
    assert_eq!(link["txqlen"].as_u64().unwrap_or(0), 0);
    assert_eq!([pod.sysctl("ipv4/conf/lan.7/arp_ignore"), pod.sysctl("core/somaxconn")], ["2", "77"]);
    assert_ne!(host.sysctl("core/somaxconn"), "77");
    network.check(&pod).succeeds();
    pod.run("ip link set lan.7 mtu 1290");
    network.check(&pod).fails(code::MISMATCH, &["1290"]);
    pod.set_sysctl("core/somaxconn", "78");
    network.check(&pod).fails(code::MISMATCH, &["net.core.somaxconn", "78"]);

    let other = network.start("b");
    network.gc(&[&other]).succeeds();
    assert_eq!(host.list("/run/cni/tuning"), ["b_eth0.json"]);
    network.del(&other.forgotten()).succeeds();
    host.assert_clean();
}

fn nothing_outside_the_pods_net_settings_is_written() {
    let host = host();
    let pod = plain(&host).start("a");
    // None of these exists, so a hole would show as another error and do no harm.
    for key in [
        "kernel.nope",
        "net/../kernel/nope",
        "net/core/../../kernel/nope",
        "/proc/sys/net/nope",
        "net",
        "net..nope",
        "network.nope",
    ] {
        tune(&host, &pod, json!({"sysctl": {key: "1"}})).fails(code::CONFIG, &["not a setting under net"]);
    }
    let twice = request(json!({"type": "tuning", "prevResult": pod.result, "sysctl": {"net.a": "1", "net.b": "2"}}));
    let twice = twice.to_string().replace("net.b", "net.a");
    host.call("ADD", "tuning")
        .about(&pod)
        .send_bytes(twice.as_bytes())
        .fails(code::CONFIG, &["\"net.a\" is set twice"]);
}

fn a_failure_puts_back_what_was_changed() {
    let host = host();
    let pod = host.network(list([on_segment("macvlan", json!({}))])).start("a");
    let state = || (pod.sysctl("core/somaxconn"), pod.link("eth0")["address"].clone(), host.traces());
    let before = state();
    tune(&host, &pod, json!({"sysctl": {"net.core.somaxconn": "9", "net.nope": "1"}}))
        .fails(code::KERNEL, &["net/nope"]);
    assert_eq!(state(), before);
    let keys = json!({"sysctl": {"net.core.somaxconn": "9"}, "mac": "02:00:00:00:00:01", "mtu": 9000});
    tune(&host, &pod, keys).fails(code::KERNEL, &["eth0"]);
    assert_eq!(state(), before);
}

fn the_nodes_allowlist_is_obeyed() {
    let host = host();
    let pod = plain(&host).start("a");
    cover_etc(&host);
    host.sh(r"mkdir -p /etc/cni/tuning; printf '^net\\.ipv4\\.conf\\.IFNAME\\.[a-z_]*$\r\n\r\n' >/etc/cni/tuning/allowlist.conf");
    tune(&host, &pod, json!({"sysctl": {"net.ipv4.conf.IFNAME.arp_ignore": "1"}})).succeeds();
    let given = json!({"args": {"cni": {"sysctl": {"net.core.somaxconn": "9"}}}});
    tune(&host, &pod, given).fails(code::CONFIG, &["net.core.somaxconn", "allowlist.conf"]);
}
