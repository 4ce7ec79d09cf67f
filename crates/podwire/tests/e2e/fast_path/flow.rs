//! One flow between two pods, and counters in netfilter that show which path it takes.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::thread;
use std::time::Duration;

use testkit::Netns;
use testkit::barrier::await_packets_in_flight;
use testkit::cluster::retry;
use testkit::harness::patience;

use crate::agent::hosts::pair::Pod;
use crate::services::objects::TARGET_PORT;

const ROUND_TRIPS: u64 = 200;
const WITNESS: &str = "nft table inet witness { counter seen { } ; chain c { type filter hook prerouting priority 9 ; \
    th sport { 80 , 8080 } counter name seen ; th dport { 80 , 8080 } counter name seen ; } ; }";

pub enum Flow {
    Tcp([TcpStream; 2]),
    Udp([UdpSocket; 2]),
}

impl Flow {
    /// One of TCP, and one of UDP.
    pub fn both(client: &Pod, to: SocketAddr, server: &Pod) -> [Self; 2] {
        [Self::tcp(client, to, server), Self::udp(client, to, server)]
    }

    pub fn tcp(client: &Pod, to: SocketAddr, server: &Pod) -> Self {
        Self::Tcp(connect(client, to, server))
    }

    pub fn udp(client: &Pod, to: SocketAddr, server: &Pod) -> Self {
        let near = client.netns.enter(|| UdpSocket::bind(own(client, to, 0))).unwrap();
        let far = server.netns.enter(|| UdpSocket::bind(own(server, to, TARGET_PORT))).unwrap();
        near.connect(to).unwrap();
        far.set_read_timeout(Some(patience(Duration::from_secs(1)))).unwrap();
        retry("a datagram arrives", || {
            near.send(&[0]).and_then(|_| far.connect(far.recv_from(&mut [0])?.1)).map_err(|error| error.to_string())
        });
        [&near, &far].iter().for_each(|end| end.set_read_timeout(Some(patience(Duration::from_secs(20)))).unwrap());
        Self::Udp([near, far])
    }

    pub fn client(&self) -> SocketAddr {
        match self {
            Self::Tcp([near, _]) => near.local_addr().unwrap(),
            Self::Udp([near, _]) => near.local_addr().unwrap(),
        }
    }

    pub fn send(&self, side: usize, bytes: &[u8]) {
        match self {
            Self::Tcp(ends) => (&ends[side]).write_all(bytes).unwrap(),
            Self::Udp(ends) => _ = ends[side].send(bytes).unwrap(),
        }
    }

    #[track_caller]
    pub fn expect(&self, side: usize, bytes: &[u8]) {
        let mut found = vec![0; bytes.len()];
        match self {
            Self::Tcp(ends) => (&ends[side]).read_exact(&mut found).unwrap(),
            Self::Udp(ends) => _ = ends[side].recv(&mut found).unwrap(),
        }
        assert_eq!(found, bytes);
    }

    #[track_caller]
    pub fn exchange(&self, count: u64) {
        for (number, side) in (0..count).flat_map(|number| [(number, 0), (number, 1)]) {
            self.send(side, &number.to_be_bytes());
            self.expect(1 - side, &number.to_be_bytes());
        }
    }

    /// Whether the server has anything to read, once all that was sent has had its chance.
    pub fn has_arrival(&self) -> bool {
        await_packets_in_flight();
        let waiting = match self {
            Self::Tcp([_, far]) => rustix::io::ioctl_fionread(far),
            Self::Udp([_, far]) => rustix::io::ioctl_fionread(far),
        };
        waiting.unwrap() > 0
    }

    /// How many of 400 packets netfilter sees on the node where it sees most.
    pub fn count_seen(&self, nodes: &[Netns]) -> u64 {
        for node in nodes {
            node.run("nft add table inet witness ; delete table inet witness");
            node.run(WITNESS);
        }
        self.exchange(ROUND_TRIPS);
        let seen = |node: &Netns| {
            node.json("nft -j list counter inet witness seen")["nftables"][1]["counter"]["packets"].take()
        };
        nodes.iter().map(|node| seen(node).as_u64().unwrap()).max().unwrap()
    }

    /// Keeps it busy until it skips netfilter on each of these nodes.
    #[track_caller]
    pub fn await_fast(&self, nodes: &[Netns]) {
        self.exchange(50);
        retry(&format!("the flow from {} takes the fast path", self.client()), || match self.count_seen(nodes) {
            ..40 => Ok(()),
            seen => Err(format!("netfilter saw {seen} packets")),
        });
    }

    #[track_caller]
    pub fn await_slow(&self, node: &Netns) {
        retry(&format!("the flow from {} takes the kernel's path", self.client()), || {
            // There is time for a grant, should one be given.
            self.exchange(50);
            thread::sleep(Duration::from_millis(100));
            let seen = self.count_seen(std::slice::from_ref(node));
            if seen >= 2 * ROUND_TRIPS { Ok(()) } else { Err(format!("netfilter saw {seen} packets")) }
        });
    }
}

fn own(pod: &Pod, like: SocketAddr, port: u16) -> SocketAddr {
    SocketAddr::new(pod.addresses[usize::from(like.is_ipv6())], port)
}

pub fn connect(client: &Pod, to: SocketAddr, server: &Pod) -> [TcpStream; 2] {
    let listener = server.netns.enter(|| TcpListener::bind(own(server, to, TARGET_PORT))).unwrap();
    let call = || client.netns.enter(|| TcpStream::connect_timeout(&to, patience(Duration::from_secs(1))));
    let ends =
        [retry("a connection opens", || call().map_err(|error| error.to_string())), listener.accept().unwrap().0];
    for end in &ends {
        end.set_read_timeout(Some(patience(Duration::from_secs(20)))).unwrap();
        end.set_write_timeout(Some(patience(Duration::from_secs(20)))).unwrap();
    }
    ends
}

/// Sends so many megabytes from the client, and checks each as it arrives.
pub fn transfer([near, far]: &[TcpStream; 2], megabytes: usize) {
    let block = Vec::from_iter((0..1_000_000).map(|position| (position % 251) as u8));
    thread::scope(|scope| {
        scope.spawn(|| (0..megabytes).for_each(|_| (&*near).write_all(&block).unwrap()));
        let mut found = vec![0; block.len()];
        for _ in 0..megabytes {
            (&*far).read_exact(&mut found).unwrap();
            assert!(found == block, "the data was changed");
        }
    });
}
