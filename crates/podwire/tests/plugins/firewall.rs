//! `firewall`, with real iptables of both kinds and with plain nftables.

use serde_json::{Value, json};
use testkit::Family::{V4, V6};
use testkit::Protocol::Tcp;
use testkit::harness::{Need, Test};
use testkit::{Host, Pod};

use crate::support::*;

const KINDS: [&str; 2] = ["nft", "legacy"];

pub fn tests() -> Vec<Test> {
    let tests = testkit::tests![
        pods_pass_a_closed_iptables_of_either_kind_and_obey_the_admin_chain,
        pods_pass_closed_chains_of_nftables_but_not_a_chosen_drop,
        fenced_bridges_do_not_reach_each_other,
        bad_keys_are_refused_and_change_nothing,
        rules_of_the_reference_are_accepted_and_removed.needs(Need::Reference),
    ];
    tests.into_iter().map(|test| test.needs(Need::Program("iptables-legacy"))).collect()
}

pub fn behind_firewall(main: Value, keys: Value) -> Value {
    list([main, portmap(json!({})), merge(json!({"type": "firewall"}), keys)])
}

pub fn masquerading() -> Value {
    bridge(json!({"ipMasq": true}))
}

/// Nothing but replies and published ports may come in, even from a neighbour that has a route.
pub fn assert_sheltered(host: &Host, pod: &Pod) {
    host.outside.run(&format!("ip route replace {V4_SUBNET} via {}", host.address(V4)));
    host.outside.cannot_reach(pod, pod.address(V4));
}

fn close_iptables(host: &Host, kind: &str) {
    if kind == "legacy" {
        use_legacy_iptables(host);
    }
    host.sh(&format!("iptables-{kind} -P FORWARD DROP; ip6tables-{kind} -A FORWARD -j DROP"));
}

fn pods_pass_a_closed_iptables_of_either_kind_and_obey_the_admin_chain() {
    for kind in KINDS {
        let host = host();
        close_iptables(&host, kind);
        let listing = || host.sh(&format!("iptables-{kind} -S; ip6tables-{kind} -S"));
        let network = host.network(behind_firewall(masquerading(), json!({"iptablesAdminChainName": "OPS"})));
        let pod = network.attach(publishing(host.pod("a"), 8080));
        assert_served(&host, &pod, 8080);
        assert_sheltered(&host, &pod);
        host.network(list([masquerading()])).start("bare").cannot_reach(&host.outside, host.outside_address(V4));

        host.run(&format!("iptables-{kind} -A OPS -d 192.0.2.1 -j DROP"));
        let (before, other) = (listing(), network.start("b"));
        other.cannot_reach(&host.outside, host.outside_address(V4));
        assert!(
            listing() == before && before.contains("--mark 0x1000/0x1000"),
            "a second pod adds no rule to {before}"
        );
        network.check(&pod).succeeds();
        host.run(&format!("ip6tables-{kind} -D FORWARD 1"));
        network.check(&pod).fails(code::MISMATCH, &["FORWARD", "-j CNI-FORWARD"]);
        network.del(&pod.forgotten()).succeeds();
        network.gc(&[]).succeeds();
        host.assert_clean();
    }
}

fn pods_pass_closed_chains_of_nftables_but_not_a_chosen_drop() {
    let host = host();
    host.sh("nft 'table inet wall { chain through { type filter hook forward priority 0; policy drop; }; }
        table ip6 fence { chain through { type filter hook forward priority 10; counter reject; }; }
        table ip mail { chain through { type filter hook forward priority 0; tcp dport 25 drop; }; }
        table inet after { chain out { type filter hook postrouting priority 0; meta mark != 0 drop; }; }'");
    let network = host.network(behind_firewall(masquerading(), json!({})));
    let pod = network.attach(publishing(host.pod("a"), 8080));
    assert_served(&host, &pod, 8080);
    assert_sheltered(&host, &pod);
    pod.dial(Tcp, host.outside_address(V4), 25).misses(&host.outside, 25);
    assert!(host.sh("iptables-nft -S").contains("-j CNI-ADMIN"));
    network.check(&pod).succeeds();
    host.run("nft flush chain inet wall through");
    network.check(&pod).fails(code::MISMATCH, &["inet wall through"]);
    host.sh(&format!("rm -r {}", Host::RECORD_DIR));
    network.del(&pod).succeeds();
    host.assert_clean();
}

fn fenced_bridges_do_not_reach_each_other() {
    for kind in KINDS {
        let host = host();
        close_iptables(&host, kind);
        let [same, strict, open] = [(1, "same-bridge"), (2, "isolated"), (3, "open")].map(|(number, policy)| {
            let subnets = [format!("10.8{number}.0.0/24"), format!("fd00:8{number}::/64")];
            let keys =
                json!({"bridge": format!("br{number}"), "ipMasq": true, "ipam": ipam(&[&subnets[0], &subnets[1]])});
            let network = host.network(behind_firewall(bridge(keys), json!({"ingressPolicy": policy}))).named(policy);
            let pods = ["a", "b"].map(|id| network.start(id));
            network.check(&pods[0]).succeeds();
            pods
        });
        for family in [V4, V6] {
            same[0].reaches(&same[1], same[1].address(family));
            same[0].cannot_reach(&strict[0], strict[0].address(family));
            strict[0].cannot_reach(&strict[1], strict[1].address(family));
            strict[0].reaches(&host.outside, host.outside_address(family));
            open[0].reaches(&strict[0], strict[0].address(family));
        }
        assert!(host.sh(&format!("iptables-{kind} -S")).contains("-i br1 ! -o br1"));
    }
}

fn bad_keys_are_refused_and_change_nothing() {
    let host = host();
    for (keys, code, words) in [
        (json!({"iptablesAdminChainName": "X -j ACCEPT\n-F"}), code::CONFIG, "iptablesAdminChainName"),
        (json!({"iptablesAdminChainName": "CNI-FORWARD"}), code::CONFIG, "iptablesAdminChainName"),
        (json!({"ingressPolicy": "shut"}), code::CONFIG, "same-bridge"),
        (json!({"backend": "firewalld"}), code::TRY_AGAIN, "firewalld is not on D-Bus"),
    ] {
        let (network, pod) = (host.network(behind_firewall(bridge(json!({})), keys)), host.pod("a"));
        network.add(&pod).fails(code, &[words]);
        assert_eq!(host.ruleset().trim(), "");
        network.del(&pod).succeeds();
        host.assert_clean();
    }
}

fn rules_of_the_reference_are_accepted_and_removed() {
    for kind in KINDS {
        let host = reference_host();
        close_iptables(&host, kind);
        let network = host.network(list([bridge(json!({})), json!({"type": "firewall"})])).speaking("1.0.0");
        let [gone, kept] = ["gone", "kept"].map(|id| network.start(id));
        install_ours(&host);
        network.check(&gone).succeeds();
        network.del(&gone).succeeds();
        let listing = host.sh(&format!("iptables-{kind} -S; ip6tables-{kind} -S"));
        let count = |pod: &Pod| [V4, V6].map(|family| listing.matches(&format!("{}/", pod.address(family))).count());
        assert_eq!((count(&gone), count(&kept)), ([0, 0], [2, 2]), "{listing}");
    }
}
