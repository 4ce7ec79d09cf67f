//! The real image and manifest on real nodes. A cluster is slow to start, so each test takes one through many checks.

use std::thread;
use std::time::Duration;

use testkit::Protocol;
use testkit::cluster::{Cluster, Host, Options, retry};
use testkit::harness::{Test, eventually};
use testkit::probes::{Probe, surprises};
use testkit::{Scenarios, items, text};

use super::site::{Site, manifest, published};
use super::{doctor, repairs, traffic};

pub fn tests() -> Vec<Test> {
    testkit::tests![
        one_segment_goes_direct_survives_restarts_and_uninstalls_cleanly,
        a_segment_that_drops_pod_addresses_gets_the_tunnel_and_nodes_come_and_go,
        routed_segments_without_kube_proxy_get_the_tunnel_and_every_break_is_mended,
    ]
}

/// As a cloud's network does.
fn drop_pod_sources(cluster: &Cluster) {
    cluster.host("router").run(
        "nft 'add table bridge cloud; add chain bridge cloud check { type filter hook prerouting priority 0; }
         add rule bridge cloud check ip saddr 10.244.0.0/16 drop; add rule bridge cloud check ip6 saddr fd00:244::/56 drop'",
    );
}

/// As Docker does.
fn drop_forwarded(cluster: &Cluster) {
    for node in ["node1", "node2"] {
        cluster.host(node).run("iptables-nft -P FORWARD DROP; ip6tables-nft -P FORWARD DROP");
    }
}

fn belongings(node: &Host) -> String {
    node.run(
        "ip -brief link | cut -d' ' -f1; ip -4 route; ip -6 route; iptables-nft -S; ip6tables-nft -S
         nft list tables | sort; find /opt/cni/bin /etc/cni/net.d -mindepth 1; find /var/lib -ipath '*cni*podwire*'",
    )
}

fn one_segment_goes_direct_survives_restarts_and_uninstalls_cleanly() {
    let mut before = String::new();
    let site = Site::up(Options { dual_stack: true, allocate_node_cidrs: true, ..Options::default() }, "", |cluster| {
        drop_forwarded(cluster);
        before = belongings(&cluster.host("node1"));
    });
    let (cluster, mut scenarios) = (&site.cluster, Scenarios::default());
    scenarios.run("the path is direct", || site.await_paths("direct"));
    scenarios.run("everything flows", || traffic::check_everything_flows(&site));
    scenarios.run("a pod cannot use another address", || traffic::check_a_pod_cannot_use_another_address(&site));
    scenarios.run("the fast path serves pods", || traffic::check_the_fast_path_is_in_use(&site));
    scenarios.run("nodes have their condition, and pods their MTU", || {
        cluster.kubectl("wait nodes --all --for condition=NetworkUnavailable=False --timeout 10s");
        assert_eq!(site.pod("near").netns.link("eth0")["mtu"], 1450);
    });
    scenarios.run("restarts and an outage lose nothing", || {
        traffic::without_loss(&site.pod("near"), &site.pod("far"), || {
            restart_agents(&site);
            // A flag that changes the rules, as an upgrade may.
            site.apply_manifest("--non-masquerade-cidr 192.0.2.0/24");
            cluster.without_api_server(|| thread::sleep(Duration::from_secs(2)));
            site.await_paths("direct");
        });
    });
    scenarios.run("the tunnel takes over", || {
        drop_pod_sources(cluster);
        site.await_paths("vxlan");
        traffic::check_everything_flows(&site);
    });
    scenarios.run("uninstalling leaves nothing", || {
        cluster.kubectl("delete pods --all --timeout 90s");
        site.apply_manifest("--uninstall");
        cluster.try_kubectl(["delete", "--filename=-"], &manifest("--uninstall")).expect("the objects go");
        assert_eq!(belongings(&cluster.host("node1")), before);
        let nodes = cluster.kubectl("get nodes --output json");
        assert!(!nodes.contains("podwire/network") && !nodes.contains("NetworkUnavailable"), "{nodes}");
    });
}

fn restart_agents(site: &Site) {
    site.cluster.kubectl("--namespace kube-system rollout restart daemonset/podwire");
    site.await_rollout();
}

fn a_segment_that_drops_pod_addresses_gets_the_tunnel_and_nodes_come_and_go() {
    let site =
        Site::up(Options { iptables_proxy: true, ..Options::default() }, "--allocate-node-cidrs", drop_pod_sources);
    let (node1, mut scenarios) = (site.cluster.host("node1"), Scenarios::default());
    scenarios.run("a FORWARD chain that closes is opened", || {
        site.pod("near");
        drop_forwarded(&site.cluster);
        eventually("FORWARD is open", || node1.run("iptables-nft -S FORWARD").contains("-i vethpw+ "));
    });
    scenarios.run("everything flows", || traffic::check_everything_flows(&site));
    scenarios.run("only nodes can use the tunnel", || traffic::check_only_nodes_can_use_the_tunnel(&site));
    scenarios.run("the fast path serves pods", || traffic::check_the_fast_path_is_in_use(&site));
    scenarios.run("the node's table is mended", || repairs::check_the_node_table_holds(&site));
    scenarios.run("a block admits another node", || check_a_block_admits_another_node(&site));
    scenarios.run("the path is the tunnel", || site.await_paths("vxlan"));
    scenarios.run("a node goes and comes back", || check_a_node_goes_and_comes_back(&site));
    scenarios.run("status lists the nodes", || {
        let report = node1.run(&format!("'{}' status --cluster --output json", testkit::binary!("podwire").display()));
        let report: serde_json::Value = serde_json::from_str(&report).expect("JSON");
        let lines =
            items(&report["nodes"]).iter().map(|it| format!("{} {} {}", it["name"], it["direct"], it["problem"]));
        assert_eq!(lines.collect::<Vec<_>>(), [r#""node1" [] null"#, r#""node2" [] null"#]);
    });
}

fn check_a_node_goes_and_comes_back(site: &Site) {
    let (cluster, node1) = (&site.cluster, site.cluster.host("node1"));
    let range = || text(&cluster.get("node node2")["spec"]["podCIDR"]).to_owned();
    let old_range = range();
    // Whole words, because the first range starts at the same address as the cluster's.
    let marks = [old_range.as_str(), old_range.trim_end_matches("/24"), "172.30.0.12"];
    let mentioned = || {
        let state =
            node1.run("ip route; ip neighbour show nud permanent; bridge fdb; nft list table inet podwire-node");
        marks.map(|mark| state.split([' ', ',', '\t', '\n']).any(|word| word == mark))
    };
    assert_eq!(mentioned(), [true; 3]);
    cluster.kubectl("delete pod far --timeout 60s");
    cluster.host("node2").without("kubelet", || {
        cluster.kubectl("delete node node2");
        eventually("node2 is forgotten", || mentioned() == [false; 3]);
    });

    retry("node2 has a new range in its config", || {
        let config = cluster.host("node2").try_run("cat /etc/cni/net.d/10-podwire.conflist")?;
        if config.contains(&old_range) { Err(config) } else { Ok(()) }
    });
    cluster.kubectl("wait node/node2 --for condition=Ready --timeout 60s");
    cluster.apply(&published("far", "node2").to_string());
    let (near, far) = (site.pod("near"), site.pod("far"));
    assert!(far.addresses[0].to_string().starts_with(range().trim_end_matches("0/24")));
    assert_eq!(near.netns.reaches(&far.netns, far.addresses[0]), near.addresses[0]);
}

/// Through the tunnel a node's packets come from its address there.
fn check_a_block_admits_another_node(site: &Site) {
    let (near, other) = (site.pod("near"), site.cluster.host("node2"));
    for (block, is_admitted) in
        [("{cidr: 0.0.0.0/0, except: [172.30.0.12/32]}", false), ("{cidr: 172.30.0.0/24}", true)]
    {
        let head = "{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: nodes}";
        site.cluster
            .apply(&format!("{head}, spec: {{podSelector: {{}}, ingress: [{{from: [{{ipBlock: {block}}}]}}]}}}}"));
        let port = 7002;
        let to = (near.addresses[0], port).into();
        let probes = [Probe { client: 0, server: 1, protocol: Protocol::Tcp, to, port, is_expected: is_admitted }];
        retry(block, || {
            surprises(&[&other.netns(), &near.netns], &probes).first().map_or(Ok(()), |it| Err(format!("{it:?}")))
        });
    }
    site.cluster.kubectl("delete networkpolicy nodes");
}

fn routed_segments_without_kube_proxy_get_the_tunnel_and_every_break_is_mended() {
    let flags = "--allocate-node-cidrs --cluster-cidr 10.244.0.0/16,fd00:244::/56";
    let site =
        Site::up(Options { dual_stack: true, routed: true, no_kube_proxy: true, ..Options::default() }, flags, |_| ());
    let mut scenarios = Scenarios::default();
    scenarios.run("the path is the tunnel", || site.await_paths("vxlan"));
    scenarios.run("everything flows", || traffic::check_everything_flows(&site));
    scenarios.run("a pod cannot use another address", || traffic::check_a_pod_cannot_use_another_address(&site));
    scenarios.run("a restart loses nothing", || {
        traffic::without_loss(&site.pod("near"), &site.pod("far"), || restart_agents(&site));
    });
    scenarios.run("doctor names each fault", || doctor::check_each_fault_between_nodes_is_named(&site));
    scenarios.run("a node restarts", || {
        repairs::restart_node(&site);
        traffic::check_everything_flows(&site);
    });
    scenarios.run("a vanished pod is reclaimed", || repairs::check_a_vanished_pod_is_reclaimed(&site));
    scenarios.run("a new node address is followed", || repairs::check_a_new_node_address_is_followed(&site));
    scenarios.run("the node's table holds", || repairs::check_the_node_table_holds(&site));
    scenarios.run("each break is mended", || repairs::check_each_break_is_mended(&site));
}
