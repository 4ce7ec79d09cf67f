//! Ranges from the flags.

use std::process::Command;

use serde_json::{Value, json};
use testkit::cluster::tools_dir;
use testkit::daemon::Daemon;
use testkit::harness::Test;

use super::support::*;

pub fn tests() -> Vec<Test> {
    testkit::tests![
        blocks_come_in_the_same_order_as_from_kube_controller_manager,
        a_vast_ipv6_range_can_come_first,
        a_full_pool_is_named_and_a_freed_block_goes_to_the_longest_waiter,
        a_node_keeps_its_range_until_it_has_really_gone,
        strange_ranges_are_reported_and_stop_nothing,
    ]
}

fn blocks_come_in_the_same_order_as_from_kube_controller_manager() {
    let cluster = api_server();
    let flags = "--allocate-node-cidrs=true --leader-elect=false --cluster-cidr 10.0.5.9/21,fd00::/60 \
        --service-cluster-ip-range 10.0.1.128/25,fd00:0:0:2::/112 --node-cidr-mask-size-ipv4 24";
    let history = |start: &dyn Fn() -> Daemon| {
        create(&cluster, [holding("old", &["10.0.3.0/24", "fd00:0:0:1::/64"])]);
        let controller = start();
        let mut given = Vec::from(["a", "b", "c"].map(|name| join(&cluster, name)));
        cluster.kubectl("delete node a old");
        given.extend(["d", "e", "f", "g", "h"].map(|name| join(&cluster, name)));
        drop(controller);
        cluster.kubectl("delete nodes --all");
        given
    };
    let theirs = history(&|| {
        let mut command = Command::new(tools_dir().join("bin/kube-controller-manager"));
        command.args(["--controllers=node-ipam-controller", "--secure-port=0", "--kubeconfig"]);
        command.arg(cluster.kubeconfig()).args(flags.split_whitespace()).env_clear();
        Daemon::start(&cluster.host("control").netns(), &mut command)
    });
    assert_eq!(history(&|| start(&cluster, flags)), theirs);
    assert_eq!(theirs[6], "10.0.0.0/24,fd00:0:0:8::/64");
}

fn a_vast_ipv6_range_can_come_first() {
    let cluster = api_server();
    let _controller = start(&cluster, "--cluster-cidr 2001:db8::/32,10.0.0.0/16 --node-cidr-mask-size-ipv4 26");
    assert_eq!(join(&cluster, "a"), "2001:db8::/64,10.0.0.0/26");
    assert_eq!(cluster.get("node a")["spec"]["podCIDR"], "2001:db8::/64");

    let report: Value = serde_json::from_str(&ranges_report(&cluster, "--output json")).expect("JSON");
    let pool = json!({
        "name": "default-cluster-cidr", "cidr": "2001:db8::/32", "nodeMaskSize": 64,
        "blocks": 1u64 << 32, "used": 1, "terminating": false,
    });
    let node = json!({"name": "a", "podCIDRs": ["2001:db8::/64", "10.0.0.0/26"], "pool": "default-cluster-cidr"});
    assert_eq!((&report["pools"][0], &report["nodes"], &report["problems"]), (&pool, &json!([node]), &json!([])));
}

fn a_full_pool_is_named_and_a_freed_block_goes_to_the_longest_waiter() {
    let cluster = api_server();
    let controller = lead(&cluster, "--cluster-cidr 10.0.0.0/16,fd00::/63");
    create(&cluster, ["a", "b", "z", "c"].map(node));
    let message = warning(&cluster, "c", "CIDRNotAvailable");
    assert_mentions(&message, &["default-cluster-cidr", "fd00::/63, 2 blocks of /64", "ClusterCIDR"]);
    let labels = r#"{clusterCIDR="10.0.0.0/16",pool="default-cluster-cidr"}"#;
    await_metric(&cluster, &controller, "podwire_controller_waiting_nodes 2.0");
    await_metric(&cluster, &controller, &format!("podwire_controller_pool_used_blocks{labels} 2.0"));
    assert_mentions(&ranges_report(&cluster, ""), &["2 (100%)", "10.0.1.0/24,fd00:0:0:1::/64", "Node z: pool default"]);

    cluster.kubectl("delete node a");
    assert_eq!(served(&cluster, "z"), "10.0.2.0/24,fd00::/64");
    assert_eq!(held(&cluster)["c"], "");
    await_metric(&cluster, &controller, &format!("node_ipam_controller_cidrset_cidrs_allocations_total{labels} 3"));
    await_metric(&cluster, &controller, &format!("node_ipam_controller_cidrset_cidrs_releases_total{labels} 1"));
    await_metric(&cluster, &controller, "podwire_controller_allocation_duration_seconds_count 3");
}

fn a_node_keeps_its_range_until_it_has_really_gone() {
    let cluster = api_server();
    let _controller = lead(&cluster, "--cluster-cidr 10.0.0.0/24");
    let mut lingering = node("a");
    lingering["metadata"]["finalizers"] = json!(["example.com/drain"]);
    create(&cluster, [lingering]);
    served(&cluster, "a");
    cluster.kubectl("delete node a --wait=false");
    create(&cluster, [node("b")]);
    warning(&cluster, "b", "CIDRNotAvailable");

    cluster.kubectl(r#"patch node a --type merge --patch {"metadata":{"finalizers":null}}"#);
    assert_eq!(served(&cluster, "b"), "10.0.0.0/24");
}

fn strange_ranges_are_reported_and_stop_nothing() {
    let cluster = api_server();
    let strangers =
        [("far", "192.168.0.0/24"), ("wide", "10.0.0.0/23"), ("twin", "10.0.1.0/24"), ("svc", "10.0.2.0/24")];
    create(&cluster, strangers.map(|(name, range)| holding(name, &[range])));
    let _controller = start(&cluster, "--cluster-cidr 10.0.0.0/22 --service-cluster-ip-range 10.0.2.0/28");
    assert_eq!(join(&cluster, "a"), "10.0.3.0/24");
    assert_mentions(&warning(&cluster, "far", "CIDROutOfRange"), &["192.168.0.0/24", "--cluster-cidr"]);
    assert_mentions(&warning(&cluster, "wide", "CIDROverlap"), &["10.0.1.0/24 of node twin"]);
    assert_mentions(&warning(&cluster, "twin", "CIDROverlap"), &["10.0.0.0/23 of node wide"]);
    assert_mentions(&warning(&cluster, "svc", "CIDROverlap"), &["service range 10.0.2.0/28"]);

    // Their blocks are still covered by another node, and by the Services.
    cluster.kubectl("delete node twin svc");
    create(&cluster, [node("b")]);
    warning(&cluster, "b", "CIDRNotAvailable");

    cluster.kubectl(r#"patch node b --patch {"spec":{"podCIDR":"10.9.0.0/24"}}"#);
    assert_mentions(&warning(&cluster, "b", "CIDRAllocatorConflict"), &["--allocate-node-cidrs=false"]);
}
