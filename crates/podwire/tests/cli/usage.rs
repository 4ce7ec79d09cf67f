//! What holds for every command.

use std::io;

use serde_json::json;
use testkit::harness::Test;

use crate::support::{Judge, PODWIRE, bridge, host, podwire};

pub fn tests() -> Vec<Test> {
    testkit::tests![
        wrong_usage_exits_2_and_names_the_fault,
        a_closed_pipe_is_no_failure,
        the_command_is_a_plugin_only_when_called_as_one,
        the_command_stands_in_for_every_plugin,
    ]
}

fn wrong_usage_exits_2_and_names_the_fault() {
    let host = host();
    for (arguments, fault) in [
        ("", "Usage"),
        ("tri", "try"),
        ("try --output yaml", "json"),
        ("install-cni", "--bin-dir"),
        ("run --sandbox", "CMD"),
        ("run --sandbox --publish 80 -- true", "8080:80"),
        ("run --sandbox --publish 0:80 -- true", "from 1 to 65535"),
        ("run --sandbox --publish 80:80/icmp -- true", "/udp"),
        ("run --sandbox --pod-cidr 10.1.0.0 -- true", "a CIDR like"),
        ("run --sandbox --pod-cidr 10.1.0.7/24 -- true", "write 10.1.0.0/24"),
        ("run --sandbox --pod-cidr 10.1.0.0/31 -- true", "/30 or wider"),
        ("run --sandbox --pod-cidr 10.1.0.0/24,10.2.0.0/24 -- true", "one of each family"),
        ("run --sandbox --hairpin-mode yes -- true", "promiscuous-bridge"),
        ("controller --cluster-cidr 10.0.0.0", "--cluster-cidr"),
        ("controller --cluster-cidr 0.0.0.0/0", "--cluster-cidr: 0.0.0.0/0"),
        ("controller --cluster-cidr 10.0.0.0/16,10.1.0.0/16", "--cluster-cidr: give one range"),
        ("controller --cluster-cidr 10.0.0.0/25", "--node-cidr-mask-size: /24 blocks"),
        ("controller --cluster-cidr 10.0.0.0/16 --node-cidr-mask-size 33", "--node-cidr-mask-size: /33"),
        ("controller --cluster-cidr fd00::/56 --node-cidr-mask-size-ipv6 48", "--node-cidr-mask-size-ipv6: /48"),
        ("controller --cluster-cidr fd00::/56 --node-cidr-mask-size-ipv4 24", "--node-cidr-mask-size-ipv4: --cl"),
        ("controller --cluster-cidr 10.0.0.0/8,fd00::/56 --node-cidr-mask-size 24", "--node-cidr-mask-size: one"),
        ("controller --node-cidr-mask-size 24 --node-cidr-mask-size-ipv4 24", "cannot be combined"),
        ("controller --cluster-cidr 10.0.0.0/16 --service-cluster-ip-range 10.0.0.0/8", "-range: it leaves no"),
        ("controller --leader-elect-lease-duration 3s", "--leader-elect-retry-period"),
        ("controller --leader-elect-resource-name ../a", "--leader-elect-resource-name"),
        ("controller --allocate-node-cidrs=false", "--allocate-node-cidrs"),
        ("controller --metrics-bind-address 9620", ":9620"),
        ("controller --cidr-allocator-type CloudAllocator", "add --cloud-provider gce"),
        ("controller --cloud-provider gce --cidr-allocator-type IPAMFromCloud", "--cluster-cidr: alias ranges need"),
        ("controller --cidr-allocator-type CloudAllocator --configure-cloud-routes", "need no routes"),
        ("controller --cloud-provider gce --configure-cloud-routes --cluster-name A", "--cluster-name"),
        ("controller --gce-api-endpoint https://example.com/", "/compute/v1/"),
        ("ranges --api-server 192.0.2.1", "https://"),
    ] {
        assert_eq!(podwire(&host, arguments).exits(2, &[fault]), "");
    }
}

fn a_closed_pipe_is_no_failure() {
    let host = host();
    for arguments in ["try", "install-cni --bin-dir /run/plugins", "--help"] {
        let (reader, writer) = io::pipe().unwrap();
        drop(reader);
        podwire(&host, arguments).stdout(writer).succeeds();
    }
}

fn the_command_is_a_plugin_only_when_called_as_one() {
    let host = host();
    assert_eq!(podwire(&host, "").env("CNI_COMMAND", "VERSION").json(0)["cniVersion"], "1.1.0");
    assert!(podwire(&host, "--version").env("CNI_COMMAND", "VERSION").succeeds().starts_with("podwire 0."));
}

fn the_command_stands_in_for_every_plugin() {
    let host = host();
    host.install(PODWIRE.as_ref());
    for name in testkit::Host::PLUGINS {
        assert_eq!(host.call("VERSION", name).send(&json!({})).succeeds()["cniVersion"], "1.1.0");
    }
    let network = host.network(json!({"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge()]}));
    let pod = network.start("a");
    assert_eq!(pod.link("eth0").addresses(), ["10.5.0.2/24"]);
    network.del(&pod).succeeds();
    host.assert_clean();
}
