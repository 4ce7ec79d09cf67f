//! Traffic that never pauses, and the longest time for which any of it was lost.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use testkit::Netns;
use testkit::barrier::await_packets_in_flight;
use testkit::harness::patience;

use crate::upgrade::flows::{Route, Step};

/// Every datagram has it, so that a capture can tell which were sent in clear.
pub const MARKER: &[u8] = b"a pod's secret";
const PAUSE: Duration = Duration::from_millis(10);
/// Only a guard against a path that does not heal by itself. The figures in the manual are from an idle machine.
const LONGEST_GAP: Duration = Duration::from_secs(5);

/// Datagrams that are echoed, and never sent again.
struct Echoes {
    name: String,
    near: UdpSocket,
    far: UdpSocket,
    /// When each was sent, and whether it came back.
    rounds: Vec<(Instant, bool)>,
}

impl Echoes {
    fn send(&mut self) {
        let _ = self.near.send(&[&self.rounds.len().to_be_bytes(), MARKER].concat());
        self.rounds.push((Instant::now(), false));
    }

    fn pass_on(&mut self) {
        let mut bytes = [0; size_of::<usize>() + MARKER.len()];
        while let Ok((_, sender)) = self.far.recv_from(&mut bytes) {
            let _ = self.far.send_to(&bytes, sender);
        }
        while self.near.recv(&mut bytes).is_ok() {
            self.rounds[usize::from_be_bytes(*bytes.first_chunk().unwrap())].1 = true;
        }
    }

    fn longest_gap(&self) -> Duration {
        let losses = self.rounds.split(|(_, is_back)| *is_back).filter(|run| !run.is_empty());
        losses.map(|run| run[run.len() - 1].0 - run[0].0 + patience(PAUSE)).max().unwrap_or_default()
    }
}

#[derive(Default)]
pub struct Flows {
    echoes: Vec<Echoes>,
    connections: Vec<(String, Step)>,
}

impl Flows {
    /// Adds datagrams and one TCP connection in each family, to `called`, which leads to `own` in `server`.
    pub fn add(&mut self, name: &str, client: &Netns, to: (&[IpAddr], u16), (server, own): (&Netns, &[IpAddr])) {
        self.add_datagrams(name, client, to, (server, own));
        for (called, own) in to.0.iter().zip(own) {
            let (to, at) = (SocketAddr::new(*called, to.1), SocketAddr::new(*own, to.1));
            let route = Route { client: client.clone(), server: server.clone(), to, at };
            self.connections.push((format!("{name}, {called}"), route.one_connection()));
        }
    }

    pub fn add_datagrams(
        &mut self,
        name: &str,
        client: &Netns,
        (called, port): (&[IpAddr], u16),
        (server, own): (&Netns, &[IpAddr]),
    ) {
        for (called, own) in called.iter().zip(own) {
            let (to, at, name) =
                (SocketAddr::new(*called, port), SocketAddr::new(*own, port), format!("{name}, {called}"));
            let near = client.enter(|| UdpSocket::bind(if to.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })).unwrap();
            let far = server.enter(|| UdpSocket::bind(at)).unwrap();
            near.connect(to).unwrap();
            [&near, &far].iter().for_each(|socket| socket.set_nonblocking(true).unwrap());
            self.echoes.push(Echoes { name, near, far, rounds: Vec::new() });
        }
    }

    pub fn start(self) -> Meter {
        let (Self { mut echoes, mut connections }, is_over) = (self, Arc::new(AtomicBool::new(false)));
        let [udp_is_over, tcp_is_over] = [is_over.clone(), is_over.clone()];
        let udp = thread::spawn(move || {
            while !udp_is_over.load(Ordering::Relaxed) {
                echoes.iter_mut().for_each(Echoes::send);
                thread::sleep(patience(PAUSE));
                echoes.iter_mut().for_each(Echoes::pass_on);
            }
            for _ in 0..2 {
                // WireGuard's workers are beyond the barrier.
                thread::sleep(patience(10 * PAUSE));
                await_packets_in_flight();
                echoes.iter_mut().for_each(Echoes::pass_on);
            }
            echoes
        });
        let tcp = thread::spawn(move || {
            let mut broken = Vec::new();
            for number in (0..).take_while(|_| !tcp_is_over.load(Ordering::Relaxed)) {
                connections
                    .retain_mut(|(name, step)| step(number).map_err(|it| broken.push(format!("{name}: {it}"))).is_ok());
                thread::sleep(5 * patience(PAUSE));
            }
            broken
        });
        Meter { is_over, udp, tcp }
    }
}

pub struct Meter {
    is_over: Arc<AtomicBool>,
    udp: JoinHandle<Vec<Echoes>>,
    tcp: JoinHandle<Vec<String>>,
}

impl Meter {
    /// For traffic that was meant to be cut.
    pub fn stop(self) {
        self.is_over.store(true, Ordering::Relaxed);
        drop((self.udp.join().unwrap(), self.tcp.join().unwrap()));
    }

    /// Prints and returns how many round trips were lost, and fails if a connection broke.
    #[track_caller]
    pub fn finish(self, title: &str) -> usize {
        self.is_over.store(true, Ordering::Relaxed);
        let (echoes, broken) = (self.udp.join().unwrap(), self.tcp.join().unwrap());
        let rounds = || echoes.iter().flat_map(|it| &it.rounds);
        let (lost, sent) = (rounds().filter(|(_, is_back)| !is_back).count(), rounds().count());
        let worst = echoes.iter().max_by_key(|it| it.longest_gap()).unwrap();
        let gap = format!("the longest gap was {} ms ({})", worst.longest_gap().as_millis(), worst.name);
        println!("{title}: {} flows lost {lost} of {sent} round trips; {gap}", echoes.len());
        assert!(broken.is_empty(), "{title}: connections broke: {broken:#?}");
        assert!(worst.longest_gap() < patience(LONGEST_GAP), "{title}: {gap}");
        lost
    }
}
