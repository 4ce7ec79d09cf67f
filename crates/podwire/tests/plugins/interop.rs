//! Other vendors' plugins under, over and beside ours.

use serde_json::{Value, json};
use testkit::Family::{V4, V6};
use testkit::Host;
use testkit::harness::{Need, Test};

use crate::support::*;

pub fn tests() -> Vec<Test> {
    testkit::tests![
        a_foreign_ipam_gets_every_verb_and_the_whole_configuration,
        a_foreign_ipam_may_answer_in_an_old_version_with_no_gateway,
        a_foreign_host_local_is_run_and_not_imitated,
        a_foreign_ipams_failure_is_passed_on,
        a_foreign_ipams_address_is_given_back_when_add_fails,
        our_links_work_over_the_reference_host_local.needs(Need::Reference),
        reference_links_work_between_our_host_local_and_chained_plugins.needs(Need::Reference),
        reference_chained_plugins_work_over_our_links.needs(Need::Reference).needs(Need::Program("iptables")),
        a_lease_folder_is_shared_with_the_reference.needs(Need::Reference),
    ]
}

/// Installs an IPAM plugin that logs its calls and answers ADD with `result`.
fn install_ipam(host: &Host, name: &str, result: &Value) {
    let script = format!(
        r#"read -r config
echo "$config" >/run/config
echo "$CNI_COMMAND $CNI_CONTAINERID $CNI_IFNAME $CNI_ARGS" >>/run/calls
if [ "$CNI_COMMAND" = ADD ]; then echo '{result}'; fi"#
    );
    host.install_script(name, &script);
}

fn calls(host: &Host) -> Vec<String> {
    host.read("/run/calls").lines().map(|call| call.trim().to_owned()).collect()
}

fn one_address() -> Value {
    json!({"cniVersion": "1.1.0", "ips": [{"address": "10.55.0.9/24", "gateway": "10.55.0.1"}]})
}

fn a_foreign_ipam_gets_every_verb_and_the_whole_configuration() {
    let keys = || json!({"ipam": {"type": "vendor", "Pool": "blue"}, "vendorKey": [1, null]});
    for_each_list([list([bridge(keys())]), list([ptp(keys())]), merged(ptp(keys()))], |host, network| {
        install_ipam(host, "vendor", &one_address());
        let pod = network.attach(host.pod("a").with_args("IgnoreUnknown=1;POOL=x"));
        let config: Value = serde_json::from_str(&host.read("/run/config")).expect("it got JSON");
        assert_eq!(json!({"ipam": config["ipam"], "vendorKey": config["vendorKey"]}), keys());
        assert_eq!(pod.reaches(host, ip("10.55.0.1")), ip("10.55.0.9"));

        network.check(&pod).succeeds();
        network.status().succeeds();
        network.gc(&[&pod]).succeeds();
        network.del(&pod).succeeds();
        let about_pod = |verb| format!("{verb} a eth0 IgnoreUnknown=1;POOL=x");
        assert_eq!(calls(host), [&about_pod("ADD"), &about_pod("CHECK"), "STATUS", "GC", &about_pod("DEL")]);
        host.assert_clean();
    });
}

fn a_foreign_ipam_may_answer_in_an_old_version_with_no_gateway() {
    let host = host();
    install_ipam(&host, "vendor", &json!({"cniVersion": "0.2.0", "ip4": {"ip": "10.55.0.9/24"}}));
    let pod = host.network(list([bridge(json!({"ipam": {"type": "vendor"}}))])).start("a");
    assert_eq!(pod.result["ips"], json!([{"address": "10.55.0.9/24", "gateway": "10.55.0.1", "interface": 2}]));
    pod.reaches(&host, ip("10.55.0.1"));
}

fn a_foreign_host_local_is_run_and_not_imitated() {
    let host = host();
    install_ipam(&host, "host-local", &one_address());
    assert_eq!(host.network(list([bridge(json!({}))])).start("a").address(V4), ip("10.55.0.9"));
    assert_eq!(host.leases("pods"), [""; 0]);
}

fn a_foreign_ipams_failure_is_passed_on() {
    let host = host();
    let pod = host.pod("a");
    let network = host.network(list([bridge(json!({"ipam": {"type": "vendor"}}))]));
    network.add(&pod).fails(code::IPAM, &["vendor", Host::PLUGIN_DIR]);

    let cases = [
        (r#"echo '{"code": 11, "msg": "pool is busy"}'; exit 1"#, code::TRY_AGAIN, "pool is busy"),
        (r#"echo '{"code": 999, "msg": "pool is broken"}'; exit 1"#, code::IPAM, "pool is broken"),
        ("exit 3", code::IPAM, "vendor"),
        ("echo nonsense", code::IPAM, "vendor"),
        (r#"echo '{"cniVersion": "1.1.0"}'"#, code::IPAM, "vendor"),
    ];
    for (script, code, word) in cases {
        println!("with {script}");
        host.install_script("vendor", script);
        network.add(&pod).fails(code, &[word]);
    }
    host.assert_clean();
    assert!(!pod.has_link("eth0"));
}

fn a_foreign_ipams_address_is_given_back_when_add_fails() {
    let host = host();
    let unreachable = json!({"routes": [{"dst": "10.9.0.0/16", "gw": "10.99.0.1"}]});
    install_ipam(&host, "vendor", &merge(one_address(), unreachable));
    host.network(list([ptp(json!({"ipam": {"type": "vendor"}}))])).add(&host.pod("a")).fails(code::KERNEL, &[]);
    assert_eq!(calls(&host), ["ADD a eth0", "DEL a eth0"]);
    host.assert_clean();
}

/// Takes a pod through its life on each chain, with the named plugins replaced by the reference's.
fn assert_mixture_works(reference: &[&str], mains: [Value; 2]) {
    for main in mains {
        println!("with {main}");
        let host = host();
        host.install_reference(reference);
        let network = host.network(chained(main)).speaking("1.0.0");
        let pod = network.attach(demanding(host.pod("a"), 8080));

        for family in [V4, V6] {
            host.outside.dial(testkit::Protocol::Tcp, host.address(family), 8080).arrives(&pod, 80);
        }
        assert!(host.token_bucket(pod.host_link()).is_some() && host.token_bucket(ifb(&pod)).is_some());
        // The reference portmap cannot CHECK its own rules under iptables-nft.
        if !reference.contains(&"portmap") {
            network.check(&pod).succeeds();
        }
        network.del(&pod).succeeds();
        host.assert_clean();
    }
}

fn our_links_work_over_the_reference_host_local() {
    assert_mixture_works(&["host-local"], [full_bridge(), full_ptp()]);
}

fn reference_links_work_between_our_host_local_and_chained_plugins() {
    assert_mixture_works(&["bridge", "ptp"], [bridge(json!({})), ptp(json!({}))]);
}

fn reference_chained_plugins_work_over_our_links() {
    assert_mixture_works(&["portmap", "bandwidth"], [full_bridge(), full_ptp()]);
}

fn a_lease_folder_is_shared_with_the_reference() {
    let host = host();
    let network = host.network(list([host_local(json!({"subnet": "10.80.0.0/29"}))])).speaking("1.0.0");
    let namespace = host.pod("any");
    let add = |id| network.attach(renamed(&namespace, id)).address(V4).to_string();
    let del = |id| network.del(&renamed(&namespace, id)).succeeds();
    let (ours, theirs) = (|| install_ours(&host), || host.install_reference(&["host-local"]));

    assert_eq!([add("a"), add("b")], ["10.80.0.2", "10.80.0.3"]);
    theirs();
    del("a");
    assert_eq!([add("c"), add("d")], ["10.80.0.4", "10.80.0.5"]);
    ours();
    network.add(&renamed(&namespace, "c")).fails(code::CONFLICT, &["duplicate allocation is not allowed"]);
    assert_eq!([add("e"), add("a")], ["10.80.0.6", "10.80.0.2"]);
    network.add(&renamed(&namespace, "f")).fails(code::RANGE_FULL, &[]);
    del("d");
    theirs();
    assert_eq!(add("f"), "10.80.0.5");

    ours();
    for id in ["a", "b", "c", "e", "f"] {
        del(id);
    }
    host.assert_clean();
}
