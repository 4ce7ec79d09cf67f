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
        a_macvlan_with_static_addresses,
        a_tuned_and_firewalled_macvlan,
        a_tap,
        a_lent_link,
        routing_by_source,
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
    // A link-local address follows from the MAC.
    facts.extend(
        pod.routes().iter().filter(|route| !route.starts_with("local fe80:")).map(|route| format!("in pod {route}")),
    );
    facts.push(format!("in pod alias {}", pod.link("eth0")["ifalias"]));
    facts.extend(["ip rule", "ip -6 rule"].map(|line| format!("in pod {}", pod.run(line))));
    facts.extend(
        ["ipv4/conf/eth0/arp_ignore", "core/somaxconn"].map(|name| format!("in pod {name} {}", pod.sysctl(name))),
    );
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
        "all multicast": link.is("ALLMULTI"),
        "settings": (["mode", "id", "user", "group", "multi_queue"].map(|key| &link["linkinfo"]["info_data"][key])),
        "master": link["master"],
        "hairpin": link["linkinfo"]["info_slave_data"]["hairpin"],
        "addresses": link.addresses(),
        "broadcast": broadcast,
    });
    format!("link {} {description}", text(&link["ifname"]))
}

/// Compares the two hosts after ADD, and again after DEL.
pub fn assert_equivalent(list: &Value, version: &str) {
    assert_equivalent_after(|_| (), list, version);
}

/// As [`assert_equivalent`], on hosts that have been prepared. What `prepare` returns lives as long as its host.
pub fn assert_equivalent_after<T>(prepare: impl Fn(&Host) -> T, list: &Value, version: &str) {
    let [theirs, ours] = [reference_host(), host()].map(|host| {
        let _prepared = prepare(&host);
        let network = host.network(list.clone()).speaking(version);
        let pod = network.attach(demanding(host.pod("c0ffee01"), 8080));
        let mut facts = observe(&host, &pod);
        network.del(&pod).succeeds();
        facts.extend(observe_host(&host).iter().map(|fact| format!("after DEL {fact}")));
        // The kernel marks routes through a link without carrier some time after the event.
        // And `sbr` of the reference says of its copies that the kernel made them.
        facts.iter().map(|fact| fact.replace(" linkdown", "").replace(" proto kernel", "")).collect::<Vec<_>>()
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

fn a_macvlan_with_static_addresses() {
    let addresses = json!([{"address": "192.0.2.77/24", "gateway": "192.0.2.1"}, {"address": "2001:db8::77/64"}]);
    let ipam = json!({"type": "static", "addresses": addresses, "routes": [{"dst": "0.0.0.0/0"}]});
    let keys = json!({"mode": "vepa", "mtu": 1400, "ipam": ipam, "dns": {"nameservers": ["192.0.2.1"]}});
    assert_equivalent(&list([on_segment("macvlan", keys)]), "1.0.0");
}

fn a_tuned_and_firewalled_macvlan() {
    let tuning = json!({
        "type": "tuning", "mtu": 1300, "promisc": true, "allmulti": true, "mac": "02:00:00:00:00:09",
        "sysctl": {"net.core.somaxconn": "500", "net.ipv4.conf.IFNAME.arp_ignore": "1"},
    });
    assert_equivalent(&list([on_segment("macvlan", json!({})), tuning, json!({"type": "firewall"})]), "0.4.0");
}

fn a_tap() {
    // Given an owner and a group, the reference ignores `mtu`.
    let keys = json!({"owner": 107, "group": 108, "multiQueue": true, "ipam": ipam(&[V4_SUBNET])});
    assert_equivalent(&list([on_segment("tap", keys)]), "1.0.0");
}

fn a_lent_link() {
    assert_equivalent_after(add_spare_link, &list([on_segment("host-device", json!({"device": "spare0"}))]), "1.0.0");
}

fn routing_by_source() {
    assert_equivalent(&list([on_segment("macvlan", json!({})), json!({"type": "sbr"})]), "1.0.0");
}
