//! What changes under a cached flow, who tries to use one, and other programs on the same links.

use std::thread;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::json;
use testkit::cluster::retry;
use testkit::harness::Test;
use testkit::{Scenarios, items};

use super::flow::{Flow, transfer};
use super::packets::{Packet, Tap};
use super::world::World;
use crate::agent::hosts::pair::BOTH;

/// The longest that the manual lets a cut flow go on.
const CUT: Duration = Duration::from_secs(1);

pub fn tests() -> Vec<Test> {
    testkit::tests![a_cached_flow_follows_the_node, it_stays_out_of_the_way_of_others]
}

fn fast_datagrams(world: &World, family: usize) -> Flow {
    let flow = Flow::udp(&world.client, world.address(1, family), &world.servers[1]);
    flow.await_fast(&world.nodes);
    flow
}

fn a_cached_flow_follows_the_node() {
    let (world, mut scenarios) = (World::up("--services --backend=direct"), Scenarios::default());
    scenarios.run("a rule cuts it while no agent runs", || check_foreign_rule(&world));
    scenarios.run("a deleted entry ends its translation", || check_deleted_entry(&world));
    scenarios.run("a policy cuts it", || check_policy(&world));
    scenarios.run("a direct route becomes the tunnel", || {
        let flows = Flow::both(&world.client, world.service(1, 1), &world.servers[1]);
        flows.iter().for_each(|flow| flow.await_fast(&world.nodes));
        world.restart("--services --backend=vxlan");
        flows.iter().for_each(|flow| flow.await_fast(&world.nodes));
    });
    scenarios.run("nobody else can write into it", || check_forgeries(&world));
    scenarios.run("its packets keep their order", || {
        let flow = fast_datagrams(&world, 0);
        for burst in 0..150_u64 {
            (0..50).for_each(|number| flow.send(0, &(burst * 50 + number).to_be_bytes()));
            (0..50).for_each(|number| flow.expect(1, &(burst * 50 + number).to_be_bytes()));
            thread::sleep(Duration::from_millis(10));
        }
    });
    scenarios.run("the wire has no offloads, and then the peer no BPF", || check_plain_wire(&world));
}

fn check_foreign_rule(world: &World) {
    let flow = fast_datagrams(world, 0);
    world.pair.signal(1, Signal::STOP);
    flow.await_fast(&world.nodes);
    world.nodes[1].run("nft table inet theirs { chain forward { type filter hook forward priority 0 ; drop ; } ; }");
    thread::sleep(CUT);
    flow.send(0, b"forbidden");
    let has_arrived = flow.has_arrival();
    world.nodes[1].run("nft delete table inet theirs");
    world.pair.signal(1, Signal::CONT);
    assert!(!has_arrived);
}

fn check_deleted_entry(world: &World) {
    let flow = Flow::udp(&world.client, world.service(1, 0), &world.servers[1]);
    flow.await_fast(&world.nodes);
    let (to, elsewhere) = (world.service(1, 0).ip(), world.address(0, 0));
    world.nodes[0].run(&format!(
        "nft table ip theirs {{ chain c {{ type nat hook prerouting priority -150 ; ip daddr {to} meta l4proto udp \
         dnat to {elsewhere} ; }} ; }}"
    ));
    let Flow::Udp([near, _]) = &flow else { unreachable!() };
    let other = world.servers[0].netns.enter(|| std::net::UdpSocket::bind(elsewhere)).unwrap();
    other.connect(flow.client()).unwrap();
    other.set_read_timeout(near.read_timeout().unwrap()).unwrap();
    flow.await_fast(&world.nodes);
    world.nodes[0].run(&format!("conntrack -D -p udp --sport {}", flow.client().port()));
    thread::sleep(CUT);
    Flow::Udp([near.try_clone().unwrap(), other]).await_fast(&world.nodes);
    assert!(!flow.has_arrival());
    world.nodes[0].run("nft delete table ip theirs");
}

/// No packet passes once the kernel has the rules.
fn check_policy(world: &World) {
    let flow = fast_datagrams(world, 1);
    let spec = json!({"podSelector": {}, "policyTypes": ["Ingress"]});
    let metadata = json!({"name": "closed"});
    world.pair.create(
        &json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata, "spec": spec}),
    );
    let link = world.link_of(1, &world.servers[1]);
    let Flow::Udp([_, far]) = &flow else { unreachable!() };
    retry("the policy is in the kernel", || {
        flow.send(0, b"so far allowed");
        let rules = world.pair.host(1).try_run("nft list map inet podwire-policy ingress")?;
        rules.contains(&link).then_some(()).ok_or(rules)
    });
    while flow.has_arrival() {
        far.recv(&mut [0]).unwrap();
    }
    flow.send(0, b"forbidden");
    let has_arrived = flow.has_arrival();
    world.pair.cluster.kubectl("delete networkpolicy closed");
    assert!(!has_arrived);
}

fn check_forgeries(world: &World) {
    let flow = fast_datagrams(world, 0);
    let (inner, endpoint) =
        (Packet::datagram(flow.client(), world.address(1, 0), b"forged"), world.pair.host(1).addresses()[0]);
    // VXLAN with our identifier, to the second node's tunnel.
    let frame = [
        &[8, 0, 0, 0, 0, 0x10, 0, 0][..],
        &[2, 0x70, 10, 244, 2, 0],
        &[2, 0x70, 10, 244, 1, 0],
        &[8, 0],
        &inner.bytes(),
    ];
    let wrapped = |from| Packet::datagram((from, 999).into(), (endpoint, 4789).into(), &frame.concat());
    let (neighbour, stranger) = (&world.servers[0], world.pair.cluster.host("control"));
    for (who, netns, packet) in [
        ("another pod", &neighbour.netns, inner.clone()),
        ("a pod's own tunnel", &neighbour.netns, wrapped(neighbour.addresses[0])),
        ("a machine that is no node", &stranger.netns(), wrapped(stranger.addresses()[0])),
    ] {
        let tap = Tap::open(netns);
        flow.exchange(5);
        tap.send(packet.to.ip(), &packet.bytes());
        assert!(!flow.has_arrival(), "{who}");
    }
    // The same packet passes from the node that has the client.
    Tap::open(&world.nodes[0]).send(endpoint, &wrapped(world.pair.host(0).addresses()[0]).bytes());
    flow.expect(1, b"forged");
}

fn check_plain_wire(world: &World) {
    world.pair.on_both("ethtool -K eth0 tx off rx off tso off gso off gro on >/dev/null");
    for flags in ["", "--fast-path=off"] {
        world.pair.start(1, &format!("--services --backend=vxlan {flags}"));
        for family in BOTH {
            let flow = Flow::tcp(&world.client, world.service(1, family), &world.servers[1]);
            flow.await_fast(&world.nodes[..if flags.is_empty() { 2 } else { 1 }]);
            let Flow::Tcp(ends) = &flow else { unreachable!() };
            transfer(ends, 30);
        }
    }
    for netns in [&world.client.netns, &world.servers[1].netns, &world.nodes[1]] {
        let counters = netns.json("nstat -asjz *CsumErrors")["kernel"].take();
        assert!(counters.as_object().unwrap().values().all(|count| count == 0), "{counters}");
    }
}

fn it_stays_out_of_the_way_of_others() {
    let (world, mut scenarios) = (World::up("--backend=direct"), Scenarios::default());
    let (node, link) = (&world.nodes[1], world.link_of(1, &world.servers[1]));
    let policy = "src 192.0.2.8 dst 192.0.2.9 dir out";
    for (what, change, undoing, reason) in [
        (
            "a limit",
            format!("tc qdisc add dev {link} root tbf rate 40mbit burst 64k limit 1m"),
            format!("tc qdisc del dev {link} root"),
            "limit",
        ),
        (
            "a limit on egress",
            format!("tc qdisc add dev {link} ingress"),
            format!("tc qdisc del dev {link} ingress"),
            "limit",
        ),
        (
            "a monitor",
            "tc qdisc add dev eth0 clsact; tc filter add dev eth0 ingress u32 match u32 0 0".into(),
            "tc qdisc del dev eth0 clsact".into(),
            "filter",
        ),
        (
            "IPsec",
            format!("ip xfrm policy add {policy} tmpl proto esp"),
            format!("ip xfrm policy del {policy}"),
            "IPsec",
        ),
    ] {
        scenarios.run(what, || {
            let flow = fast_datagrams(&world, 0);
            world.pair.host(1).run(&change);
            let status = world.await_status(1, |status| items(&status["skipped"]).len() == 1);
            flow.await_slow(node);
            if change.contains("tbf") {
                assert!(
                    world.client.netns.upload(&world.servers[1].netns, world.address(1, 0).ip(), 3_000_000).as_millis()
                        > 500
                );
            }
            world.pair.host(1).run(&undoing);
            assert!(status["skipped"][0]["reason"].to_string().contains(reason), "{status}");
            flow.await_fast(&world.nodes);
        });
    }
    for (what, rules) in [
        ("a mark", "meta mark set 0x20000"),
        ("a DSCP", "ip dscp set af11"),
        ("a helper", "tcp dport 8080 ct helper set ftp"),
    ] {
        scenarios.run(what, || {
            node.run(&format!(
                "nft table ip theirs {{ ct helper ftp {{ type \"ftp\" protocol tcp ; }} ; \
                 chain c {{ type filter hook prerouting priority 0 ; {rules} ; }} ; }}"
            ));
            let flow = Flow::tcp(&world.client, world.address(1, 0), &world.servers[1]);
            flow.await_fast(&world.nodes[..1]);
            flow.await_slow(node);
            node.run("nft delete table ip theirs");
        });
    }
    scenarios.run("a capture in the pod sees every packet, and one on the node does not", || {
        let flow = fast_datagrams(&world, 0);
        let taps = [&world.servers[1].netns, node].map(Tap::open);
        flow.exchange(20);
        let is_request = |packet: &&Vec<u8>| packet.len() == 36 && packet[22..24] == 8080_u16.to_be_bytes();
        let [in_pod, on_node] = taps.map(|tap| tap.take().iter().filter(is_request).count());
        // The node's capture has each on the uplink, and would have it again on the pod's link.
        assert!(in_pod == 20 && (20..30).contains(&on_node), "{in_pod} and {on_node}");
    });
}
