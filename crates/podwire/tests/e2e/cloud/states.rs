//! Each pair of a Node's range and its instance's alias, in each mode.

use serde_json::json;
use testkit::harness::Test;

use super::support::{FROM_CLUSTER, Rig};
use crate::controller::support::warning;

const INVALID_MODE: &str = "CloudCIDRAllocatorInvalidMode";
const MISMATCH: &str = "CloudCIDRAllocatorMismatch";

pub fn tests() -> Vec<Test> {
    testkit::tests![
        from_cluster_serves_each_state,
        from_cloud_serves_each_state,
        the_cloud_allocator_gives_both_families_in_the_order_of_the_services,
        a_block_is_free_only_when_its_instance_has_gone_too,
        a_node_with_no_usable_instance_is_told_why_and_holds_up_no_other,
    ]
}

fn from_cluster_serves_each_state() {
    let rig = Rig::up();
    rig.join("neither", &[], &["192.168.0.5 others"]);
    rig.join("alias-only", &[], &["10.0.0.0/24 pods"]);
    rig.join("range-only", &["10.0.1.0/24"], &[]);
    rig.join("equal", &["10.0.2.0/24"], &["10.0.2.0/24 pods"]);
    rig.join("different", &["10.0.3.0/24"], &["10.0.4.0/24 pods"]);
    let _controller = rig.start(FROM_CLUSTER);

    assert_eq!(
        ["neither", "range-only", "equal"].map(|name| rig.ready(name)),
        ["10.0.5.0/24", "10.0.1.0/24", "10.0.2.0/24"]
    );
    assert_eq!(rig.aliases("neither"), ["192.168.0.5 others", "10.0.5.0/24 pods"]);
    assert_eq!(rig.aliases("range-only"), ["10.0.1.0/24 pods"]);
    rig.assert_held_up("alias-only", "", INVALID_MODE, &["10.0.0.0/24", "podwire/alias-intent"]);
    rig.assert_held_up("different", "10.0.3.0/24", MISMATCH, &["10.0.3.0/24", "10.0.4.0/24"]);
    assert_eq!(rig.state()["operations"], 2);

    rig.cluster.kubectl("annotate node alias-only podwire/alias-intent=10.0.0.0/24");
    assert_eq!(rig.ready("alias-only"), "10.0.0.0/24");
    assert_eq!(rig.cluster.get("node alias-only")["metadata"].get("annotations"), None);
}

fn from_cloud_serves_each_state() {
    let rig = Rig::up();
    rig.join("late", &[], &[]);
    rig.join("alias-only", &[], &["10.0.0.0/24"]);
    rig.join("range-only", &["10.0.1.0/24"], &[]);
    rig.join("equal", &["10.0.2.0/24"], &["10.0.9.0/24", "10.0.2.0/24"]);
    rig.join("different", &["10.0.3.0/24"], &["10.0.4.0/24"]);
    rig.join("outside", &[], &["10.9.0.0/24"]);
    rig.join("several", &[], &["10.0.5.0/24", "10.0.6.0/24"]);
    rig.join("usurper", &[], &["10.0.1.0/24"]);
    let _controller = rig.start("--cidr-allocator-type IPAMFromCloud --cluster-cidr 10.0.0.0/16");

    assert_eq!(
        ["alias-only", "equal", "several"].map(|name| rig.ready(name)),
        ["10.0.0.0/24", "10.0.2.0/24", "10.0.5.0/24"]
    );
    assert!(warning(&rig.cluster, "several", "MultipleAliasRanges").contains("--gce-secondary-range-name"));
    rig.assert_held_up("range-only", "10.0.1.0/24", INVALID_MODE, &["lacks"]);
    rig.assert_held_up("different", "10.0.3.0/24", MISMATCH, &["10.0.4.0/24"]);
    rig.assert_held_up("outside", "", "CIDROutOfRange", &["10.9.0.0/24"]);
    rig.assert_held_up("usurper", "", "CIDROverlap", &["node range-only"]);

    rig.set_instance("late", &["10.0.7.0/24"]);
    assert_eq!(rig.ready("late"), "10.0.7.0/24");
    assert!(!rig.cluster.kubectl("get events --field-selector involvedObject.name=late").contains(INVALID_MODE));
    assert_eq!(rig.state()["operations"], 0);
}

fn the_cloud_allocator_gives_both_families_in_the_order_of_the_services() {
    let rig = Rig::up();
    let aliases = json!([{"ipCidrRange": "10.8.0.0/24", "subnetworkRangeName": "others"}, {"ipCidrRange": "10.9.0.0/24", "subnetworkRangeName": "pods"}]);
    rig.change(json!({"instances": {"dual": {"aliasIpRanges": aliases, "ipv6Address": "fd20:1:2:3:0:4::"}}}));
    rig.register("dual", &[], "gce://shop/north-1a/dual");
    rig.join("single", &[], &["10.9.1.0/24 pods"]);
    let _controller = rig.start("--cidr-allocator-type CloudAllocator --service-cluster-ip-range fd00::/112,10.96.0.0/16 --gce-secondary-range-name pods");

    assert_eq!(rig.ready("dual"), "fd20:1:2:3:0:4::/112,10.9.0.0/24");
    rig.assert_held_up("single", "", "CIDRNotAvailable", &["no IPv6 address"]);
}

fn a_block_is_free_only_when_its_instance_has_gone_too() {
    let rig = Rig::up();
    // The same addresses in another network are no obstacle.
    let network = "https://www.googleapis.com/compute/v1/projects/shop/global/networks/other";
    rig.change(
        json!({"instances": {"elsewhere": {"network": network, "aliasIpRanges": [{"ipCidrRange": "10.0.0.0/24"}]}}}),
    );
    let flags = "--cidr-allocator-type IPAMFromCluster --cluster-cidr 10.0.0.0/24";
    let controller = rig.start(flags);
    rig.join("old", &[], &[]);
    assert_eq!(rig.ready("old"), "10.0.0.0/24");
    rig.cluster.kubectl("delete node old");
    rig.join("new", &[], &[]);
    rig.assert_held_up("new", "", "CIDRNotAvailable", &["is full"]);

    drop(controller);
    let controller = rig.start(flags);
    controller.await_log("is full");
    assert_eq!(rig.state()["operations"], 1);
    rig.change(json!({"instances": {"old": null}}));
    assert_eq!(rig.ready("new"), "10.0.0.0/24");
}

fn a_node_with_no_usable_instance_is_told_why_and_holds_up_no_other() {
    let rig = Rig::up();
    rig.set_faults(&[("updateNetworkInterface forbidden", "403 forbidden", u32::MAX)]);
    rig.change(json!({"instances": {"a-slow": {"seconds": 600}}}));
    for (name, provider_id) in [
        ("none", ""),
        ("odd", "gce://shop/../x"),
        ("gone", "gce://shop/north-1a/gone"),
        ("a-slow", "gce://shop/north-1a/a-slow"),
    ] {
        rig.register(name, &[], provider_id);
    }
    ["forbidden", "good"].into_iter().for_each(|name| rig.join(name, &[], &[]));
    let controller = rig.start(FROM_CLUSTER);

    rig.ready("good");
    rig.assert_held_up("none", "", "CIDRNotAvailable", &["no spec.providerID"]);
    rig.assert_held_up("odd", "", "CIDRNotAvailable", &["gce://PROJECT/ZONE/INSTANCE"]);
    rig.assert_held_up("gone", "", "CIDRNotAvailable", &["no instance shop/north-1a/gone"]);
    rig.assert_held_up(
        "forbidden",
        "",
        "CIDRAssignmentFailed",
        &["403", "compute.instances.updateNetworkInterface", "IAM"],
    );
    assert!(!(controller.log() + &rig.cluster.kubectl("get events")).contains("secret"));

    rig.set_instance("none", &[]);
    rig.cluster.kubectl(r#"patch node none --patch {"spec":{"providerID":"gce://shop/north-1a/none"}}"#);
    rig.ready("none");
}
