//! `podwire try`.

use testkit::harness::{Need, Test};
use testkit::{Host, items, text};

use crate::support::{Judge, PODWIRE, host, listing, podwire, podwire_as_nobody};

pub fn tests() -> Vec<Test> {
    testkit::tests![
        every_check_passes_and_nothing_changes,
        it_needs_neither_root_nor_other_programs,
        the_reference_plugins_pass.needs(Need::Reference).needs(Need::Program("iptables")),
        isolated_pods_fail_pod_to_pod,
        a_wrong_port_fails_the_published_port,
        no_masquerade_fails_masquerade,
        a_lax_limit_fails_the_rate_limit,
        a_del_that_does_nothing_fails_teardown,
        a_missing_plugin_stops_the_trial,
        a_refusal_by_the_kernel_suggests_modules,
    ]
}

#[rustfmt::skip]
const CHECKS: [&str; 13] = [
    "first pod", "second pod", "pod to pod", "published port", "masquerade", "rate limit", "teardown",
    "node ranges", "tunnel", "probes", "pods on nodes", "direct route", "VXLAN",
];

/// Has one plugin run `sabotage` before the real one, or in front of it, and returns the checks that fail.
fn failures_with(plugin: &str, sabotage: &str) -> Vec<String> {
    let host = host();
    host.install(PODWIRE.as_ref());
    host.sh(&format!("mkdir /run/real; ln -s {PODWIRE} /run/real/{plugin}"));
    host.install_script(plugin, &format!("{sabotage} /run/real/{plugin}"));
    failures(&host)
}

fn failures(host: &Host) -> Vec<String> {
    let report = podwire(host, "try --cni-bin-dir /run/plugins --output json").json(1);
    assert_eq!(report["ok"], false);
    let failed = items(&report["checks"]).iter().filter(|check| check["ok"] == false);
    failed.map(|check| format!("{}: {}", text(&check["name"]), text(&check["detail"]))).collect()
}

#[track_caller]
fn assert_begin(failures: &[String], beginnings: &[&str]) {
    let agree = failures.iter().zip(beginnings).all(|(failure, beginning)| failure.starts_with(beginning));
    assert!(agree && failures.len() == beginnings.len(), "{failures:#?}");
}

fn every_check_passes_and_nothing_changes() {
    let host = host();
    let state = || (listing(&host, "/run /var/lib"), host.link_names(), host.ruleset());
    let before = state();
    let report = podwire(&host, "try --output json").json(0);
    let passed = items(&report["checks"]).iter().filter(|check| check["ok"] == true && check["milliseconds"].is_f64());
    assert_eq!(passed.map(|check| text(&check["name"])).collect::<Vec<_>>(), CHECKS);
    assert_eq!(state(), before);
}

fn it_needs_neither_root_nor_other_programs() {
    let said = podwire_as_nobody(&host(), "try").succeeds();
    assert!(CHECKS.iter().all(|check| said.contains(&format!(" ok  {check}"))), "{said}");
}

fn the_reference_plugins_pass() {
    let host = host();
    host.install_reference(&["bridge", "host-local", "portmap", "bandwidth"]);
    assert_eq!(podwire(&host, "try --cni-bin-dir /run/plugins --output json").json(0)["ok"], true);
}

fn isolated_pods_fail_pod_to_pod() {
    let failures = failures_with("bridge", r#"sed 's/"ipMasq"/"portIsolation":true,&/' |"#);
    assert_begin(&failures, &["pod to pod: no connection to 10.87.0.2:80", "rate limit: no connection"]);
}

fn a_wrong_port_fails_the_published_port() {
    let failures = failures_with("portmap", "sed s/:8080,/:8081,/ |");
    assert_begin(&failures, &["published port: no connection to 192.0.2.2:8080"]);
}

fn no_masquerade_fails_masquerade() {
    assert_begin(&failures_with("bridge", "sed s/ipMasq/other/ |"), &["masquerade: no connection to 192.0.2.1"]);
}

fn a_lax_limit_fails_the_rate_limit() {
    assert_begin(&failures_with("bandwidth", "sed s/ingress/other/g |"), &["rate limit: slow received"]);
}

fn a_del_that_does_nothing_fails_teardown() {
    let failures = failures_with("bridge", "[ $CNI_COMMAND = DEL ] ||");
    assert_begin(&failures, &["teardown: left behind: the lease of 10.87.0.2, the lease of 10.87.0.3, link"]);
}

fn a_missing_plugin_stops_the_trial() {
    assert_begin(&failures(&host()), &["first pod: network podwire-try: failed to find plugin \"bridge\""]);
}

fn a_refusal_by_the_kernel_suggests_modules() {
    let failures = failures_with("bandwidth", r#"echo '{"code": 100, "msg": "unknown qdisc"}'; exit 1;"#);
    assert!(matches!(&failures[..], [failure] if failure.contains("sudo modprobe")), "{failures:?}");
}
