//! Connections through a Service, of which conntrack sees only a part, under each proxy.

use std::io::{ErrorKind, Read};
use std::net::Shutdown;
use std::thread;
use std::time::{Duration, Instant};

use rustix::net::sockopt::set_socket_linger;
use rustix::process::Signal;
use testkit::Scenarios;
use testkit::cluster::retry;
use testkit::harness::Test;

use super::flow::{Flow, transfer};
use super::world::World;

pub fn tests() -> Vec<Test> {
    testkit::tests![connections_keep_their_translation_under_each_proxy]
}

fn connections_keep_their_translation_under_each_proxy() {
    let (world, mut scenarios) = (World::up("--services"), Scenarios::default());
    scenarios.run("ours", || check_proxy(&world, 1));
    scenarios.run("a busy connection outlives its entry's timeout", || check_short_timeout(&world));
    scenarios.run("a half-closed one is timed as such", || check_half_close(&world));
    scenarios.run("a firewall's reload", || check_reload(&world));
    for mode in ["nftables", "iptables"] {
        world.pair.stop(0);
        world.pair.host(0).run("nft flush ruleset");
        world.restart("--backend=vxlan");
        let _proxy = world.pair.start_kube_proxy(0, mode);
        scenarios.run(mode, || check_proxy(&world, 0));
    }
}

/// In both families, but the long transfer in only one.
fn check_proxy(world: &World, long_family: usize) {
    for (side, family) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
        let [tcp, udp] = Flow::both(&world.client, world.service(side, family), &world.servers[side]);
        [&tcp, &udp].iter().for_each(|flow| flow.await_fast(&world.nodes));
        let (client, Flow::Tcp(ends)) = (tcp.client(), tcp) else { unreachable!() };
        // After 2 GiB, a reset seems to come from before what conntrack last saw acknowledged.
        transfer(&ends, if (side, family) == (1, long_family) { 2300 } else { 20 });
        assert!(world.seconds_left(client).unwrap() > 3600, "an idle connection would lose its translation");

        let [near, mut far] = ends;
        set_socket_linger(&near, Some(Duration::ZERO)).unwrap();
        drop(near);
        assert_eq!(far.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
        retry("the entry is on its way out", || match world.seconds_left(client) {
            Some(seconds @ 301..) => Err(format!("it has {seconds} s left")),
            _ => Ok(()),
        });
    }
    assert_eq!(world.nodes[0].sysctl("netfilter/nf_conntrack_tcp_be_liberal"), "0");
}

fn with_timeout(world: &World, state: &str, seconds: u64, check: impl FnOnce(Flow)) {
    let (node, name) = (&world.nodes[0], format!("netfilter/nf_conntrack_tcp_timeout_{state}"));
    let (before, rules) = (node.sysctl(&name), || node.run("nft list chain inet podwire-fast-path timeouts"));
    let set = |value: &str| {
        let earlier = rules();
        node.set_sysctl(&name, value);
        retry("the agent follows the setting", || (rules() != earlier).then_some(()).ok_or_else(rules));
    };
    set(&seconds.to_string());
    let flow = Flow::tcp(&world.client, world.service(1, 0), &world.servers[1]);
    flow.await_fast(&world.nodes);
    check(flow);
    set(&before);
}

fn check_short_timeout(world: &World) {
    with_timeout(world, "established", 4, |flow| {
        let end = Instant::now() + Duration::from_secs(6);
        while Instant::now() < end {
            flow.exchange(1);
            thread::sleep(Duration::from_millis(20));
        }
        assert!(world.seconds_left(flow.client()).unwrap() <= 4);
        flow.await_fast(&world.nodes);
    });
}

fn check_half_close(world: &World) {
    with_timeout(world, "close_wait", 7000, |flow| {
        let Flow::Tcp([near, _]) = &flow else { unreachable!() };
        flow.exchange(5);
        near.shutdown(Shutdown::Write).unwrap();
        flow.send(1, b"the answer");
        flow.expect(0, b"the answer");
        assert!((6000..=7000).contains(&world.seconds_left(flow.client()).unwrap()));
    });
}

/// Open connections lose their timeouts with the table, and must then keep to the kernel's path.
fn check_reload(world: &World) {
    let flow = Flow::tcp(&world.client, world.service(1, 0), &world.servers[1]);
    flow.await_fast(&world.nodes);
    world.pair.host(0).run(
        "(echo delete table inet podwire-fast-path; nft list table inet podwire-fast-path) >/run/saved; nft -f /run/saved",
    );
    flow.await_slow(&world.nodes[0]);
    let Flow::Tcp(ends) = &flow else { unreachable!() };
    transfer(ends, 20);
    assert!(world.seconds_left(flow.client()).unwrap() > 3600);
    Flow::tcp(&world.client, world.service(1, 0), &world.servers[1]).await_fast(&world.nodes);
    if crate::agent::simulation::steps::can_protect_tables() {
        // The agent is paused, so that a quick repair cannot hide that translation had stopped.
        world.pair.signal(0, Signal::STOP);
        world.pair.host(0).run("nft flush ruleset");
        let outcome = std::panic::catch_unwind(|| flow.exchange(20));
        world.pair.signal(0, Signal::CONT);
        assert!(outcome.is_ok(), "a flush has ended a connection through a Service");
    }
}
