//! Pings that a program at the far end can answer too, and whose answers are seen before any filter.
//!
//! Forwarded packets meet neither node's input chain. An ordinary ping meets both, and so its loss proves nothing.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::sockopt::{self, Ipv4PathMtuDiscovery, Ipv6PathMtuDiscovery};
use rustix::net::{self, AddressFamily, SendFlags, SocketFlags, SocketType, ipproto};

use crate::error::{Attempt, Result};
use crate::family::{address_from, octets};
use crate::packet::{self, checksum};
use crate::wire::{header_bytes, open_tap};
use crate::{IpFamily, LinkId, Mac, Protocol};

const MARKER: [u8; 4] = *b"pw?2";
const ICMP_HEADER_BYTES: usize = 8;
/// Room for a step of the search for the MTU, from each of 16 peers in both families at once.
const TAP_BYTES: usize = 2 << 20;
const SYN: u8 = 0x02;
const HOP_LIMIT: u8 = 64;
const DONT_FRAGMENT: u8 = 0x40;

/// An echo request or reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ping {
    /// The address that it claims to be from.
    pub source: IpAddr,
    /// The address that it is for.
    pub destination: IpAddr,
    /// Whether it is a reply.
    pub is_reply: bool,
    /// Its size with the IP header. It is at least what its content takes.
    pub size: u16,
    /// What a reply repeats.
    pub token: u64,
    /// Free for a program to use. A kernel's reply repeats it.
    pub note: u8,
}

/// Sees the pings that arrive on a link. Its descriptor is readable when there is one.
#[derive(Debug)]
pub struct PingTap {
    tap: OwnedFd,
    link: LinkId,
}

impl Ping {
    /// The reply to it.
    pub fn reply(self, note: u8) -> Self {
        Self { source: self.destination, destination: self.source, is_reply: true, note, ..self }
    }

    /// Sends it by the host's routes, and through its output chain.
    pub fn send(&self) -> Result<()> {
        self.send_packet(&self.encode())
    }

    /// The same as the first packet of TCP, or else of UDP. Only a program replies to that, and with a ping.
    pub fn send_to_port(&self, protocol: Protocol, port: u16) -> Result<()> {
        self.send_packet(&self.encode_for_port(protocol, port))
    }

    fn send_packet(&self, packet: &[u8]) -> Result<()> {
        let domain = IpFamily::of(self.destination).pick(AddressFamily::INET, AddressFamily::INET6);
        let send = || {
            let socket = net::socket_with(domain, SocketType::RAW, SocketFlags::CLOEXEC, Some(ipproto::RAW))?;
            // What the kernel believes of the path does not hold back forwarded packets either.
            match IpFamily::of(self.destination) {
                IpFamily::V4 => sockopt::set_ip_mtu_discover(&socket, Ipv4PathMtuDiscovery::PROBE)?,
                IpFamily::V6 => sockopt::set_ipv6_mtu_discover(&socket, Ipv6PathMtuDiscovery::PROBE)?,
            }
            // Routing rules go by the socket's address. A host that lacks this one has no rule about it.
            let _ = net::bind(&socket, &SocketAddr::new(self.source, 0));
            net::sendto(socket, packet, SendFlags::DONTWAIT, &SocketAddr::new(self.destination, 0))
        };
        send().map(drop).doing(|| format!("ping {}", self.destination))
    }

    /// Sends it as a datagram, whose checksum is left to the network card as a pod's is. No kernel replies to that.
    pub fn send_as_udp(&self, port: u16) -> Result<()> {
        let sent = UdpSocket::bind((self.source, 0)).and_then(|it| it.send_to(&self.body(), (self.destination, port)));
        sent.map(drop).map_err(|cause| crate::Error::new(format!("send to {}", self.destination), cause))
    }

    fn body(&self) -> Vec<u8> {
        [&MARKER[..], &self.token.to_be_bytes(), &[self.note, 0]].concat()
    }

    fn encode(&self) -> Vec<u8> {
        let family = IpFamily::of(self.source);
        let kind = if self.is_reply { family.pick(0, 129) } else { family.pick(8, 128) };
        // Address translation tells pings apart by their identifier.
        let mut icmp = [&[kind, 0, 0, 0], &self.token.to_be_bytes()[..4], &self.body()].concat();
        icmp.resize(usize::from(self.size).saturating_sub(header_bytes(family)).max(icmp.len()), 0);
        self.wrap(family.pick(1, 58), icmp, 2)
    }

    fn encode_for_port(&self, protocol: Protocol, port: u16) -> Vec<u8> {
        let (token, port) = (self.token.to_be_bytes(), port.to_be_bytes());
        if protocol == Protocol::Tcp {
            // Some firewalls drop a SYN with data, so the token is the source port, sequence number and window.
            let tcp = [&token[6..], &port, &token[2..6], &MARKER, &[0x50, SYN], &token[..2], &[0; 4]].concat();
            return self.wrap(Protocol::Tcp as u8, tcp, 16);
        }
        let body = self.body();
        self.wrap(Protocol::Udp as u8, [&token[6..], &port, &[0, 8 + body.len() as u8, 0, 0], &body].concat(), 6)
    }

    /// Fills in the checksum at `sum_at`, and adds the IP header.
    fn wrap(&self, protocol: u8, mut payload: Vec<u8>, sum_at: usize) -> Vec<u8> {
        let (family, addresses) = (IpFamily::of(self.source), [octets(self.source), octets(self.destination)].concat());
        let [high, low] = (payload.len() as u16).to_be_bytes();
        let pseudo_header =
            if protocol == 1 { Vec::new() } else { [&addresses[..], &[high, low, 0, protocol]].concat() };
        let sum = checksum(&[&pseudo_header[..], &payload].concat());
        payload[sum_at..sum_at + 2].copy_from_slice(&sum.to_be_bytes());
        if family == IpFamily::V6 {
            return [&[0x60, 0, 0, 0, high, low, protocol, HOP_LIMIT][..], &addresses, &payload].concat();
        }
        let [high, low] = ((payload.len() + header_bytes(family)) as u16).to_be_bytes();
        let start = [0x45, 0, high, low, 0, 0, DONT_FRAGMENT, 0, HOP_LIMIT, protocol, 0, 0];
        let mut header = [&start[..], &addresses].concat();
        let sum = checksum(&header);
        header[10..12].copy_from_slice(&sum.to_be_bytes());
        [header, payload].concat()
    }

    pub(crate) fn decode(packet: &[u8]) -> Option<Self> {
        let length = |at: usize| Some(u16::from_be_bytes(*packet.get(at..)?.first_chunk()?));
        let (family, addresses, protocol, size) = match packet.first()? >> 4 {
            4 => (IpFamily::V4, packet.get(12..20)?, packet[9], length(2)?),
            6 => (IpFamily::V6, packet.get(8..40)?, packet[6], length(4)?.checked_add(40)?),
            _ => return None,
        };
        let (source, destination) = addresses.split_at(addresses.len() / 2);
        let (header, body) = packet.get(header_bytes(family)..)?.split_first_chunk::<ICMP_HEADER_BYTES>()?;
        let rest = body.strip_prefix(&MARKER)?;
        let (token, note) = if protocol == Protocol::Tcp as u8 {
            ([rest.get(2..4)?, &header[4..], &header[..2]].concat().try_into().ok()?, 0)
        } else {
            (*rest.first_chunk()?, *rest.get(8)?)
        };
        Some(Self {
            source: address_from(source)?,
            destination: address_from(destination)?,
            is_reply: (protocol, header[0]) == family.pick((1, 0), (58, 129)),
            size,
            token: u64::from_be_bytes(token),
            note,
        })
    }
}

impl PingTap {
    /// Listens on a link. The kernel sorts out other packets in a few instructions, and copies none.
    pub fn open(link: &LinkId) -> Result<Self> {
        let tap = open_tap(link.index, MARKER).and_then(|tap| rustix::io::ioctl_fionbio(&tap, true).map(|()| tap));
        let tap = tap.doing(|| format!("listen for pings on link {link}"))?;
        // Without the right to this, a burst only loses more.
        let _ = sockopt::set_socket_recv_buffer_size_force(&tap, TAP_BYTES);
        Ok(Self { tap, link: link.clone() })
    }

    /// The link that it listens on.
    pub fn link(&self) -> &LinkId {
        &self.link
    }

    /// The next ping that has arrived, and the neighbour that handed it over. It does not wait for one.
    pub fn receive(&self) -> Result<Option<(Ping, Mac)>> {
        let mut packet = [0; 128];
        loop {
            match packet::receive(&self.tap, &mut packet) {
                Ok((length, from)) => match Ping::decode(&packet[..length]) {
                    Some(ping) => return Ok(Some((ping, from))),
                    None => continue,
                },
                Err(Errno::AGAIN) => return Ok(None),
                // The link has been down. The socket resumes when it comes up.
                Err(Errno::NETDOWN | Errno::INTR) => {}
                Err(errno) => return Err(errno).doing(|| "receive a ping".into()),
            }
        }
    }

    /// Returns when one of these has a ping, or after `limit`.
    pub fn wait(taps: &[Self], limit: Duration) {
        let mut fds = Vec::from_iter(taps.iter().map(|it| PollFd::new(&it.tap, PollFlags::IN)));
        let _ = poll(&mut fds, Timespec::try_from(limit).ok().as_ref());
    }

    /// Hands a ping to a neighbour, past the host's routes and filters.
    pub fn send(&self, ping: &Ping, neighbour: Mac) -> Result<()> {
        let sent = packet::send(&self.tap, self.link.index, neighbour, &ping.encode());
        sent.doing(|| format!("send a ping on link {}", self.link))
    }
}

impl AsFd for PingTap {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.tap.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ping_reads_back_and_a_part_of_one_does_not() {
        for (source, destination) in [("10.0.0.0", "10.0.1.0"), ("fd00::", "fd00:0:0:1::")] {
            let [source, destination] = [source, destination].map(|address| address.parse().unwrap());
            let request = Ping { source, destination, is_reply: false, size: 1401, token: 7, note: 0 };
            for ping in [request, request.reply(1)] {
                assert_eq!((ping.encode().len(), Ping::decode(&ping.encode())), (1401, Some(ping)));
                assert!((0..40).all(|length| Ping::decode(&ping.encode()[..length]).is_none()));
            }
            let request = Ping { token: 0x0102_0304_0506_0708, ..request };
            for protocol in [Protocol::Tcp, Protocol::Udp] {
                let decoded = Ping::decode(&request.encode_for_port(protocol, 80)).unwrap();
                assert_eq!(Ping { size: request.size, ..decoded }, request);
            }
        }
    }
}
