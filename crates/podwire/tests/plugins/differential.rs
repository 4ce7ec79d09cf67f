//! The same calls to the reference plugins and to ours give the same results, links, addresses, routes and leases.

use serde_json::{Value, json};
use testkit::harness::{Need, Test};
use testkit::{Host, Link, Netns, Pod, items, text};

use crate::support::*;

pub fn tests() -> Vec<Test> {
    let tests = testkit::tests![
        a_dual_stack_bridge_with_limits,
        a_bridge_with_many_keys,
        a_bridge_with_no_addresses,
        dual_stack_routed_links,
        results_of_old_versions,
    ];
    tests.into_iter().map(|test| test.needs(Need::Reference)).collect()
}

/// What a pod's attachment looks like, one fact to a line, less the MACs and veth names, which differ from host to
/// host.
pub fn observe(host: &Host, pod: &Pod) -> Vec<String> {
    let mut result = pod.result.clone();
    // The reference prints an empty `dns` where ours prints none.
    result.as_object_mut().expect("a result is an object").retain(|_, value| *value != json!({}));
    for interface in result.get_mut("interfaces").and_then(Value::as_array_mut).into_iter().flatten() {
        let netns: &Netns = if interface["sandbox"].is_null() { host } else { pod };
        assert_eq!(interface["mac"].take(), netns.link(text(&interface["name"]))["address"]);
    }
    let mut facts = vec![format!("result {result}"), format!("in pod {}", describe(&pod.link("eth0")))];
    facts.extend(pod.routes().iter().map(|route| format!("in pod {route}")));
    facts.extend(observe_host(host));

    for veth in host.link_names().iter().filter(|name| name.starts_with("veth")) {
        facts.iter_mut().for_each(|fact| *fact = fact.replace(veth, "VETH"));
    }
    facts.sort();
    facts
}

fn observe_host(host: &Host) -> Vec<String> {
    let mut facts = host.routes();
    for name in host.link_names().iter().filter(|name| !["lo", "uplink"].contains(&name.as_str())) {
        let bucket = host.token_bucket(name).map(|bucket| [&bucket["rate"], &bucket["burst"]].map(Value::to_string));
        facts.push(format!("{} shaped {bucket:?}", describe(&host.link(name))));
    }
    for file in host.list(LEASES) {
        facts.push(format!("file {file} {:?}", host.read(&format!("{LEASES}/{file}"))));
    }
    for switch in ["ipv4/ip_forward", "ipv6/conf/all/forwarding"] {
        facts.push(format!("{switch} {}", host.sysctl(switch)));
    }
    facts
}

fn describe(link: &Link) -> String {
    let broadcast: Vec<_> = items(&link["addr_info"]).iter().filter_map(|address| address.get("broadcast")).collect();
    let description = json!({
        "kind": link["linkinfo"]["info_kind"],
        "mtu": link["mtu"],
        "up": link.is("UP"),
        "promiscuous": link.is("PROMISC"),
        "master": link["master"],
        "hairpin": link["linkinfo"]["info_slave_data"]["hairpin"],
        "addresses": link.addresses(),
        "broadcast": broadcast,
    });
    format!("link {} {description}", text(&link["ifname"]))
}

/// Compares the two hosts after ADD, and again after DEL.
fn assert_equivalent(list: &Value, version: &str) {
    let [theirs, ours] = [reference_host(), host()].map(|host| {
        let network = host.network(list.clone()).speaking(version);
        let pod = network.attach(demanding(host.pod("c0ffee01"), 8080));
        let mut facts = observe(&host, &pod);
        network.del(&pod).succeeds();
        facts.extend(observe_host(&host).iter().map(|fact| format!("after DEL {fact}")));
        // The kernel marks routes through a link without carrier some time after the event.
        facts.iter().map(|fact| fact.replace(" linkdown", "")).collect::<Vec<_>>()
    });
    let only_in =
        |one: &[String], other: &[String]| Vec::from_iter(one.iter().filter(|fact| !other.contains(fact)).cloned());
    let (missing, extra) = (only_in(&theirs, &ours), only_in(&ours, &theirs));
    assert!(missing.is_empty() && extra.is_empty(), "only the reference has {missing:#?}\nonly ours has {extra:#?}");
}

fn a_dual_stack_bridge_with_limits() {
    assert_equivalent(&list([bridge(json!({"hairpinMode": true})), bandwidth(json!({}))]), "1.0.0");
}

fn a_bridge_with_many_keys() {
    let range = json!({"subnet": "10.80.0.0/16", "rangeStart": "10.80.3.7", "gateway": "10.80.0.254"});
    let routes = json!([{"dst": "10.1.0.0/16"}, {"dst": "10.2.0.0/16", "gw": "10.80.0.9"}]);
    let plugin = json!({
        "type": "bridge", "bridge": "br7", "isDefaultGateway": true, "promiscMode": true, "mtu": 1400,
        "dns": {"nameservers": ["10.96.0.10"], "search": ["lan"]},
        "ipam": {"type": "host-local", "ranges": [[{"subnet": V6_SUBNET}], [range]], "routes": routes},
    });
    assert_equivalent(&list([plugin]), "0.4.0");
}

fn a_bridge_with_no_addresses() {
    assert_equivalent(&list([json!({"type": "bridge"})]), "1.0.0");
}

fn dual_stack_routed_links() {
    assert_equivalent(&list([ptp(json!({"mtu": 1460})), bandwidth(json!({}))]), "0.3.1");
}

fn results_of_old_versions() {
    assert_equivalent(&list([bridge(json!({}))]), "0.2.0");
}
