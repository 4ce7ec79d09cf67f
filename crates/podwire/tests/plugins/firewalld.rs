//! `firewall` with a real firewalld, on a bus of the test's own.

use std::path::PathBuf;

use serde_json::json;
use testkit::Family::V4;
use testkit::harness::{Need, Test, eventually};

use crate::firewall::{assert_sheltered, behind_firewall, masquerading};
use crate::support::*;

const PACKAGE: &str = "PODWIRE_TEST_FIREWALLD_DIR";
const BUS: &str = r#"<busconfig><type>system</type><listen>unix:path=/run/dbus/system_bus_socket</listen><auth>EXTERNAL</auth>
    <policy context="default"><allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/></policy></busconfig>"#;

pub fn tests() -> Vec<Test> {
    testkit::tests![pods_join_and_leave_a_zone.needs(Need::Folder(PACKAGE)).needs(Need::Program("dbus-daemon"))]
}

fn pods_join_and_leave_a_zone() {
    let (host, package) = (host(), PathBuf::from(std::env::var_os(PACKAGE).expect("the test needs it")));
    let package = package.to_str().expect("the path is text");
    host.write("/run/dbus/bus.conf", BUS);
    let _bus = spawn(&host, "dbus-daemon", ["--config-file=/run/dbus/bus.conf", "--nofork"]);
    eventually("the bus listens", || host.path("/run/dbus/system_bus_socket").exists());
    let network = host.network(behind_firewall(masquerading(), json!({})));
    network.del(&network.start("before")).succeeds();

    host.write("/run/settings/firewalld.conf", "DefaultZone=public\nCleanupModulesOnExit=no\nIPv6_rpfilter=no\n");
    let (program, defaults) =
        (format!("{package}/usr/sbin/firewalld"), format!("--default-config={package}/usr/lib/firewalld"));
    let flags = ["--nofork", "--nopid", "--log-target=console", "--system-config=/run/settings", &defaults];
    let mut firewalld = spawn(&host, &program, flags);
    let ask =
        |question: &str| host.sh(&format!("{package}/usr/bin/firewall-cmd {question} 2>&1 || true")).trim().to_owned();
    eventually("firewalld runs", || ask("--state") == "running");

    let bare = host.network(list([masquerading()])).named("bare");
    let blocked = bare.start("bare");
    blocked.cannot_reach(&host.outside, host.outside_address(V4));
    bare.del(&blocked).succeeds();

    let (pod, orphan) = (network.attach(publishing(host.pod("a"), 8080)), network.start("b"));
    assert_served(&host, &pod, 8080);
    assert_sheltered(&host, &pod);
    network.check(&orphan).succeeds();
    network.gc(&[&pod]).succeeds();
    assert_eq!(ask("--zone trusted --list-sources"), "10.80.0.3/32 fd00:80::3/128", "{}", firewalld.log());
    ask("--zone trusted --remove-source 10.80.0.3/32");
    network.check(&pod).fails(code::MISMATCH, &["\"trusted\"", "10.80.0.3"]);
    network.del(&pod.forgotten()).succeeds();
    assert_eq!(ask("--zone trusted --list-sources"), "");

    let (lost, pod) = (host.network(behind_firewall(masquerading(), json!({"firewalldZone": "nope"}))), host.pod("c"));
    lost.add(&pod).fails(code::CONFIG, &["INVALID_ZONE", "firewalldZone"]);
    lost.del(&pod).succeeds();
    let last = network.start("d");
    firewalld.stop();
    network.del(&last).succeeds();
    host.assert_clean();
}
