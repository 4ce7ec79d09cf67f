//! The plugin type `podwire`.

use serde_json::{Value, json};
use testkit::Family::V4;
use testkit::Protocol::Tcp;
use testkit::harness::Test;

use crate::differential::observe;
use crate::support::*;

pub fn tests() -> Vec<Test> {
    testkit::tests![
        one_call_gives_a_pod_everything,
        it_leaves_the_same_state_as_the_chain,
        it_takes_the_keys_of_the_chained_plugins,
        it_needs_no_other_plugin_installed_but_its_ipam,
    ]
}

fn one_call_gives_a_pod_everything() {
    for (main, bridged) in [(full_bridge(), true), (full_ptp(), false)] {
        let host = host();
        let network = host.network(merged(main));
        let pod = network.attach(demanding(host.pod("a"), 8080));

        assert_eq!(host.has_link("cni0"), bridged);
        pod.reaches(&pod, ip("127.0.0.1"));
        assert_served(&host, &pod, 8080);
        assert_eq!(host.token_bucket(pod.host_link()).expect("ingress is shaped")["rate"], 10_000_000);
        assert_eq!(host.token_bucket(ifb(&pod)).expect("egress is shaped")["rate"], 5_000_000);
        network.check(&pod).succeeds();

        network.del(&pod).succeeds();
        host.assert_clean();
        assert!(pod.link("lo").is("UP"), "the pod's other interfaces may still need lo");
    }
}

fn it_leaves_the_same_state_as_the_chain() {
    let state = |list: Value| {
        let host = host();
        let pod = host.network(list).attach(demanding(host.pod("a"), 8080));
        (observe(&host, &pod), host.run("nft --terse --stateless list ruleset"))
    };
    for main in [full_bridge, full_ptp] {
        assert_eq!(state(merged(main())), state(chained(main())));
    }
}

fn it_takes_the_keys_of_the_chained_plugins() {
    let host = host();
    let keys = json!({"masqAll": true, "ingressRate": 8_000_000, "ingressBurst": 80_000, "mtu": 1400});
    let pod = host.network(merged(ptp(keys))).attach(publishing(host.pod("a"), 8080));

    assert_eq!(host.outside.dial(Tcp, host.address(V4), 8080).arrives(&pod, 80), ip("10.80.0.1"));
    assert_eq!(host.token_bucket(pod.host_link()).expect("ingress is shaped")["rate"], 1_000_000);
    assert_eq!(pod.link("eth0")["mtu"], 1400);
}

fn it_needs_no_other_plugin_installed_but_its_ipam() {
    let host = host();
    host.sh("cd /run/plugins; rm loopback bridge ptp portmap bandwidth");
    let pod = host.network(merged(full_bridge())).attach(demanding(host.pod("a"), 8080));
    assert_served(&host, &pod, 8080);
}
