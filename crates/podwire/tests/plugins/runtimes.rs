//! What real runtimes and distributions send.

use std::thread;

use serde_json::{Value, json};
use testkit::Family::{self, V4, V6};
use testkit::Protocol::{Tcp, Udp};
use testkit::harness::Test;
use testkit::{Host, Pod};

use crate::support::*;

pub fn tests() -> Vec<Test> {
    testkit::tests![
        containerds_calls_for_a_pod_and_its_replacement,
        containerds_list_works,
        cri_os_list_works,
        gkes_list_works,
        kinds_list_works,
        the_hard_ways_configuration_works,
        podmans_list_works,
        flannels_and_k3s_lists_work,
    ]
}

/// A pod as containerd 1.6 describes it, capital letters included.
fn containerd_pod(host: &Host, digit: &str) -> Pod {
    let id = digit.repeat(64);
    let args = format!(
        "IgnoreUnknown=1;K8S_POD_NAMESPACE=default;K8S_POD_NAME=web;K8S_POD_INFRA_CONTAINER_ID={id};\
         K8S_POD_UID=9b97d42e-a2c5-444f-9921-301c855f346e"
    );
    let mappings = json!([
        {"HostPort": 8081, "ContainerPort": 80, "Protocol": "tcp", "HostIP": ""},
        {"HostPort": 5353, "ContainerPort": 53, "Protocol": "udp", "HostIP": "192.0.2.2"},
    ]);
    let limits =
        json!({"IngressRate": 10_000_000, "IngressBurst": u32::MAX, "EgressRate": 5_000_000, "EgressBurst": u32::MAX});
    host.pod(&id).with_args(&args).with("portMappings", mappings).with("bandwidth", limits)
}

fn containerds_calls_for_a_pod_and_its_replacement() {
    let host = host();
    let loopback = host.network(json!({"cniVersion": "0.3.1", "name": "cni-loopback", "type": "loopback"}));
    let ipam = json!({"type": "host-local", "ranges": [[{"subnet": "10.244.0.0/24"}]]});
    let main = json!({"type": "bridge", "bridge": "cni0", "hairpinMode": true, "isDefaultGateway": true, "ipam": ipam});
    let network = host.network(chained(main)).speaking("1.0.0");

    let start = |digit| {
        let pod = containerd_pod(&host, digit);
        let lo = pod.interface("lo").with_args(&pod.args);
        thread::scope(|scope| {
            scope.spawn(|| loopback.add(&lo).succeeds());
            network.attach(pod)
        })
    };
    let del = |pod: &Pod| {
        loopback.del(&pod.interface("lo").with_args(&pod.args)).succeeds();
        network.del(pod).succeeds();
    };
    let assert_running = |pod: &Pod| {
        pod.reaches(pod, ip("127.0.0.1"));
        host.outside.dial(Tcp, host.address(V4), 8081).arrives(pod, 80);
        host.outside.dial(Udp, host.address(V4), 5353).arrives(pod, 53);
        assert_eq!(host.token_bucket(pod.host_link()).expect("ingress is shaped")["rate"], 1_250_000);
        assert_eq!(host.token_bucket(ifb(pod)).expect("egress is shaped")["rate"], 625_000);
    };

    let old = start("1");
    assert_running(&old);
    del(&old);
    host.destroy(&old);
    host.assert_clean();

    // The kubelet's garbage collection repeats the DEL twice, a minute later.
    let new = start("2");
    del(&old.forgotten());
    del(&old.forgotten());
    assert_running(&new);
}

/// Takes two pods through their lives on a shipped configuration.
fn assert_works(host: &Host, fixture: &str, families: &[Family]) {
    let config: Value = serde_json::from_str(fixture).expect("the fixture is JSON");
    let main = config["plugins"].get(0).unwrap_or(&config);
    let (masquerades, checks) = (main["ipMasq"] == true, config["cniVersion"] != "0.3.1");
    let network = host.network(config);
    let (a, b) = (network.attach(publishing(host.pod("a"), 8080)), network.start("b"));

    for &family in families {
        assert_eq!(b.reaches(&a, a.address(family)), b.address(family));
        if masquerades {
            assert_eq!(a.reaches(&host.outside, host.outside_address(family)), host.address(family));
        }
        if fixture.contains("portmap") {
            host.outside.dial(Tcp, host.address(family), 8080).arrives(&a, 80);
            a.dial(Tcp, host.address(family), 8080).arrives(&a, 80);
        }
    }
    for pod in [a, b] {
        if checks {
            network.check(&pod).succeeds();
        }
        network.del(&pod).succeeds();
    }
    host.assert_clean();
}

fn containerds_list_works() {
    assert_works(&host(), include_str!("fixtures/containerd.conflist"), &[V4, V6]);
}

fn cri_os_list_works() {
    assert_works(&host(), include_str!("fixtures/cri-o.conflist"), &[V4, V6]);
}

fn gkes_list_works() {
    assert_works(&host(), include_str!("fixtures/gke.conflist"), &[V4]);
}

fn kinds_list_works() {
    let host = host();
    assert_works(&host, include_str!("fixtures/kind.conflist"), &[V4]);
    assert_eq!(host.list("/run/labnet-leases/labnet"), ["last_reserved_ip.0", "lock"]);
}

fn the_hard_ways_configuration_works() {
    assert_works(&host(), include_str!("fixtures/hard-way.conf"), &[V4]);
}

fn podmans_list_works() {
    assert_works(&host(), include_str!("fixtures/podman.conflist"), &[V4]);
}

fn flannels_and_k3s_lists_work() {
    for fixture in [include_str!("fixtures/flannel.conflist"), include_str!("fixtures/k3s.conflist")] {
        let host = host();
        host.write("/run/flannel/subnet.env", SUBNET_ENV);
        assert_works(&host, fixture, &[V4]);
    }
}
