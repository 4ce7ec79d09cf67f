//! Datagrams that pass by the routing tables, to find out what a network really carries.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, ipproto};

use crate::error::{Attempt, Result, last_errno};
use crate::family::{address_from, octets};
use crate::{IpFamily, LinkId, Protocol};

/// How a probe's payload starts.
const MARKER: [u8; 4] = *b"pw?1";
/// The discard port, at both ends.
const PORT: u16 = 9;
const UDP_HEADER_BYTES: usize = 8;
const HOP_LIMIT: u8 = 64;
const PACKET_IGNORE_OUTGOING: libc::c_int = 23;

/// A small UDP datagram, between two addresses of one family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Probe {
    /// The address that it claims to be from.
    pub source: IpAddr,
    /// The address that it is for.
    pub destination: IpAddr,
    /// What it says.
    pub body: [u8; 12],
}

/// Sends probes to a chosen neighbour, and sees those that arrive on a link before any filter or route does.
///
/// Its descriptor is readable when one has arrived.
#[derive(Debug)]
pub struct Wire {
    tap: OwnedFd,
}

impl Wire {
    /// Listens on a link. The kernel sorts out other packets in a few instructions, and copies none.
    pub fn open(link: &LinkId) -> Result<Self> {
        open_tap(link.index).map(|tap| Self { tap }).doing(|| format!("listen for probes on link {link}"))
    }

    /// Hands a probe to `neighbour`, whatever its destination is.
    pub fn send(&self, probe: &Probe, neighbour: IpAddr) -> Result<()> {
        // A raw socket routes by the address that it is given, and not by the one in the header.
        let domain = IpFamily::of(neighbour).pick(AddressFamily::INET, AddressFamily::INET6);
        let sent =
            net::socket_with(domain, SocketType::RAW, SocketFlags::CLOEXEC, Some(ipproto::RAW)).and_then(|socket| {
                net::sendto(socket, &probe.encode(), SendFlags::DONTWAIT, &SocketAddr::new(neighbour, 0))
            });
        sent.map(drop).doing(|| format!("send a probe to {neighbour}"))
    }

    /// The next probe that has arrived, without waiting for one.
    pub fn receive(&self) -> Result<Option<Probe>> {
        let mut packet = [0; 128];
        loop {
            match net::recv(&self.tap, &mut packet, RecvFlags::DONTWAIT) {
                Ok((length, _)) => match Probe::decode(&packet[..length]) {
                    Some(probe) => return Ok(Some(probe)),
                    None => continue,
                },
                Err(Errno::AGAIN) => return Ok(None),
                // The link has been down. The socket resumes when it comes up.
                Err(Errno::NETDOWN | Errno::INTR) => {}
                Err(errno) => return Err(errno).doing(|| "receive a probe".into()),
            }
        }
    }
}

impl AsFd for Wire {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.tap.as_fd()
    }
}

fn header_bytes(family: IpFamily) -> usize {
    family.pick(20, 40)
}

impl Probe {
    fn encode(&self) -> Vec<u8> {
        let addresses = [octets(self.source), octets(self.destination)].concat();
        let length = (UDP_HEADER_BYTES + MARKER.len() + self.body.len()) as u8;
        let udp = Protocol::Udp as u8;
        let mut datagram =
            [&PORT.to_be_bytes(), &PORT.to_be_bytes(), &[0, length, 0, 0][..], &MARKER, &self.body].concat();
        let sum = checksum(&[&addresses[..], &[0, udp, 0, length], &datagram].concat());
        datagram[6..8].copy_from_slice(&sum.to_be_bytes());
        // The kernel fills in IPv4's length and checksum.
        let (ipv4, ipv6) =
            ([0x45, 0, 0, 0, 0, 0, 0, 0, HOP_LIMIT, udp, 0, 0], [0x60, 0, 0, 0, 0, length, udp, HOP_LIMIT]);
        [IpFamily::of(self.source).pick(&ipv4[..], &ipv6), &addresses, &datagram].concat()
    }

    fn decode(packet: &[u8]) -> Option<Self> {
        let (family, addresses) = match packet.first()? >> 4 {
            4 => (IpFamily::V4, packet.get(12..20)?),
            6 => (IpFamily::V6, packet.get(8..40)?),
            _ => return None,
        };
        let (source, destination) = addresses.split_at(addresses.len() / 2);
        let body = packet.get(header_bytes(family) + UDP_HEADER_BYTES..)?.strip_prefix(&MARKER)?.first_chunk()?;
        Some(Self { source: address_from(source)?, destination: address_from(destination)?, body: *body })
    }
}

/// The Internet's checksum of an even number of bytes.
pub(crate) fn checksum(bytes: &[u8]) -> u16 {
    let sum: u32 = bytes.as_chunks().0.iter().map(|word| u32::from(u16::from_be_bytes(*word))).sum();
    0xffff - (sum % 0xffff) as u16
}

fn open_tap(link: u32) -> Result<OwnedFd, Errno> {
    let step = |code: u32, k: usize, jt, jf| libc::sock_filter { code: code as u16, jt, jf, k: k as u32 };
    let load = |offset| step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset, 0, 0);
    let skip = |value, if_equal, if_not| step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, value, if_equal, if_not);
    let keep = |bytes| step(libc::BPF_RET | libc::BPF_K, bytes, 0, 0);
    let marker = u32::from_be_bytes(MARKER) as usize;
    let mut filter = [
        // A promiscuous link also sees what is meant for others.
        load((libc::SKF_AD_OFF + libc::SKF_AD_PKTTYPE).cast_unsigned() as usize),
        skip(libc::PACKET_HOST.into(), 0, 5),
        load(header_bytes(IpFamily::V4) + UDP_HEADER_BYTES),
        skip(marker, 2, 0),
        load(header_bytes(IpFamily::V6) + UDP_HEADER_BYTES),
        skip(marker, 0, 1),
        keep(128),
        keep(0),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };

    // With no protocol it receives nothing until it is bound, by when the filter is in place.
    let tap = net::socket_with(AddressFamily::PACKET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    // A tap on all protocols runs ahead of IP. One on IP alone would make the kernel copy each packet.
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: (libc::ETH_P_ALL as u16).to_be(),
        sll_ifindex: link.cast_signed(),
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    let (fd, on) = (tap.as_raw_fd(), 1 as libc::c_int);
    // SAFETY: each pointer comes with the size of what it points at, and all of that outlives the calls.
    let is_ready = unsafe {
        libc::setsockopt(fd, libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, (&raw const program).cast(), size(&program)) == 0
            && libc::setsockopt(fd, libc::SOL_PACKET, PACKET_IGNORE_OUTGOING, (&raw const on).cast(), size(&on)) == 0
            && libc::bind(fd, (&raw const address).cast(), size(&address)) == 0
    };
    if is_ready { Ok(tap) } else { Err(last_errno()) }
}

fn size<T>(value: &T) -> libc::socklen_t {
    size_of_val(value) as libc::socklen_t
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_probe_reads_back_and_a_part_of_one_does_not() {
        for (source, destination) in [("10.0.0.0", "10.0.1.0"), ("fd00::", "fd00:0:0:1::")] {
            let probe =
                Probe { source: source.parse().unwrap(), destination: destination.parse().unwrap(), body: [7; 12] };
            let packet = probe.encode();
            assert_eq!(Probe::decode(&packet), Some(probe));
            assert!((0..packet.len()).all(|length| Probe::decode(&packet[..length]).is_none()));
        }
    }
}
