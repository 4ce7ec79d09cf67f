//! Swapping the plugins on a live node: ours clean up after pods that the reference added.

use serde_json::json;
use testkit::Host;
use testkit::harness::{Need, Test};

use crate::support::*;

pub fn tests() -> Vec<Test> {
    testkit::tests![
        del_removes_iptables_nft_rules.needs(Need::Reference).needs(Need::Program("iptables-nft")),
        del_removes_iptables_legacy_rules.needs(Need::Reference).needs(Need::Program("iptables-legacy")),
        del_removes_nftables_rules,
        the_all_in_one_del_removes_a_routed_pod.needs(Need::Reference).needs(Need::Program("iptables-nft")),
        gc_removes_orphaned_iptables_rules.needs(Need::Reference).needs(Need::Program("iptables-nft")),
        gc_removes_orphaned_nftables_rules,
    ]
}

/// Everything in the host's firewall, by whichever means it was written.
fn rules(host: &Host, backend: &str) -> Vec<String> {
    let listing = host.sh(&format!(
        "iptables-{backend}-save -t nat; ip6tables-{backend}-save -t nat; nft --stateless list ruleset bridge"
    ));
    // Comment lines hold the time, and chain lines end in counters.
    let lines = listing.lines().filter(|line| !line.starts_with('#'));
    lines.map(|line| line.split(" [").next().unwrap_or(line).to_owned()).collect()
}

fn reference_host_with_iptables_nft() -> Host {
    let host = reference_host();
    host.provide("iptables-nft", "iptables");
    host.provide("ip6tables-nft", "ip6tables");
    host
}

/// Installs our plugins, which get no iptables command to help them.
fn swap_without_tools(host: &Host) {
    host.sh(&format!("rm -r {}", Host::TOOL_DIR));
    install_ours(host);
}

fn assert_del_takes_over(host: &Host, backend: &str, swap: fn(&Host)) {
    let network = host.network(chained(full_bridge())).speaking("1.0.0");
    let kept = network.attach(demanding(host.pod("c0ffee01"), 8080));
    let (traces_of_one, rules_of_one) = (host.traces(), rules(host, backend));
    let deleted = network.attach(demanding(host.pod("c0ffee02"), 8081));
    assert!(rules(host, backend).concat().contains("c0ffee02"));

    swap(host);
    network.del(&deleted).succeeds();
    assert_eq!(host.traces(), traces_of_one);
    let mut left = rules(host, backend);
    left.retain(|line| !rules_of_one.contains(line));
    assert_eq!(left, [""; 0]);

    let ours = network.attach(demanding(host.pod("ours"), 8081));
    assert_served(host, &ours, 8081);
    assert_served(host, &kept, 8080);
    network.del(&ours).succeeds();

    host.destroy(&kept);
    network.del(&kept.forgotten()).succeeds();
    host.assert_clean();
    assert_no_pod_in(&rules(host, backend));
}

#[track_caller]
fn assert_no_pod_in(rules: &[String]) {
    let is_a_pods = |line: &&String| line.contains("c0ffee") || line.contains("CNI-") && !line.contains("CNI-HOSTPORT");
    assert_eq!(rules.iter().find(is_a_pods), None, "{rules:#?}");
}

fn del_removes_iptables_nft_rules() {
    assert_del_takes_over(&reference_host_with_iptables_nft(), "nft", swap_without_tools);
}

fn del_removes_iptables_legacy_rules() {
    let host = reference_host();
    use_legacy_iptables(&host);
    assert_del_takes_over(&host, "legacy", install_ours);
}

fn the_all_in_one_del_removes_a_routed_pod() {
    let host = reference_host_with_iptables_nft();
    let pod = host.network(chained(full_ptp())).speaking("1.0.0").attach(demanding(host.pod("c0ffee01"), 8080));

    swap_without_tools(&host);
    host.network(merged(full_ptp())).speaking("1.0.0").del(&pod).succeeds();
    host.assert_clean();
    assert_no_pod_in(&rules(&host, "nft"));
}

fn gc_removes_orphaned_iptables_rules() {
    let host = reference_host_with_iptables_nft();
    let on = |subnet| list([ptp(json!({"ipMasq": true, "ipam": ipam(&[subnet])})), portmap(json!({}))]);
    let start = |name, subnet, id, port| {
        host.network(on(subnet)).named(name).speaking("1.0.0").attach(publishing(host.pod(id), port))
    };
    let kept = start("pods", V4_SUBNET, "kept", 8080);
    start("other", "10.81.0.0/24", "elsewhere", 8081);
    let before = (host.traces(), rules(&host, "nft"));
    host.destroy(&start("pods", V4_SUBNET, "orphan", 8082));

    swap_without_tools(&host);
    host.network(on(V4_SUBNET)).gc(&[&kept]).succeeds();
    assert_eq!((host.traces(), rules(&host, "nft")), before);
}

/// The reference 1.3.0 has no nftables backend, so its successor's rules come from a listing.
fn host_with_nftables_rules() -> Host {
    let host = host();
    host.write("/run/reference.nft", include_str!("fixtures/reference.nft"));
    host.sh("nft -f /run/reference.nft");
    host.write(&format!("{LEASES}/10.80.0.2"), "c0ffee01\r\neth0");
    host.write(&format!("{LEASES}/10.80.0.3"), "c0ffee02\r\neth0");
    host
}

fn lines_without(ruleset: &str, id: &str) -> Vec<String> {
    ruleset.lines().filter(|line| !line.contains(id)).map(str::to_owned).collect()
}

fn del_removes_nftables_rules() {
    let host = host_with_nftables_rules();
    let expected = lines_without(&host.ruleset(), "c0ffee01");

    host.network(chained(full_bridge())).del(&publishing(host.pod("c0ffee01"), 8080).forgotten()).succeeds();
    assert_eq!(Vec::from_iter(host.ruleset().lines()), expected);
    assert_eq!(host.leases("pods"), ["10.80.0.3"]);
}

/// Its port rules name no network, so GC cannot tell whose they are; the masquerade rules do.
fn gc_removes_orphaned_nftables_rules() {
    let host = host_with_nftables_rules();
    let masquerading = || host.run("nft list table inet cni_plugins_masquerade");
    let before = host.ruleset();
    host.network(chained(full_bridge())).named("other").gc(&[]).succeeds();
    assert_eq!(host.ruleset(), before);

    let expected = lines_without(&masquerading(), "c0ffee01");
    host.network(chained(full_bridge())).gc(&[&host.pod("c0ffee02")]).succeeds();
    assert_eq!(Vec::from_iter(masquerading().lines()), expected);
    assert!(host.run("nft list table ip cni_hostport").contains("c0ffee02"));
}
