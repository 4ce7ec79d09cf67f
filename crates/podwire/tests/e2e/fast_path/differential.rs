//! The same packets with the fast path and without. What arrives must be the same, to the byte.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::thread;
use std::time::Duration;

use testkit::barrier::await_packets_in_flight;
use testkit::harness::Test;

use super::packets::{Packet, Tap, meaning};
use super::world::World;
use crate::agent::hosts::pair::BOTH;

const PACKETS: u16 = 6000;
const SYN: u8 = 0x02;
const ACK: u8 = 0x10;

pub fn tests() -> Vec<Test> {
    testkit::tests![the_same_arrives_with_it_on_and_off]
}

/// The pods answer nothing, the second server's link is narrow, and the wire is congested for packets of one size.
fn prepare(world: &World) {
    for pod in world.servers.iter().chain([&world.client]) {
        pod.netns.run(
            "nft table inet deaf { chain input { type filter hook input priority 0 ; policy drop ; \
             icmpv6 type 133-137 accept ; } ; }",
        );
    }
    world.pair.on_both("sysctl -qw net.ipv4.icmp_ratemask=0 net.ipv6.icmp.ratemask=0");
    world.nodes[1].run(&format!("ip link set {} mtu 1300", world.link_of(1, &world.servers[1])));
    world.pair.cluster.host("router").run(
        "nft 'table bridge wire { chain forward { type filter hook forward priority 0;
            ip ecn != not-ect ip length 200-400 ip ecn set ce; }; }'",
    );
}

/// Each packet, with the pod that sends it. The client is 2.
fn traffic(world: &World, seed: u64) -> Vec<(usize, SocketAddr, Vec<u8>)> {
    let (mut random, mut flows, mut packets) = (fastrand::Rng::with_seed(seed), Vec::new(), Vec::new());
    for number in 0..16 {
        let [side, family, is_service, is_tcp] = [0, 1, 2, 3].map(|bit| number >> bit & 1);
        let client = SocketAddr::new(world.client.addresses[family], 40_000 + number as u16);
        let to = if is_service == 1 { world.service(side, family) } else { world.address(side, family) };
        let mut both = [
            (2, Packet::datagram(client, to, &[])),
            (side, Packet::datagram(world.address(side, family), client, &[])),
        ];
        let class = random.choice([0, 0xb8]).unwrap();
        for ((sender, packet), (flags, own, other)) in both.iter_mut().zip([(SYN, 1000, 5000), (SYN | ACK, 5000, 1000)])
        {
            (packet.class, packet.tcp) = (class, (is_tcp == 1).then_some((flags, own, other + 1)));
            packets.push((*sender, packet.to, packet.bytes()));
            // Every later segment is sent again, so conntrack has no quarrel with one that follows a lost one.
            packet.tcp = (is_tcp == 1).then_some((ACK, own + 1, other + 1));
        }
        flows.extend(both);
    }
    for id in 1..PACKETS {
        let (sender, mut packet) = flows[random.usize(..flows.len())].clone();
        let size = random.choice([0, 1, 7, 150, 250, 1200]).unwrap() + random.usize(..2);
        (packet.id, packet.class) = (id, packet.class | random.u8(..4));
        packet.data = std::iter::repeat_with(|| random.u8(..)).take(size).collect();
        let oddity = random.u8(..100);
        match oddity {
            0 | 1 => packet.hops = random.u8(1..4),
            2 => packet.class = random.u8(..),
            3 | 4 => (packet.data, packet.may_fragment) = (vec![7; random.usize(1230..1380)], random.bool()),
            5 => packet.has_checksum = packet.to.is_ipv6() || packet.tcp.is_some(),
            _ => {}
        }
        let mut bytes = packet.bytes();
        if oddity == 6 && size > 0 {
            *bytes.last_mut().unwrap() ^= 1;
        }
        packets.push((sender, packet.to, bytes));
    }
    packets
}

/// How often each pod has seen each packet.
fn play(world: &World, packets: &[(usize, SocketAddr, Vec<u8>)]) -> BTreeMap<(usize, Vec<u8>), usize> {
    let taps = [&world.servers[0], &world.servers[1], &world.client].map(|pod| Tap::open(&pod.netns));
    let mut seen = BTreeMap::new();
    let mut collect = || {
        for (pod, tap) in taps.iter().enumerate() {
            tap.take().iter().filter_map(|it| meaning(it)).for_each(|it| *seen.entry((pod, it)).or_default() += 1);
        }
    };
    for (position, (sender, to, bytes)) in packets.iter().enumerate() {
        taps[*sender].send(to.ip(), bytes);
        // The handshakes come first, and must keep their order. Later the agents get time for their grants.
        if position < 32 || position % 200 == 0 {
            thread::sleep(Duration::from_millis(10));
            await_packets_in_flight();
        }
        collect();
    }
    await_packets_in_flight();
    collect();
    seen
}

fn the_same_arrives_with_it_on_and_off() {
    let world = World::up("--services");
    prepare(&world);
    let packets = traffic(&world, testkit::seed::random());
    for backend in ["direct", "vxlan"] {
        let [off, on] = ["off", "auto"].map(|mode| {
            world.restart(&format!("--services --backend={backend} --fast-path={mode}"));
            world.pair.await_path(backend);
            // This makes the neighbours known, so that no later packet waits for one.
            play(&world, &packets[..32]);
            world.pair.on_both("conntrack -D -p tcp --dport 80 || true; conntrack -D -p tcp --dport 8080 || true");
            play(&world, &packets)
        });
        let differences = Vec::from_iter(on.keys().chain(off.keys()).filter(|key| on.get(key) != off.get(key)).take(5));
        let describe = |key: &(usize, Vec<u8>)| {
            format!("{:?} {:?} {}: {:02x?}", on.get(key), off.get(key), key.0, &key.1[..key.1.len().min(64)])
        };
        assert!(differences.is_empty(), "{backend}: {:#?}", Vec::from_iter(differences.into_iter().map(describe)));
        // Each pod also sees what it sends.
        assert!(on.values().sum::<usize>() > usize::from(PACKETS) * 3 / 2);
        for side in BOTH {
            world.await_status(side, |status| status["packets"].as_u64() > Some(u64::from(PACKETS) / 6));
        }
    }
}
