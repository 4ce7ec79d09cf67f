//! `podwire run` on a host of the test's own.

use std::net::Ipv4Addr;

use serde_json::json;
use testkit::harness::{Need, Test};
use testkit::{Family, Host, Protocol};

use crate::support::{
    CONFIGURED, Judge, PODWIRE, Running, bridge, configure, host, install_hook, podwire, podwire_as_nobody, portmap,
    run,
};

pub fn tests() -> Vec<Test> {
    testkit::tests![
        the_built_in_network_masquerades_and_publishes_and_leaves_nothing,
        runs_share_the_built_in_bridge_until_the_last_ends,
        the_built_in_network_avoids_the_hosts_routes_or_says_so,
        network_flags_shape_the_built_in_network,
        a_port_that_is_taken_fails_the_second_run_only,
        output_and_status_are_the_commands,
        the_first_usable_file_is_the_network,
        a_folder_of_only_broken_files_is_an_error,
        flags_that_a_configured_network_would_ignore_are_refused,
        the_pod_cidr_reaches_a_network_that_asks_for_it,
        a_failed_chain_is_rolled_back_and_runs_nothing,
        a_failed_teardown_is_reported,
        the_next_run_deletes_the_pod_of_one_that_was_killed,
        any_network_plugin_can_be_chosen,
        the_reference_plugins_work.needs(Need::Reference).needs(Need::Program("iptables")),
        the_networks_name_servers_are_the_pods,
        the_hosts_name_servers_are_used_if_a_pod_can_reach_them,
        a_user_without_root_is_told_of_the_sandbox,
    ]
}

#[track_caller]
fn assert_untouched(host: &Host) {
    host.assert_clean();
    assert_eq!(host.link_names().iter().find(|link| link.starts_with("pwrun")), None);
    assert!(host.list("/run/podwire").iter().all(|name| name == "run.lock"));
}

fn the_built_in_network_masquerades_and_publishes_and_leaves_nothing() {
    let host = host();
    let running = Running::start(&host, "--publish 8080:80 --publish 5353:53/udp", "");
    let (address, outside) = (host.address(Family::V4), host.outside_address(Family::V4));

    assert_eq!(running.pod.reaches(&host.outside, outside), address);
    assert_eq!(host.outside.dial(Protocol::Tcp, address, 8080).arrives(&running.pod, 80), outside);
    host.outside.dial(Protocol::Udp, address, 5353).arrives(&running.pod, 53);
    host.dial(Protocol::Tcp, Ipv4Addr::LOCALHOST.into(), 8080).arrives(&running.pod, 80);
    running.pod.dial(Protocol::Tcp, address, 8080).arrives(&running.pod, 80);
    running.pod.reaches(&running.pod, Ipv4Addr::LOCALHOST.into());
    running.finish();
    assert_untouched(&host);
}

fn runs_share_the_built_in_bridge_until_the_last_ends() {
    let host = host();
    let [first, second] = [(); 2].map(|()| Running::start(&host, "", ""));
    let apart = Running::start(&host, "--pod-cidr 10.9.0.0/24", "");
    assert_eq!(first.pod.reaches(&second.pod, second.addresses()[0]), first.addresses()[0]);
    first.finish();
    apart.finish();
    second.pod.reaches(&host.outside, host.outside_address(Family::V4));
    second.finish();
    assert_untouched(&host);
}

fn the_built_in_network_avoids_the_hosts_routes_or_says_so() {
    let host = host();
    host.sh("for net in 0.0.0.0/1 128.0.0.0/1 10.0.0.0/8; do ip route add $net via 192.0.2.1; done");
    assert!(run(&host, "", "ip -4 address show eth0").succeeds().contains("172.27.87.2/24"));
    run(&host, "--pod-cidr 192.0.2.128/25", "true").exits(125, &["overlaps 192.0.2.0/24 on link uplink"]);

    host.sh("for net in 172.16.0.0/12 192.168.187.9; do ip route add $net via 192.0.2.1; done");
    run(&host, "", "true").exits(125, &["10.0.0.0/8", "--pod-cidr"]);
    assert_untouched(&host);
}

fn network_flags_shape_the_built_in_network() {
    let host = host();
    host.run("ip link set uplink mtu 1400");
    assert_eq!(run(&host, "", "cat /sys/class/net/eth0/mtu").succeeds(), "1400\n");

    let flags = "--pod-cidr 10.9.0.0/24,fd00:9::/64 --network-plugin-mtu 1300 --hairpin-mode promiscuous-bridge";
    let running = Running::start(&host, flags, "");
    let link = running.pod.link("eth0");
    assert_eq!(link["mtu"], 1300);
    assert!(matches!(&link.addresses()[..], [v4, v6] if v4.starts_with("10.9.0.") && v6.starts_with("fd00:9::")));
    assert_eq!(running.pod.reaches(&host.outside, host.outside_address(Family::V6)), host.address(Family::V6));
    assert!(host.link(host.link_names().iter().find(|link| link.starts_with("pwrun")).unwrap()).is("PROMISC"));
    running.finish();
}

fn a_port_that_is_taken_fails_the_second_run_only() {
    let host = host();
    let running = Running::start(&host, "--publish 8080:80", "");
    assert_eq!(run(&host, "--publish 8080:81", "echo ran").exits(125, &["8080"]), "");
    host.outside.dial(Protocol::Tcp, host.address(Family::V4), 8080).arrives(&running.pod, 80);
    running.finish();
    assert_untouched(&host);
}

fn output_and_status_are_the_commands() {
    let host = host();
    assert_eq!(run(&host, "", "echo out; echo err >&2; exit 7").exits(7, &["err"]), "out\n");
    run(&host, "", "kill -KILL $$").exits(137, &[]);
    podwire(&host, "run -- no-such-program").exits(127, &["no-such-program"]);
    podwire(&host, "run -- /etc/passwd").exits(126, &["/etc/passwd"]);
    assert_eq!(host.sh(&format!("cd /run/bin; echo in | {PODWIRE} run -- sh -c 'cat; pwd'")), "in\n/run/bin\n");
    assert_untouched(&host);
}

fn the_first_usable_file_is_the_network() {
    let host = host();
    configure(&host, json!([bridge()]));
    host.write("/run/net.d/05-broken.conf", "{");
    host.write("/run/net.d/20-later.conf", r#"{"name": "later", "type": "missing"}"#);
    let said = run(&host, "--cni-conf-dir /run/net.d", "ip -4 address show eth0").exits(0, &["05-broken.conf"]);
    assert!(said.contains("10.5.0.2/24"), "{said}");
    host.assert_clean();
}

fn a_folder_of_only_broken_files_is_an_error() {
    let host = host();
    run(&host, CONFIGURED, "true").exits(0, &["/run/net.d", "built-in network"]);
    host.write("/run/net.d/05-broken.conf", "{");
    assert_eq!(run(&host, CONFIGURED, "echo ran").exits(125, &["05-broken.conf", "JSON"]), "");
}

fn flags_that_a_configured_network_would_ignore_are_refused() {
    let host = host();
    configure(&host, json!([bridge()]));
    for (flag, value, cure) in [
        ("--publish", "8080:80", "portMappings"),
        ("--pod-cidr", "10.9.0.0/24", "ipRanges"),
        ("--network-plugin-mtu", "1400", "\"mtu\""),
        ("--hairpin-mode", "none", "hairpinMode"),
    ] {
        run(&host, &format!("{CONFIGURED} {flag} {value}"), "true").exits(2, &[flag, "network pods", cure]);
    }
    run(&host, CONFIGURED, "true").exits(125, &["\"bridge\"", "/run/plugins"]);
}

fn the_pod_cidr_reaches_a_network_that_asks_for_it() {
    let host = host();
    configure(&host, json!([{"type": "ptp", "capabilities": {"ipRanges": true}, "ipam": {"type": "host-local"}}]));
    let said = run(&host, "--cni-conf-dir /run/net.d --pod-cidr 10.9.0.0/24", "ip -4 address show eth0").succeeds();
    assert!(said.contains("10.9.0.2/24"), "{said}");
}

fn a_failed_chain_is_rolled_back_and_runs_nothing() {
    let host = host();
    host.install(PODWIRE.as_ref());
    install_hook(&host, "faulty", "if [ $CNI_COMMAND = ADD ]; then echo out of order >&2; exit 1; fi");
    configure(&host, json!([bridge(), portmap(), {"type": "faulty"}]));
    assert_eq!(run(&host, &format!("{CONFIGURED} -p 8080:80"), "echo ran").exits(125, &["faulty", "out of order"]), "");
    host.assert_clean();
}

fn a_failed_teardown_is_reported() {
    let host = host();
    host.install(PODWIRE.as_ref());
    install_hook(&host, "faulty", "if [ $CNI_COMMAND = DEL ]; then exit 1; fi");
    configure(&host, json!([bridge(), {"type": "faulty"}]));
    run(&host, CONFIGURED, "true").exits(125, &["DEL by plugin faulty"]);
    run(&host, CONFIGURED, "exit 3").exits(3, &["DEL by plugin faulty"]);
    host.assert_clean();
}

fn the_next_run_deletes_the_pod_of_one_that_was_killed() {
    let host = host();
    host.sh(&format!("{PODWIRE} run -p 8080:80 -- sh -c 'kill -KILL $PPID' || true"));
    assert_eq!(host.leases("podwire-run").len(), 1);
    run(&host, "-p 8080:80", "true").succeeds();
    host.assert_clean();
}

fn any_network_plugin_can_be_chosen() {
    let host = host();
    let seen = |flags| run(&host, &format!("--sandbox --network-plugin {flags}"), "ip -4 -o address").succeeds();
    assert!(seen("kubenet --pod-cidr 10.9.0.0/24").contains("10.9.0.2/24"));
    assert!(!seen("no-op").contains("eth0"));
    run(&host, "--network-plugin cni --cni-conf-dir /run/net.d", "true").exits(125, &["no usable network config"]);
    assert_untouched(&host);
}

fn the_reference_plugins_work() {
    let host = host();
    host.install_reference(&["bridge", "host-local", "portmap"]);
    configure(&host, json!([bridge(), portmap()]));
    let running = Running::start(&host, &format!("{CONFIGURED} --publish 8080:80"), "");
    host.outside.dial(Protocol::Tcp, host.address(Family::V4), 8080).arrives(&running.pod, 80);
    assert_eq!(running.pod.reaches(&host.outside, host.outside_address(Family::V4)), host.address(Family::V4));
    running.finish();
    host.assert_clean();
    assert!(!host.sh("iptables -t nat -S").contains("10.5.0.2"));
}

fn the_networks_name_servers_are_the_pods() {
    let host = host();
    let mut plugin = bridge();
    plugin["dns"] = json!({"nameservers": ["10.5.0.53"], "search": ["a.test", "b.test"], "options": ["ndots:5"]});
    configure(&host, json!([plugin]));
    let seen = run(&host, "--cni-conf-dir /run/net.d", "cat /etc/resolv.conf").succeeds();
    assert_eq!(seen, "nameserver 10.5.0.53\nsearch a.test b.test\noptions ndots:5\n");
}

fn the_hosts_name_servers_are_used_if_a_pod_can_reach_them() {
    let host = host();
    host.sh("mkdir /run/etc; cp -a /etc/ld.so.* /run/etc; mount --bind /run/etc /etc");
    // Mounts that are shared, as under systemd, could let the pod's file show on the host.
    host.sh("mount --make-rshared /");
    let seen = |warnings: &[&str]| run(&host, "", "cat /etc/resolv.conf").exits(0, warnings);

    let mixed = "nameserver 127.0.0.1\nnameserver 2001:db8::53\nnameserver 192.0.2.53\nsearch lan\n";
    host.write("/run/etc/resolv.conf", mixed);
    assert_eq!(seen(&[]), "nameserver 192.0.2.53\nsearch lan\n");
    assert_eq!(host.read("/etc/resolv.conf"), mixed);

    host.sh("ln -sf ../run/systemd/resolve/stub-resolv.conf /run/etc/resolv.conf");
    assert_eq!(seen(&["no name server"]), "");
    host.write("/run/systemd/resolve/stub-resolv.conf", "nameserver 127.0.0.53\n");
    host.write("/run/systemd/resolve/resolv.conf", "nameserver 192.0.2.54\n");
    assert_eq!(seen(&[]), "nameserver 192.0.2.54\n");
    assert_eq!(host.sh("cat /etc/resolv.conf; rm /run/etc/resolv.conf"), "nameserver 127.0.0.53\n");

    assert_eq!(seen(&[]), "nameserver 192.0.2.54\n");
    assert!(!host.list("/etc").contains(&"resolv.conf".into()));
}

fn a_user_without_root_is_told_of_the_sandbox() {
    podwire_as_nobody(&host(), "run -- /bin/true").exits(125, &["sudo", "--sandbox"]);
}
