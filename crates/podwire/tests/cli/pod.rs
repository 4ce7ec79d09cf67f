//! `podwire pod`, with each network plugin.

use std::io::ErrorKind;
use std::net::{IpAddr, TcpListener, UdpSocket};
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};
use testkit::harness::{Need, Test, is_slow, patience};
use testkit::{Family, Host, Pod, Protocol, items, text};

use crate::support::{CONFIGURED, Judge, PODWIRE, bridge, configure, host, install_hook, podwire, portmap};

const KUBENET: &str = "--network-plugin kubenet --pod-cidr 10.9.0.0/24,fd00:9::/64";

pub fn tests() -> Vec<Test> {
    testkit::tests![
        cni_passes_on_what_kubernetes_knows_and_needs_none_of_it_for_teardown,
        cni_runs_the_reference_plugins.needs(Need::Reference).needs(Need::Program("iptables")),
        kubenet_networks_both_families_and_leaves_nothing,
        kubenet_spares_the_non_masquerade_range,
        kubenet_refuses_a_port_that_is_taken,
        no_hairpin_mode_sends_a_packet_twice,
        an_exec_plugin_networks_a_pod_by_itself,
        no_op_knows_no_address,
        fifty_pods_at_once_with_kills_leak_nothing.within(Duration::from_secs(180)),
    ]
}

fn call(host: &Host, verb: &str, pod: &Pod, flags: &str) -> Command {
    podwire(host, &format!("pod {verb} shop name-{0} --id {0} --netns {1} {flags}", pod.id, pod.netns_path))
}

fn set_up(host: &Host, pod: &Pod, flags: &str) -> Vec<IpAddr> {
    items(&call(host, "setup", pod, flags).json(0)["ips"]).iter().map(|ip| text(ip).parse().unwrap()).collect()
}

#[track_caller]
fn assert_clean(host: &Host) {
    host.assert_clean();
    assert_eq!(host.sh("find /var/lib/cni/cache -type f"), "");
}

fn cni_passes_on_what_kubernetes_knows_and_needs_none_of_it_for_teardown() {
    let host = host();
    host.install(PODWIRE.as_ref());
    install_hook(&host, "spy", "echo $CNI_ARGS >/run/args");
    let ptp = json!({"type": "ptp", "capabilities": {"ipRanges": true}, "ipam": {"type": "host-local"}});
    configure(
        &host,
        json!([ptp, portmap(), {"type": "bandwidth", "capabilities": {"bandwidth": true}}, {"type": "spy"}]),
    );
    let pod = host.pod("a");
    call(&host, "setup", &pod, CONFIGURED).exits(1, &["no pod CIDR"]);
    let flags = format!(
        "{CONFIGURED} --pod-cidr fd00:9::/64,10.9.0.0/24 -p 8080:80 --annotation kubernetes.io/egress-bandwidth"
    );
    call(&host, "setup", &pod, &format!("{flags}=fast")).exits(1, &["egress-bandwidth", "like 10M"]);
    set_up(&host, &pod, &format!("{flags}=10M"));

    let args = "IgnoreUnknown=1;K8S_POD_NAMESPACE=shop;K8S_POD_NAME=name-a;K8S_POD_INFRA_CONTAINER_ID=a\n";
    assert_eq!(host.read("/run/args"), args);
    let status = json!({"ip": "10.9.0.2", "ips": ["10.9.0.2", "fd00:9::2"]});
    assert_eq!(call(&host, "status", &pod, CONFIGURED).json(0), status);
    assert!(pod.link("lo").is("UP") && host.run("tc qdisc").contains("10Mbit") && host.ruleset().contains("8080"));

    host.sh("rm /run/net.d/*");
    host.destroy(&pod);
    call(&host, "teardown", &pod, CONFIGURED).succeeds();
    assert_clean(&host);
}

fn cni_runs_the_reference_plugins() {
    let host = host();
    host.install_reference(&["loopback", "bridge", "host-local", "portmap"]);
    configure(&host, json!([bridge(), portmap()]));
    let pod = host.pod("a");
    set_up(&host, &pod, &format!("{CONFIGURED} -p 8080:80"));
    host.outside.dial(Protocol::Tcp, host.address(Family::V4), 8080).arrives(&pod, 80);
    call(&host, "teardown", &pod, CONFIGURED).succeeds();
    assert_clean(&host);
    assert!(!host.sh("iptables -t nat -S").contains("10.5.0.2"));
}

fn kubenet_networks_both_families_and_leaves_nothing() {
    let host = host();
    host.run("ip link set uplink mtu 1400");
    let [one, other] = ["a", "b"].map(|id| host.pod(id));
    call(&host, "setup", &one, "--network-plugin kubenet").exits(1, &["no pod CIDR"]);
    let flags = format!("{KUBENET} --non-masquerade-cidr 10.0.0.0/8,fd00::/8");
    let ones = set_up(&host, &one, &format!("{flags} -p 8080:80 --annotation kubernetes.io/ingress-bandwidth=50M"));
    let others = set_up(&host, &other, &flags);
    call(&host, "setup", &one, &flags).exits(1, &["already has eth0"]);

    assert_eq!((&one.link("eth0")["mtu"], &host.link("cbr0")["mtu"]), (&json!(1400), &json!(1400)));
    assert!(host.run("tc qdisc").contains("50Mbit"));
    for (position, family) in [Family::V4, Family::V6].into_iter().enumerate() {
        assert_eq!(one.reaches(&other, others[position]), ones[position]);
        assert_eq!(one.reaches(&host.outside, host.outside_address(family)), host.address(family));
        host.outside.dial(Protocol::Tcp, host.address(family), 8080).arrives(&one, 80);
    }
    // Each call is a new process, which has not been told the range. The last finds nothing to do.
    for pod in [&one, &other, &other] {
        call(&host, "teardown", pod, "--network-plugin kubenet").succeeds();
    }
    assert_clean(&host);
    podwire(&host, "uninstall").succeeds();
    assert!(!host.has_link("cbr0") && host.ruleset().is_empty());
}

fn kubenet_spares_the_non_masquerade_range() {
    let host = host();
    host.outside.run("ip route add 10.9.0.0/24 via 192.0.2.2");
    for (id, range, is_spared) in [("a", "192.0.2.0/24", true), ("b", "10.0.0.0/8", false), ("c", "0.0.0.0/0", true)] {
        let pod = host.pod(id);
        let own = set_up(&host, &pod, &format!("{KUBENET} --non-masquerade-cidr {range}"))[0];
        assert_eq!(pod.reaches(&host.outside, host.outside_address(Family::V4)) == own, is_spared, "{range}");
    }
}

fn kubenet_refuses_a_port_that_is_taken() {
    let host = host();
    let [one, other] = ["a", "b"].map(|id| host.pod(id));
    let _sshd = host.enter(|| TcpListener::bind("0.0.0.0:22")).unwrap();
    set_up(&host, &one, &format!("{KUBENET} -p 8080:80"));
    call(&host, "setup", &other, &format!("{KUBENET} -p 8080:80")).exits(1, &["8080", "name-a"]);
    call(&host, "setup", &other, &format!("{KUBENET} -p 22:22")).exits(1, &["22", "program on the node"]);
    assert_eq!(host.leases("kubenet").len(), 2);
    host.outside.dial(Protocol::Tcp, host.address(Family::V4), 8080).arrives(&one, 80);
}

fn no_hairpin_mode_sends_a_packet_twice() {
    for (mode, to_itself) in [("hairpin-veth", 3), ("promiscuous-bridge", 3), ("none", 0)] {
        let host = host();
        let [one, other] = ["a", "b"].map(|id| host.pod(id));
        for pod in [&one, &other] {
            set_up(&host, pod, &format!("{KUBENET} --hairpin-mode {mode}"));
        }
        // As kube-proxy would, for a Service of each pod.
        host.sh("nft -f - <<END
            table ip services {
                chain in { type nat hook prerouting priority -100; dnat to ip daddr map { 10.96.0.2 : 10.9.0.2, 10.96.0.3 : 10.9.0.3 }; }
                chain out { type nat hook postrouting priority 100; ip saddr 10.9.0.2 ip daddr 10.9.0.2 masquerade; }
            }\nEND");
        let arrivals = |server: &Pod, service: &str| {
            let [near, far] =
                [(&one, 0), (server, 53)].map(|(pod, port)| pod.enter(|| UdpSocket::bind(("0.0.0.0", port))).unwrap());
            far.set_read_timeout(Some(patience(Duration::from_millis(300)))).unwrap();
            (0..3).for_each(|_| _ = near.send_to(b"x", (service, 53)).unwrap());
            std::iter::repeat_with(|| far.recv(&mut [0]))
                .take_while(|it| !it.as_ref().is_err_and(|it| it.kind() == ErrorKind::WouldBlock))
                .count()
        };
        assert_eq!(host.link("cbr0").is("PROMISC"), mode == "promiscuous-bridge");
        assert_eq!([arrivals(&other, "10.96.0.3"), arrivals(&other, "10.9.0.3")], [3, 3], "{mode}");
        // Without br_netfilter the node routes such a packet, and no mode is needed.
        if host.path("/proc/sys/net/bridge").exists() {
            assert_eq!(arrivals(&one, "10.96.0.2"), to_itself, "{mode}");
        }
    }
}

fn an_exec_plugin_networks_a_pod_by_itself() {
    let host = host();
    let mut pod = host.pod("a");
    pod.id = pod.netns_path.rsplit('/').next().unwrap().into();
    host.write(
        "/run/exec/acme~wire/wire",
        r#"#!/bin/sh -e
        echo "$@" >>/run/calls
        case $1 in
        setup)
            ip link add wire up type veth peer name eth0 netns $4; ip address add 10.7.0.1/24 dev wire
            ip -netns $4 address add 10.7.0.2/24 dev eth0; ip -netns $4 link set eth0 up;;
        status) echo '{"apiVersion": "v1beta1", "kind": "PodNetworkStatus", "ip": "10.7.0.2"}';;
        teardown) ip link del wire;;
        esac"#,
    );
    let flags = "--network-plugin acme/wire --network-plugin-dir /run/exec";
    call(&host, "setup", &pod, flags).exits(1, &["chmod +x"]);
    host.sh("chmod +x /run/exec/*/*");
    set_up(&host, &pod, flags);
    host.reaches(&pod, text(&call(&host, "status", &pod, flags).json(0)["ip"]).parse().unwrap());
    call(&host, "teardown", &pod, flags).succeeds();

    let calls = ["setup", "status", "teardown"].map(|verb| format!("init\n{verb} shop name-{0} {0}\n", pod.id));
    assert_eq!(host.read("/run/calls"), calls.concat());
    host.assert_clean();
}

fn no_op_knows_no_address() {
    let host = host();
    let pod = host.pod("a");
    let answers: [Value; 2] = ["setup", "status"].map(|verb| call(&host, verb, &pod, "--network-plugin no-op").json(0));
    assert!(answers.iter().all(|answer| *answer == json!({"ip": "", "ips": []})) && !pod.has_link("eth0"));
    call(&host, "setup", &pod, "--network-plugin flannel").exits(1, &["no network plugin \"flannel\"", "kubenet"]);
}

fn fifty_pods_at_once_with_kills_leak_nothing() {
    let host = host();
    host.install(PODWIRE.as_ref());
    configure(&host, json!([bridge(), portmap()]));
    let pods: Vec<_> = (0..if is_slow() { 10 } else { 50 }).map(|number| host.pod(&format!("p{number}"))).collect();
    let life = |number: usize, pod: &Pod| {
        let flags =
            if number.is_multiple_of(2) { CONFIGURED.into() } else { format!("{KUBENET} --cni-bin-dir /run/plugins") };
        let ports = format!("{flags} -p {}:80", 8000 + number);
        let mut random = fastrand::Rng::with_seed(number as u64);
        let mut cut_short = |verb, flags| {
            let mut child = call(&host, verb, pod, flags).stdout(Stdio::null()).spawn().unwrap();
            thread::sleep(patience(Duration::from_millis(random.u64(..400))));
            child.kill().and_then(|()| child.wait()).unwrap();
        };
        cut_short("setup", &ports);
        call(&host, "teardown", pod, &flags).succeeds();
        let address = set_up(&host, pod, &ports)[0];
        host.reaches(pod, address);
        cut_short("teardown", &flags);
        call(&host, "teardown", pod, &flags).succeeds();
    };
    thread::scope(|scope| pods.iter().enumerate().for_each(|(number, pod)| _ = scope.spawn(move || life(number, pod))));
    assert_clean(&host);
}
