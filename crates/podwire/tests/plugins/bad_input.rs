//! Odd input works. Wrong input gets the right code and a message that names it, and changes nothing.

use serde_json::{Value, json};
use testkit::Protocol::Tcp;
use testkit::harness::Test;
use testkit::{Family, Host, Pod};

use crate::support::*;

pub fn tests() -> Vec<Test> {
    testkit::tests![
        keys_match_in_any_letter_case,
        nulls_and_unknown_keys_are_ignored,
        a_byte_order_mark_and_crlf_are_accepted,
        every_plugin_refuses_broken_json,
        a_value_of_the_wrong_type_is_named,
        a_bad_link_setting_is_named,
        a_bad_range_is_named,
        a_bad_port_mapping_is_named,
        a_portmap_key_that_cannot_be_honoured_is_refused,
        a_bad_limit_is_named,
        a_chained_plugin_needs_a_previous_result,
        a_missing_variable_is_named,
        unknown_arguments_are_refused_unless_excused,
        names_that_could_escape_a_path_or_a_rule_are_refused,
        the_namespace_must_be_another_network_namespace,
        oversized_input_is_refused,
    ]
}

fn keys_match_in_any_letter_case() {
    let host = host();
    let pod = host.pod("a");
    let config = json!({
        "CNIVERSION": "1.0.0", "Name": "pods", "TYPE": "podwire", "Bridge": "br7", "isdefaultgateway": true,
        "MTU": 1400, "IPAM": {"Type": "host-local", "Ranges": [[{"SUBNET": V4_SUBNET, "rangestart": "10.80.0.7"}]]},
        "RuntimeConfig": {"PORTMAPPINGS": [{"HostPort": 8080, "containerport": 80, "Protocol": "TCP"}]},
    });
    let result = host.call("ADD", "podwire").about(&pod).send(&config).succeeds();

    assert_eq!(addresses(&result), ["10.80.0.7/24"]);
    assert_eq!(host.link("br7")["mtu"], 1400);
    host.outside.dial(Tcp, host.address(Family::V4), 8080).arrives(&pod, 80);
}

fn nulls_and_unknown_keys_are_ignored() {
    let host = host();
    let network = host.network(list([
        bridge(json!({
            "bridge": null, "mtu": null, "dns": null, "vlanTrunk": null, "args": null, "vendor": {"any": [1, null]},
            "ipam": {"type": "host-local", "subnet": V4_SUBNET, "ranges": null, "routes": null, "colour": "red"},
        })),
        portmap(json!({"snat": null, "conditionsV4": null, "runtimeConfig": {"portMappings": null}})),
        bandwidth(json!({"ingressRate": null, "runtimeConfig": null})),
    ]));
    assert_eq!(network.start("a").reaches(&host, ip("10.80.0.1")), ip("10.80.0.2"));
    assert!(host.has_link("cni0"));
}

fn a_byte_order_mark_and_crlf_are_accepted() {
    let host = host();
    let text = format!("\u{feff}{:#}\n", request(ptp(json!({})))).replace('\n', "\r\n");
    let result = host.call("ADD", "ptp").about(&host.pod("a")).send_bytes(text.as_bytes()).succeeds();
    assert_eq!(addresses(&result), ["10.80.0.2/24", "fd00:80::2/64"]);
}

fn every_plugin_refuses_broken_json() {
    let host = host();
    let pod = host.pod("a");
    for plugin in Host::PLUGINS {
        host.call("ADD", plugin).about(&pod).send_bytes(br#"{"name": "pods", "#).fails(code::DECODING, &[]);
    }
    let bottomless = "[".repeat(100_000);
    for input in [&b""[..], b"[]", b"{} {}", b"{\"name\": \"\xff\"}", bottomless.as_bytes()] {
        host.call("ADD", "bridge").about(&pod).send_bytes(input).fails(code::DECODING, &[]);
    }
    assert_untouched(&host, &pod);
}

fn a_value_of_the_wrong_type_is_named() {
    assert_all_refused(
        code::DECODING,
        [
            (bridge(json!({"mtu": "1500"})), "mtu"),
            (bridge(json!({"isGateway": "yes"})), "isGateway"),
            (ptp(json!({"ipam": {"type": "host-local", "ranges": [{"subnet": V4_SUBNET}]}})), "ranges"),
        ],
    );
}

fn a_bad_link_setting_is_named() {
    assert_all_refused(
        code::CONFIG,
        [
            (bridge(json!({"hairpinMode": true, "promiscMode": true})), "promiscMode"),
            (bridge(json!({"disableContainerInterface": true})), "disableContainerInterface"),
            (bridge(json!({"vlan": 4095})), "vlan"),
            (bridge(json!({"vlanTrunk": [{"minID": 20, "maxID": 10}]})), "vlanTrunk"),
            (bridge(json!({"vlanTrunk": [{"minID": 20}]})), "vlanTrunk"),
            (bridge(json!({"bridge": "sixteen-letters0"})), "sixteen-letters0"),
            (bridge(json!({"runtimeConfig": {"mac": "02:00:00"}})), "02:00:00"),
            (bridge(json!({"ipMasq": true, "ipMasqBackend": "pf"})), "ipMasqBackend"),
            (ptp(json!({"ipam": null})), "ipam"),
        ],
    );
}

fn a_bad_range_is_named() {
    let with = |keys| bridge(json!({"ipam": merge(json!({"type": "host-local"}), keys)}));
    let range = |subnet| json!({"subnet": subnet});
    assert_all_refused(
        code::CONFIG,
        [
            (with(json!({})), "ranges"),
            (with(range("10.80.0.0/33")), "10.80.0.0/33"),
            (with(range("10.80.0.0")), "10.80.0.0"),
            (with(range("10.80.0.5/24")), "10.80.0.5/24"),
            (with(range("10.80.0.0/31")), "10.80.0.0/31"),
            (with(range("fd00:80::/127")), "fd00:80::/127"),
            (with(json!({"subnet": V4_SUBNET, "rangeStart": "10.81.0.5"})), "rangeStart"),
            (with(json!({"subnet": V4_SUBNET, "rangeEnd": "10.81.0.5"})), "rangeEnd"),
            (with(json!({"subnet": V4_SUBNET, "gateway": "router"})), "gateway"),
            (with(json!({"subnet": V4_SUBNET, "routes": [{"dst": "default"}]})), "dst"),
            (with(json!({"ranges": [[range(V4_SUBNET)], [range("10.80.0.0/25")]]})), "overlap"),
            (with(json!({"ranges": [[range(V4_SUBNET), range(V6_SUBNET)]]})), "famil"),
        ],
    );
}

fn a_bad_port_mapping_is_named() {
    let with = |keys| {
        let mapping = merge(json!({"hostPort": 8080, "containerPort": 80, "protocol": "tcp"}), keys);
        all_in_one(json!({"runtimeConfig": {"portMappings": [mapping]}}))
    };
    assert_all_refused(
        code::CONFIG,
        [
            (with(json!({"hostPort": 0})), "hostPort"),
            (with(json!({"hostPort": 65536})), "hostPort"),
            (with(json!({"containerPort": -1})), "containerPort"),
            (with(json!({"protocol": "icmp"})), "icmp"),
            (with(json!({"hostIP": "localhost"})), "hostIP"),
            (mapped(json!({"markMasqBit": 32})), "markMasqBit"),
            (mapped(json!({"markMasqBit": 5, "externalSetMarkChain": "KUBE-MARK-MASQ"})), "externalSetMarkChain"),
            (mapped(json!({"backend": "pf"})), "backend"),
        ],
    );
}

fn a_portmap_key_that_cannot_be_honoured_is_refused() {
    let on_ipv6_loopback = json!([{"hostPort": 8080, "containerPort": 80, "protocol": "tcp", "hostIP": "::1"}]);
    assert_all_refused(
        code::UNSUPPORTED,
        [
            (mapped(json!({"conditionsV4": ["-m", "owner", "--uid-owner", "0"]})), "conditionsV4"),
            (mapped(json!({"conditionsV6": ["meta", "mark", "1"]})), "conditionsV6"),
            (mapped(json!({"externalSetMarkChain": "MY-MARK"})), "externalSetMarkChain"),
            (all_in_one(json!({"runtimeConfig": {"portMappings": on_ipv6_loopback}})), "::1"),
        ],
    );
}

fn a_bad_limit_is_named() {
    assert_all_refused(
        code::CONFIG,
        [
            (all_in_one(json!({"ingressRate": 1_000_000})), "ingressBurst"),
            (all_in_one(json!({"egressBurst": 1_000_000})), "egressRate"),
            (all_in_one(json!({"egressRate": 1_000_000, "egressBurst": 8u64 << 32})), "egressBurst"),
        ],
    );
}

fn a_chained_plugin_needs_a_previous_result() {
    let host = host();
    let pod = demanding(host.pod("a"), 8080);
    for plugin in [portmap(json!({})), bandwidth(json!({}))] {
        host.network(list([plugin])).add(&pod).fails(code::CONFIG, &["prevResult"]);
    }
    assert_untouched(&host, &pod);
}

fn a_missing_variable_is_named() {
    let host = host();
    let pod = host.pod("a");
    let config = request(bridge(json!({})));
    for name in ["CNI_CONTAINERID", "CNI_IFNAME", "CNI_NETNS"] {
        host.call("ADD", "bridge").about(&pod).without(name).send(&config).fails(code::ENVIRONMENT, &[name]);
    }
    host.call("PATCH", "bridge").about(&pod).send(&config).fails(code::ENVIRONMENT, &["CNI_COMMAND", "PATCH"]);
    assert_untouched(&host, &pod);
}

fn unknown_arguments_are_refused_unless_excused() {
    let host = host();
    let network = host.network(list([bridge(json!({}))]));
    let pod = host.pod("a");
    for (args, word) in
        [("COLOUR=red", "COLOUR"), ("IgnoreUnknown=1;stray", "stray"), ("IgnoreUnknown=1;IP=nowhere", "nowhere")]
    {
        network.add(&pod.clone().with_args(args)).fails(code::ENVIRONMENT, &["CNI_ARGS", word]);
    }
    host.assert_clean();
    network.add(&pod.with_args("COLOUR=red;IgnoreUnknown=1")).succeeds();
}

fn names_that_could_escape_a_path_or_a_rule_are_refused() {
    let host = host();
    let pod = host.pod("a");
    let network = || host.network(merged(full_bridge()));
    for name in ["../up", "a\"b", ".."] {
        network().named(name).add(&pod).fails(code::CONFIG, &["name"]);
        network().add(&renamed(&pod, name)).fails(code::ENVIRONMENT, &["CNI_CONTAINERID"]);
    }
    for ifname in ["../up", "..", "a b", "a:b", "sixteen-letters0"] {
        network().add(&pod.interface(ifname)).fails(code::ENVIRONMENT, &["CNI_IFNAME"]);
    }
    network().named("").add(&pod).fails(code::CONFIG, &["name"]);
    for keys in [json!({"bridge": "../up"}), json!({"ipam": {"type": "../plugins/host-local", "subnet": V4_SUBNET}})] {
        host.network(list([bridge(keys)])).add(&pod).fails(code::CONFIG, &["../"]);
    }
    assert_untouched(&host, &pod);
    assert_eq!(host.list(Host::LEASE_DIR), [""; 0]);
}

fn the_namespace_must_be_another_network_namespace() {
    let host = host();
    let pod = host.pod("a");
    host.write("/run/plain-file", "");
    let add = |plugin: &str, path| host.call("ADD", plugin).about(&pod).env("CNI_NETNS", path);
    for plugin in ["loopback", "bridge", "ptp"] {
        for path in ["/run/netns/missing", "/run/plain-file", "/proc/self/ns/uts", "/proc/self/ns/net"] {
            add(plugin, path).send(&request(ptp(json!({"type": plugin})))).fails(code::NETNS, &[path]);
        }
    }
    assert_untouched(&host, &pod);

    let config = request(json!({"type": "loopback"}));
    add("loopback", "/proc/self/ns/net").env("CNI_NETNS_OVERRIDE", "1").send(&config).succeeds();
}

fn oversized_input_is_refused() {
    let host = host();
    let pod = host.pod("a");
    let add = |text: String| host.call("ADD", "podwire").about(&pod).send_bytes(text.as_bytes());
    let config = request(all_in_one(json!({"runtimeConfig": {"portMappings": ["MAPPINGS"]}}))).to_string();
    let mapping = r#"{"hostPort":1,"containerPort":1}"#;

    add(config.replace(r#""MAPPINGS""#, &" ".repeat(16 << 20))).fails(code::CONFIG, &["16 MiB"]);
    add(config.replace(r#""MAPPINGS""#, &vec![mapping; 65_537].join(","))).fails(code::CONFIG, &["portMappings"]);
    assert_untouched(&host, &pod);
}

/// The all-in-one plugin must refuse a bad port or limit before it makes any link.
fn all_in_one(keys: Value) -> Value {
    merge(bridge(json!({"type": "podwire", "bridge": "cni0"})), keys)
}

fn mapped(keys: Value) -> Value {
    let mappings = json!([{"hostPort": 8080, "containerPort": 80, "protocol": "tcp"}]);
    all_in_one(merge(json!({"runtimeConfig": {"portMappings": mappings}}), keys))
}

fn assert_all_refused(code: u32, cases: impl IntoIterator<Item = (Value, &'static str)>) {
    let host = host();
    let pod = host.pod("a");
    for (plugin, word) in cases {
        println!("with {plugin}");
        host.network(list([plugin])).add(&pod).fails(code, &[word]);
    }
    assert_untouched(&host, &pod);
}

#[track_caller]
fn assert_untouched(host: &Host, pod: &Pod) {
    host.assert_clean();
    assert!(!host.has_link("cni0") && !pod.has_link("eth0"));
    assert_eq!(host.sysctl("ipv4/ip_forward"), "0");
}
