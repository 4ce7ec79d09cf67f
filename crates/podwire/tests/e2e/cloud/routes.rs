//! `--configure-cloud-routes`.

use serde_json::{Value, json};
use testkit::cluster::retry;
use testkit::harness::{Test, eventually};
use testkit::text;

use super::support::Rig;

const FLAGS: &str = "--configure-cloud-routes --cluster-name shop --cluster-cidr 10.0.0.0/16";
const LINK: &str = "https://www.googleapis.com/compute/v1/projects/shop";

pub fn tests() -> Vec<Test> {
    testkit::tests![
        each_range_gets_a_route_and_only_our_stale_ones_go,
        a_failed_route_shows_on_its_node_and_a_kill_loses_none
    ]
}

fn route(name: &str, range: &str, instance: &str) -> Value {
    json!({
        "name": name, "description": "k8s-node-route", "destRange": range, "network": format!("{LINK}/global/networks/default"),
        "nextHopInstance": format!("{LINK}/zones/north-1a/instances/{instance}"),
    })
}

/// Each is a range, a space and an instance.
#[track_caller]
fn await_routes(rig: &Rig, wanted: &[&str]) {
    retry(&format!("the routes are {wanted:?}"), || {
        let line = |it: &Value| {
            format!("{} {}", text(&it["destRange"]), text(&it["nextHopInstance"]).rsplit('/').next().unwrap())
        };
        let mut routes = Vec::from_iter(rig.state()["routes"].as_object().unwrap().values().map(line));
        routes.sort();
        if routes == wanted { Ok(()) } else { Err(format!("{routes:?}")) }
    });
}

fn each_range_gets_a_route_and_only_our_stale_ones_go() {
    let rig = Rig::up();
    let (mut by_hand, mut elsewhere) =
        (route("shop-by-hand", "10.0.7.0/24", "theirs"), route("shop-elsewhere", "10.0.8.0/24", "theirs"));
    (by_hand["description"], elsewhere["network"]) = ("a VPN".into(), format!("{LINK}/global/networks/other").into());
    let routes = [
        route("shop-inherited", "10.0.0.0/24", "a"),
        route("shop-wrong-hop", "10.0.1.0/24", "gone"),
        route("shop-stale", "10.0.5.0/24", "gone"),
        route("other-cluster", "10.0.6.0/24", "theirs"),
        by_hand,
        elsewhere,
        route("shop-same-name", "10.9.0.0/24", "theirs"),
    ];
    rig.change(json!({"routes": Value::from_iter(routes.map(|route| (text(&route["name"]).to_owned(), route)))}));
    rig.join("a", &["10.0.0.0/24"], &[]);
    rig.join("b", &[], &[]);
    let _controller = rig.start(&format!("{FLAGS},fd00::/56 --route-reconciliation-period 500ms"));

    assert_eq!(["a", "b"].map(|name| rig.ready(name)), ["10.0.0.0/24", "10.0.1.0/24,fd00::/64"]);
    let theirs = ["10.0.6.0/24 theirs", "10.0.7.0/24 theirs", "10.0.8.0/24 theirs", "10.9.0.0/24 theirs"];
    let all = [&["10.0.0.0/24 a", "10.0.1.0/24 b"], &theirs[..], &["fd00::/64 b"]].concat();
    await_routes(&rig, &all);
    let name = format!("shop-{}", text(&rig.cluster.get("node b")["metadata"]["uid"]));
    assert_eq!(rig.state()["routes"][&name]["priority"], 1000);

    rig.change(json!({"routes": {name: null}}));
    await_routes(&rig, &all);
    rig.cluster.kubectl("delete node b");
    rig.change(json!({"instances": {"a": null}}));
    await_routes(&rig, &theirs);
    eventually("the node of the lost instance shows it", || rig.node("a").1 == "True NoRouteCreated");
}

fn a_failed_route_shows_on_its_node_and_a_kill_loses_none() {
    let rig = Rig::up();
    rig.change(json!({"instances": {"a": {"canIpForward": false}}}));
    rig.register("a", &[], "gce://shop/north-1a/a");
    rig.join("b", &[], &[]);
    rig.set_faults(&[("routes.insert", "fail QUOTA_EXCEEDED", u32::MAX)]);
    let controller = rig.start(FLAGS);
    rig.assert_held_up("a", "10.0.0.0/24", "FailedToCreateRoute", &["canIpForward"]);
    rig.assert_held_up("b", "10.0.1.0/24", "FailedToCreateRoute", &["QUOTA_EXCEEDED"]);

    rig.set_faults(&[("routes.insert", "lose-reply", u32::MAX)]);
    await_routes(&rig, &["10.0.1.0/24 b"]);
    drop(controller);
    rig.set_instance("a", &[]);
    // An instance that cannot be read keeps its route.
    rig.set_faults(&[("aggregatedList|instances.get b", "403 forbidden", u32::MAX)]);
    let _controller = rig.start(FLAGS);
    rig.ready("a");
    rig.set_faults(&[]);
    rig.ready("b");
    await_routes(&rig, &["10.0.0.0/24 a", "10.0.1.0/24 b"]);
    assert_eq!(rig.calls("routes.delete"), 0);
}
