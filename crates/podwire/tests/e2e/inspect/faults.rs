//! Faults that packets confirm, that `check` or `trace` must name, and that their cures must end.

use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use serde_json::json;
use testkit::cluster::retry;
use testkit::{Scenarios, text};

use super::laptop::Laptop;
use crate::agent::hosts::pair::{Pod, carries};
use crate::agent::site;
use crate::web::{self, PORT};

const TO_FAR: &str = "default/far --port 80";
const UNWALL: &str = "nft delete table inet wall";

fn wall(hook: &str, rule: &str) -> String {
    format!("nft 'table inet wall {{ chain c {{ type filter hook {hook} priority 0; counter; {rule}; }}; }}'")
}

/// Waits until a new connection from a pod is made, or is not.
#[track_caller]
pub fn await_connection(client: &site::Pod, to: impl Into<SocketAddr>, is_made: bool) {
    let to = to.into();
    retry(&format!("a connection to {to} is made: {is_made}"), || {
        let outcome = client.netns.enter(|| TcpStream::connect_timeout(&to, Duration::from_millis(500)));
        if outcome.is_ok() == is_made { Ok(()) } else { Err(format!("{outcome:?}")) }
    });
}

/// `name` must name the fault, and return any cure that is a command for that host. `undo` runs whatever happens.
fn try_fault(
    laptop: &Laptop<'_>,
    (host, make, undo): (&str, &str, &str),
    family: usize,
    name: impl FnOnce() -> Option<String>,
) {
    struct Undo<'a>(testkit::cluster::Host<'a>, &'a str);
    impl Drop for Undo<'_> {
        fn drop(&mut self) {
            let _ = self.0.try_run(self.1);
        }
    }
    let (undo, to) = (Undo(laptop.site.cluster.host(host), undo), (laptop.far.addresses[family], PORT));
    undo.0.run(make);
    await_connection(&laptop.near, to, false);
    let cure = name();
    undo.0.run(cure.as_deref().unwrap_or(undo.1));
    await_connection(&laptop.near, to, true);
    laptop.await_report(&format!("trace default/near {} --port 80", to.0), 0);
}

pub fn of_hosts(laptop: &Laptop<'_>, scenarios: &mut Scenarios) {
    let cure_of = |step: serde_json::Value| Some(text(&step["cure"]).to_owned());
    scenarios.run("one node's firewall closes the tunnel's port", || {
        try_fault(laptop, ("node2", &wall("input", "udp dport 4789 drop"), UNWALL), 0, || {
            laptop.failed_step(TO_FAR, "node2 firewall", "on UDP port 4789; it has the handle 3");
            laptop.run("check");
            Some(laptop.await_fault(&["node2"], "chain c of table inet wall drops the tunnel's packets"))
        });
    });
    scenarios.run("the network closes it to one node", || {
        let make = "nft 'table bridge wall { chain c { type filter hook forward priority 0; ip daddr 172.30.0.12 udp dport 4789 drop; }; }'";
        try_fault(laptop, ("router", make, "nft delete table bridge wall"), 0, || {
            assert!(laptop.await_fault(&["node2"], "not through the tunnel").contains("open UDP port 4789"));
            assert_eq!(laptop.failed_step(TO_FAR, "node1 path", "not through the tunnel")["observed"], true);
            None
        });
    });
    scenarios.run("the server's node drops one port", || {
        try_fault(laptop, ("node2", &wall("forward", "ip6 nexthdr tcp tcp dport 80 drop"), UNWALL), 1, || {
            let to = format!("{} --port 80", laptop.far.addresses[1]);
            laptop.run(&format!("trace default/near {to}"));
            cure_of(laptop.failed_step(&to, "node2 firewall", "`nft --handle list chain inet wall c`"))
        });
    });
    scenarios.run("the client's node rejects it in legacy iptables", || {
        let make = "iptables-legacy -A FORWARD -p udp --dport 1 -j DROP; iptables-legacy -A FORWARD -p tcp --dport 80 -j REJECT";
        try_fault(laptop, ("node1", make, "iptables-legacy -F FORWARD"), 0, || {
            cure_of(laptop.failed_step(TO_FAR, "node1 firewall", "it is number 2 in `iptables-legacy"))
        });
    });
    scenarios.run("another route takes a peer's range", || {
        let half = text(&laptop.site.cluster.get("node node2")["spec"]["podCIDR"]).replace("/24", "/25");
        let (make, undo) = (format!("ip route add {half} via 172.30.0.1"), format!("ip route delete {half}"));
        try_fault(laptop, ("node1", &make, &undo), 0, || {
            laptop.await_fault(&["node1"], "is someone else's");
            cure_of(laptop.failed_step(TO_FAR, "node1 route", "is someone else's"))
        });
    });
    scenarios.run("the network loses large packets", || {
        let router = laptop.site.cluster.host("router");
        router.run("nft 'table bridge wall { chain c { type filter hook forward priority 0; udp dport 4789 ip length > 1400 drop; }; }'");
        let [near, far] = [&laptop.near, &laptop.far]
            .map(|pod| Pod { name: String::new(), netns: pod.netns.clone(), addresses: pod.addresses.clone() });
        assert!(carries(&near, &far, 0, 100) && !carries(&near, &far, 0, 1400));
        let cure = laptop.await_fault(&["node1", "node2", "node3"], "at most 1350 bytes");
        laptop.site.apply_manifest(&format!("--backend vxlan {}", cure.strip_prefix("give every agent ").unwrap()));
        laptop.await_health();
        retry("large packets pass", || carries(&near, &far, 0, 1400).then_some(()).ok_or_else(String::new));
    });
}

/// The path must be direct.
pub fn check_a_filter_on_the_way(laptop: &Laptop<'_>) {
    let make = "nft 'table bridge wall { chain c { type filter hook forward priority 0; ip daddr 10.244.0.0/16 ip protocol tcp drop; }; }'";
    try_fault(laptop, ("router", make, "nft delete table bridge wall"), 0, || {
        laptop.await_fault(&["node1", "node2"], "answers pings but not TCP");
        laptop.failed_step(TO_FAR, "node1 path", "not TCP to port 80");
        None
    });
}

pub fn of_objects(laptop: &Laptop<'_>, scenarios: &mut Scenarios) {
    let (cluster, far) = (&laptop.site.cluster, laptop.far.addresses[0]);
    for (pod, kind, place) in [("far", "Ingress", "node2 ingress-policy"), ("near", "Egress", "node1 egress-policy")] {
        scenarios.run(&format!("a policy denies {kind}"), || {
            let spec = json!({"podSelector": {"matchLabels": {"app": pod}}, "policyTypes": [kind]});
            let policy = json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "shut"}, "spec": spec});
            cluster.apply(&policy.to_string());
            await_connection(&laptop.near, (far, PORT), false);
            laptop.failed_step("svc/default/far --port 80", place, "isolated by default/shut");
            let steps = laptop.await_report(&format!("trace default/near {TO_FAR}"), 1)["steps"].take();
            assert!(testkit::items(&steps).iter().all(|step| step["observed"] == false), "no packet may be sent: {steps:#}");
            cluster.kubectl("delete networkpolicy shut");
            await_connection(&laptop.near, (far, PORT), true);
        });
    }
    scenarios.run("nothing listens", || {
        await_connection(&laptop.near, (far, 81), false);
        laptop.failed_step("default/far --port 81", "node2 listener", "nothing listens");
        laptop.failed_step("default/far --port 81/udp", "node2 listener", "nothing listens");
    });
    scenarios.run("a Service selects no pod", || {
        cluster.apply(&web::service("nobody").to_string());
        await_connection(
            &laptop.near,
            (web::addresses(cluster, "service/nobody", ".spec.clusterIPs[*]")[0], PORT),
            false,
        );
        laptop.failed_step("svc/default/nobody --port 80", "- service", "see that its selector matches a pod");
    });
    scenarios.run("the cluster's DNS is silent", || {
        laptop
            .far
            .netns
            .run("nft table inet wall { chain c { type filter hook input priority 0 ; udp dport 53 drop ; } ; }");
        let report = laptop.await_report("check", 1).to_string();
        laptop.far.netns.run(UNWALL);
        assert_eq!(
            report.matches(&format!("the cluster's DNS at {} does not answer", laptop.resolver.ip())).count(),
            1
        );
    });
}

pub fn check_a_lost_proxy(laptop: &Laptop<'_>) {
    let (cluster, node1) = (&laptop.site.cluster, laptop.site.cluster.host("node1"));
    let service = node1.without("kube-proxy", || {
        let mut service = web::service("late");
        service["spec"]["selector"]["app"] = json!("far");
        cluster.apply(&service.to_string());
        let service = (web::addresses(cluster, "service/late", ".spec.clusterIPs[*]")[0], PORT);
        await_connection(&laptop.far, service, true);
        await_connection(&laptop.near, service, false);
        laptop.failed_step("svc/default/late --port 80", "node1 service", "does not translate");
        service
    });
    await_connection(&laptop.near, service, true);
}

pub fn check_a_missing_agent(laptop: &Laptop<'_>) {
    let terms =
        json!([{"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "NotIn", "values": ["node2"]}]}]);
    let affinity =
        json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}});
    let patch = json!({"spec": {"updateStrategy": {"type": "OnDelete"}, "template": {"spec": {"affinity": affinity}}}});
    laptop.site.cluster.kubectl(&format!("--namespace kube-system patch daemonset podwire --patch {patch}"));
    laptop.await_fault(&["node2"], "no agent runs there");
    let partial = laptop.await_report(&format!("trace default/near {TO_FAR}"), 2);
    assert!(partial["reaches"].is_null() && partial.to_string().contains("no agent runs there"), "{partial:#}");
    let (printed, status) = laptop.run("flows --duration 1s");
    assert!(status == 2 && printed.contains("flows of node node2 are missing"), "{printed}");
}
