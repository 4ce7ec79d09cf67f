//! Many connections at once, for truth tables. Those that are dropped then cost one wait between them.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::thread;
use std::time::{Duration, Instant};

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, ipproto, sockopt};

use crate::harness::patience;
use crate::{Netns, Protocol};

/// One connection, or one datagram.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Probe {
    /// The position of its client among the namespaces.
    pub client: usize,
    /// That of its server.
    pub server: usize,
    /// Its protocol.
    pub protocol: Protocol,
    /// Where it is sent.
    pub to: SocketAddr,
    /// Where it should come out, after any translation.
    pub port: u16,
    /// Whether it should.
    pub is_expected: bool,
}

/// Sends them all, and returns those that did not do as expected.
pub fn surprises<'a>(namespaces: &[&Netns], probes: &'a [Probe]) -> Vec<&'a Probe> {
    let (mut servers, mut clients) = (Vec::new(), Vec::new());
    for (position, netns) in namespaces.iter().enumerate() {
        let ports: HashSet<_> =
            probes.iter().filter(|it| it.server == position).map(|it| (it.protocol, it.port)).collect();
        netns.enter(|| {
            servers.extend(ports.iter().map(|&(protocol, port)| (position, protocol, serve(protocol, port))))
        });
    }
    for (position, netns) in namespaces.iter().enumerate() {
        let own = probes.iter().enumerate().filter(|(_, probe)| probe.client == position);
        netns.enter(|| clients.extend(own.map(|(number, probe)| (number, send(number, probe)))));
    }
    let (mut arrived, deadline) = (vec![false; probes.len()], Instant::now() + patience(Duration::from_secs(3)));
    // The last round leaves time for any that should not arrive.
    let mut is_last = false;
    loop {
        thread::sleep(patience(Duration::from_millis(50)));
        for (position, _, socket) in servers.iter().filter(|(_, protocol, _)| *protocol == Protocol::Udp) {
            let mut number = [0; size_of::<usize>()];
            while net::recv(socket, &mut number, RecvFlags::empty()).is_ok() {
                arrived[usize::from_ne_bytes(number)] = probes[usize::from_ne_bytes(number)].server == *position;
            }
        }
        for (number, socket) in clients.iter().filter(|(number, _)| probes[*number].protocol != Protocol::Udp) {
            arrived[*number] |= is_connected(socket);
        }
        let wrong: Vec<_> =
            probes.iter().zip(&arrived).filter(|(probe, has)| probe.is_expected != **has).map(|it| it.0).collect();
        if is_last {
            return wrong;
        }
        is_last = wrong.iter().all(|probe| !probe.is_expected) || Instant::now() > deadline;
    }
}

fn is_connected(socket: &OwnedFd) -> bool {
    let mut polled = [rustix::event::PollFd::new(socket, rustix::event::PollFlags::OUT)];
    rustix::event::poll(&mut polled, Some(&Default::default())).expect("a socket can be polled");
    polled[0].revents() == rustix::event::PollFlags::OUT
}

fn open(protocol: Protocol, address: IpAddr) -> OwnedFd {
    let (kind, number) = match protocol {
        Protocol::Tcp => (SocketType::STREAM, ipproto::TCP),
        Protocol::Udp => (SocketType::DGRAM, ipproto::UDP),
        Protocol::Sctp => (SocketType::STREAM, ipproto::SCTP),
    };
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket =
        net::socket_with(family, kind, SocketFlags::NONBLOCK | SocketFlags::CLOEXEC, Some(number)).expect("a socket");
    sockopt::set_socket_linger(&socket, Some(Duration::ZERO)).expect("an option of every socket");
    socket
}

fn serve(protocol: Protocol, port: u16) -> OwnedFd {
    let socket = open(protocol, Ipv6Addr::UNSPECIFIED.into());
    sockopt::set_socket_reuseaddr(&socket, true).expect("an option of every socket");
    net::bind(&socket, &SocketAddr::new(Ipv6Addr::UNSPECIFIED.into(), port)).expect("the port is free");
    if protocol != Protocol::Udp {
        net::listen(&socket, 1024).expect("a stream socket");
    }
    socket
}

fn send(number: usize, probe: &Probe) -> OwnedFd {
    let socket = open(probe.protocol, probe.to.ip());
    // A failure shows as a probe that does not arrive.
    let _ = net::connect(&socket, &probe.to);
    if probe.protocol == Protocol::Udp {
        let _ = net::send(&socket, &number.to_ne_bytes(), SendFlags::empty());
    }
    socket
}
