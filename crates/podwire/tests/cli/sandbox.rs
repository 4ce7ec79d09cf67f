//! `podwire run --sandbox`.

use serde_json::json;
use testkit::harness::{Need, Test};
use testkit::{Family, Host, Protocol};

use crate::support::{
    CONFIGURED, Judge, PODWIRE, Running, bridge, configure, host, listing, podwire_as_nobody, portmap, run,
};

pub fn tests() -> Vec<Test> {
    testkit::tests![
        the_pod_has_a_host_of_its_own_and_no_way_out,
        the_hosts_state_is_neither_read_nor_written,
        the_reference_plugins_change_nothing_either.needs(Need::Reference).needs(Need::Program("iptables")),
        the_command_writes_to_the_real_files,
        it_needs_neither_root_nor_other_programs,
        without_user_namespaces_it_says_what_to_do,
    ]
}

fn state(host: &Host) -> impl PartialEq + std::fmt::Debug + use<> {
    let files = (listing(host, "/run /var/lib"), host.sh("cat /proc/self/mountinfo"));
    (files, host.link_names(), host.routes(), host.ruleset(), host.sysctl("ipv4/ip_forward"))
}

fn the_pod_has_a_host_of_its_own_and_no_way_out() {
    let host = host();
    let before = state(&host);
    let running = Running::start(&host, "--sandbox --publish 8080:80", "");
    running.pod.dial(Protocol::Tcp, [10, 87, 0, 1].into(), 8080).arrives(&running.pod, 80);
    running.pod.cannot_reach(&host, host.address(Family::V4));
    assert_eq!(state(&host), before);
    running.finish();
    assert_eq!(state(&host), before);
}

fn the_hosts_state_is_neither_read_nor_written() {
    let host = host();
    host.sh(&format!("{PODWIRE} install-cni --bin-dir /var/lib/cni/bin"));
    host.write("/var/lib/cni/networks/pods/10.5.0.2", "theirs\r\neth0");
    host.write("/var/lib/leases/pods/10.5.0.2", "theirs\r\neth0");
    for data_dir in [None, Some("/var/lib/leases"), Some("/var/lib/not/yet"), Some("var/lib/relative")] {
        let mut plugin = bridge();
        plugin["ipam"]["dataDir"] = json!(data_dir);
        configure(&host, json!([plugin]));
        let before = state(&host);
        let flags = "--sandbox --cni-conf-dir /run/net.d --cni-bin-dir /var/lib/cni/bin";
        let said = run(&host, flags, "ip -4 address show eth0").env("PODWIRE_STATE_DIR", "/var/lib/moved").succeeds();
        assert!(said.contains("10.5.0.2/24"), "{said}");
        assert_eq!(state(&host), before);
    }
}

fn the_reference_plugins_change_nothing_either() {
    let host = host();
    host.install_reference(&["bridge", "host-local", "portmap", "tuning"]);
    configure(&host, json!([bridge(), portmap(), {"type": "tuning", "mtu": 1300}]));
    let before = state(&host);
    let flags = format!("--sandbox {CONFIGURED} --publish 8080:80");
    assert_eq!(run(&host, &flags, "cat /sys/class/net/eth0/mtu").succeeds(), "1300\n");
    assert_eq!(state(&host), before);
}

fn the_command_writes_to_the_real_files() {
    let host = host();
    run(&host, "--sandbox", "echo kept >/run/output").succeeds();
    assert_eq!(host.read("/run/output"), "kept\n");
}

fn it_needs_neither_root_nor_other_programs() {
    let host = host();
    host.sh("mkdir -m 700 /var/lib/cni /run/podwire");
    let before = state(&host);
    let said = podwire_as_nobody(&host, "run --sandbox --publish 8080:80 -- /bin/ls /sys/class/net").succeeds();
    assert!(said.lines().any(|link| link == "eth0") && !said.contains("uplink"), "{said}");
    assert_eq!(state(&host), before);
}

fn without_user_namespaces_it_says_what_to_do() {
    let host = host();
    for (arguments, status) in [("run --sandbox -- true", 125), ("try", 1)] {
        // The limit belongs to the user namespace that it is set in.
        let script = format!(
            "echo 0 >/proc/sys/user/max_user_namespaces
             exec setpriv --bounding-set=-sys_admin,-net_admin {PODWIRE} {arguments}"
        );
        let mut command = host.command("unshare");
        command.args(["--map-root-user", "sh", "-ec", &script]);
        assert_eq!(command.exits(status, &["sudo", "sysctl -w user.max_user_namespaces="]), "");
    }
}
