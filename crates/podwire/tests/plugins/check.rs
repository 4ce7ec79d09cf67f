//! CHECK notices each thing that goes missing, and DEL copes with its absence.

use serde_json::{Value, json};
use testkit::harness::Test;
use testkit::{Host, Network, Pod, items, text};

use crate::support::*;

pub fn tests() -> Vec<Test> {
    testkit::tests![
        damage_to_a_bridged_pod_is_noticed,
        damage_to_a_routed_pod_is_noticed,
        a_missing_or_changed_limit_is_noticed,
        each_missing_nftables_element_is_noticed,
        missing_rules_are_noticed,
    ]
}

/// Shell commands for the host, each with a word that the complaint must contain. In both, `$veth` and `$ifb`
/// stand for the pod's links on the host, and `$pod` is `ip` inside the pod.
type Damage<'a> = (&'a str, &'a str);

const TO_ANY_POD: [Damage; 8] = [
    ("$pod address del 10.80.0.9/24 dev eth0", "10.80.0.9"),
    ("$pod address del fd00:80::9/64 dev eth0", "fd00:80::9"),
    ("$pod route del default", "0.0.0.0/0"),
    ("$pod -6 route del default", "::/0"),
    ("$pod link set eth0 address 02:00:00:00:00:01", "eth0"),
    ("ip link set $veth down", "$veth"),
    ("ip link del $veth", ""),
    ("rm /var/lib/cni/networks/pods/10.80.0.9 /var/lib/cni/networks/pods/fd00:80::9", "lease"),
];

fn pod(host: &Host) -> Pod {
    demanding(host.pod("a"), 8080).with("ips", json!(["10.80.0.9", "fd00:80::9"]))
}

fn assert_noticed(host: &Host, network: &Network, pod: &Pod, (damage, word): Damage) {
    println!("after {damage}");
    let pod = network.attach(pod.clone());
    let netns = pod.netns_path.trim_start_matches("/run/netns/");
    let expand = |text: &str| {
        text.replace("$veth", pod.host_link()).replace("$ifb", ifb(&pod)).replace("$pod", &format!("ip -n {netns}"))
    };
    host.sh(&expand(damage));
    network.check(&pod).fails(code::MISMATCH, &[&expand(word)]);
    network.del(&pod).succeeds();
}

fn assert_all_noticed<'a>(list: Value, damages: impl IntoIterator<Item = Damage<'a>>) {
    let host = host();
    let (network, pod) = (host.network(list), pod(&host));
    let healthy = network.attach(pod.clone());
    network.check(&healthy).succeeds();
    network.del(&healthy).succeeds();

    for damage in damages {
        assert_noticed(&host, &network, &pod, damage);
    }
    host.assert_clean();
}

fn damage_to_a_bridged_pod_is_noticed() {
    let own = [
        ("ip link set $veth nomaster", "cni0"),
        ("ip address del 10.80.0.1/24 dev cni0", "10.80.0.1"),
        ("ip link del cni0", "cni0"),
    ];
    assert_all_noticed(chained(full_bridge()), TO_ANY_POD.into_iter().chain(own));
}

fn damage_to_a_routed_pod_is_noticed() {
    let own = [
        ("ip route del 10.80.0.9", "10.80.0.9"),
        ("ip address del fd00:80::1/128 dev $veth", "fd00:80::1"),
        ("$pod route del 10.80.0.0/24", "10.80.0.0/24"),
        ("$pod link set lo down", "lo"),
    ];
    assert_all_noticed(merged(full_ptp()), TO_ANY_POD.into_iter().chain(own));
}

fn a_missing_or_changed_limit_is_noticed() {
    let damages = [
        ("tc qdisc del dev $veth root", "$veth"),
        ("tc qdisc change dev $veth root tbf rate 1gbit burst 100000 latency 25ms", "$veth"),
        ("tc qdisc del dev $veth ingress", "$veth"),
        ("tc filter del dev $veth ingress", "$veth"),
        ("tc qdisc del dev $ifb root", "$ifb"),
        ("ip link del $ifb", "egress"),
    ];
    assert_all_noticed(chained(full_ptp()), damages);
}

fn each_missing_nftables_element_is_noticed() {
    let host = host();
    let (network, pod) = (host.network(merged(full_bridge())), pod(&host));
    let healthy = network.attach(pod.clone());
    let ruleset = host.json("nft -j list ruleset");
    network.del(&healthy).succeeds();

    let objects = items(&ruleset["nftables"]).iter().filter_map(|object| object.as_object()?.iter().next());
    let filled: Vec<_> = objects.filter(|(_, body)| body.get("elem").is_some()).collect();
    assert!(!filled.is_empty(), "{ruleset}");
    for (kind, set) in filled {
        let flush = format!("nft flush {kind} {} podwire {}", text(&set["family"]), text(&set["name"]));
        assert_noticed(&host, &network, &pod, (&flush, ""));
    }
    host.assert_clean();
}

fn missing_rules_are_noticed() {
    for damage in ["nft flush ruleset", "nft flush table inet podwire", "nft flush table bridge podwire"] {
        let host = host();
        assert_noticed(&host, &host.network(chained(full_bridge())), &pod(&host), (damage, ""));
        host.assert_clean();
    }
}
