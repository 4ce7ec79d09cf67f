//! What must get through, what must not, and a stream that notices a single lost packet.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use testkit::barrier::await_packets_in_flight;
use testkit::cluster::retry;
use testkit::{Netns, text};

use super::site::{HOST_PORT, Pod, Site};
use crate::web::{self, Client, PORT};

const DATAGRAM_PORT: u16 = 5000;
const VXLAN_PORT: u16 = 4789;

pub fn check_everything_flows(site: &Site) {
    let cluster = &site.cluster;
    let (near, far) = (site.pod("near"), site.pod("far"));
    let services = web::addresses(cluster, "service/far", ".spec.clusterIPs[*]");
    let node_port = cluster.get("service far")["spec"]["ports"][0]["nodePort"].as_u64().expect("a port") as u16;
    let [node1, node2, outside] = ["node1", "node2", "outside"].map(|name| cluster.host(name));
    let host = |name| Client::Host(cluster.host(name));
    for (family, &service) in services.iter().enumerate() {
        let [at_near, at_far] = [&near, &far].map(|pod| pod.addresses[family]);
        let [at_node1, at_node2, at_outside] = [&node1, &node2, &outside].map(|host| host.addresses()[family]);

        assert_eq!(near.netns.reaches(&far.netns, at_far), at_near);
        assert_eq!(far.netns.reaches(&near.netns, at_near), at_far);
        near.netns.upload(&far.netns, at_far, 1 << 20);
        far.netns.upload(&near.netns, at_near, 1 << 20);
        node1.netns().reaches(&far.netns, at_far);
        node1.netns().dial(testkit::Protocol::Tcp, at_far, 81).from(at_node1, 0).arrives(&far.netns, 81);
        assert_eq!(near.netns.reaches(&node1.netns(), at_node1), at_near);
        assert_eq!(near.netns.reaches(&node2.netns(), at_node2), at_node1);
        assert_eq!(near.netns.reaches(&outside.netns(), at_outside), at_node1);

        // kube-proxy learns of an endpoint some time after the pod is Ready.
        let answer = retry("the Service answers", || Client::Pod(cluster, "near").try_ask(service, PORT));
        assert_eq!((answer.server.as_str(), answer.client), ("far", at_near));
        assert_eq!(retry("hairpin works", || Client::Pod(cluster, "far").try_ask(service, PORT)).server, "far");
        assert_eq!(host("node1").ask(service, PORT).server, "far");
        for node in [at_node1, at_node2] {
            assert_eq!(host("outside").ask(node, node_port).server, "far");
        }
        let answer = host("outside").ask(at_node1, HOST_PORT);
        assert_eq!((answer.server.as_str(), answer.client), ("near", at_outside));
        for pod in ["near", "far"] {
            assert_eq!(Client::Pod(cluster, pod).ask(at_node1, HOST_PORT).server, "near");
        }
    }
}

/// The agent has loaded its programs with no more rights than the manifest gives it.
pub fn check_the_fast_path_is_in_use(site: &Site) {
    let (near, far) = (site.pod("near"), site.pod("far"));
    let served = |node| site.status(node).map(|status| status["fastPath"]["packets"].as_u64().unwrap_or_default());
    for node in ["node1", "node2"] {
        retry("packets take the fast path", || {
            near.netns.upload(&far.netns, far.addresses[0], 8 << 20);
            if served(node)? > 0 { Ok(()) } else { Err(site.status(node)?["fastPath"].to_string()) }
        });
    }
}

fn listen(netns: &Netns, address: IpAddr) -> UdpSocket {
    let socket = netns.enter(|| UdpSocket::bind((address, DATAGRAM_PORT))).expect("a free port");
    socket.set_read_timeout(Some(Duration::from_secs(10))).expect("a socket");
    socket
}

fn send(netns: &Netns, from: IpAddr, to: (IpAddr, u16), payload: &[u8]) {
    netns.enter(|| UdpSocket::bind((from, 0))?.send_to(payload, to)).expect("a datagram is sent");
}

/// Each forgery is sent before something honest, which must be the first to arrive.
#[track_caller]
fn assert_only_the_honest_arrives(listener: &UdpSocket) {
    let mut payload = [0; 16];
    let length = listener.recv(&mut payload).expect("the honest datagram");
    assert_eq!(String::from_utf8_lossy(&payload[..length]), "honest");
}

pub fn check_a_pod_cannot_use_another_address(site: &Site) {
    let (near, far) = (site.pod("near"), site.pod("far"));
    // The guard must hold by itself.
    site.cluster.host("node1").run("sysctl -qw net.ipv4.conf.all.rp_filter=0");
    for (&own, &target) in near.addresses.iter().zip(&far.addresses) {
        let (other, length, flags): (IpAddr, _, _) = match own {
            IpAddr::V4(own) => (Ipv4Addr::from_bits(own.to_bits() + 100).into(), 32, ""),
            // Even on `lo` it would be tentative, and refuse a socket, until a kernel thread had got round to it.
            IpAddr::V6(own) => (Ipv6Addr::from_bits(own.to_bits() + 100).into(), 128, "nodad"),
        };
        let listener = listen(&far.netns, target);
        near.netns.run(&format!("ip address add {other}/{length} dev lo {flags}"));
        send(&near.netns, other, (target, DATAGRAM_PORT), b"forged");
        await_packets_in_flight();
        send(&near.netns, own, (target, DATAGRAM_PORT), b"honest");
        assert_only_the_honest_arrives(&listener);
        near.netns.run(&format!("ip address del {other}/{length} dev lo"));
    }
    site.cluster.host("node1").run("sysctl -qw net.ipv4.conf.all.rp_filter=1");
}

/// The path must be the tunnel.
pub fn check_only_nodes_can_use_the_tunnel(site: &Site) {
    let (near, far) = (site.pod("near"), site.pod("far"));
    let [node1, node2, outside] = ["node1", "node2", "outside"].map(|name| site.cluster.host(name));
    let mac = node2.netns().link("podwire0")["address"].clone();
    let packet = |payload: &[u8]| tunnel_packet(text(&mac), near.addresses[0], far.addresses[0], payload);
    let (listener, tunnel) = (listen(&far.netns, far.addresses[0]), (node2.addresses()[0], VXLAN_PORT));

    send(&near.netns, near.addresses[0], tunnel, &packet(b"by a pod"));
    send(&far.netns, far.addresses[0], tunnel, &packet(b"by a local pod"));
    send(&outside.netns(), outside.addresses()[0], tunnel, &packet(b"by a stranger"));
    await_packets_in_flight();
    send(&node1.netns(), node1.addresses()[0], tunnel, &packet(b"honest"));
    assert_only_the_honest_arrives(&listener);
}

/// A UDP datagram over IPv4, in a frame, behind a VXLAN header with the identifier 4096.
fn tunnel_packet(mac: &str, from: IpAddr, to: IpAddr, payload: &[u8]) -> Vec<u8> {
    let (IpAddr::V4(from), IpAddr::V4(to)) = (from, to) else { panic!("IPv4 comes first") };
    let mac: Vec<_> = mac.split(':').map(|byte| u8::from_str_radix(byte, 16).expect("a MAC")).collect();
    let length = payload.len() as u8 + 8;
    let mut ip = [&[0x45, 0, 0, length + 20, 0, 0, 0, 0, 64, 17, 0, 0][..], &from.octets(), &to.octets()].concat();
    let sum: u32 = ip.as_chunks().0.iter().map(|word| u32::from(u16::from_be_bytes(*word))).sum();
    ip[10..12].copy_from_slice(&(0xffff - (sum % 0xffff) as u16).to_be_bytes());
    let udp = [&[0, 9][..], &DATAGRAM_PORT.to_be_bytes(), &[0, length, 0, 0]].concat();
    [&[8, 0, 0, 0, 0, 0x10, 0, 0][..], &mac, &[2, 0, 0, 0, 0, 1, 8, 0], &ip, &udp, payload].concat()
}

/// Bounces datagrams between two pods while `disturb` runs, and panics if one is lost.
pub fn without_loss(a: &Pod, b: &Pod, disturb: impl FnOnce()) {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }

    let sockets = Vec::from_iter(
        a.addresses.iter().zip(&b.addresses).map(|(at_a, at_b)| [listen(&a.netns, *at_a), listen(&b.netns, *at_b)]),
    );
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        let _stop = Stop(&is_over);
        scope.spawn(|| {
            while !is_over.load(Ordering::Relaxed) {
                for (sender, receiver) in sockets.iter().flat_map(|[a, b]| [(a, b), (b, a)]) {
                    sender.send_to(&[0], receiver.local_addr().expect("a bound socket")).expect("a route");
                    receiver.recv(&mut [0]).expect("no datagram is lost");
                }
                thread::sleep(Duration::from_millis(1));
            }
        });
        disturb();
    });
}
