//! Packets written byte by byte, and captures of what arrives.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, eth, ipproto};
use testkit::Netns;

pub const TCP: u8 = 6;
pub const UDP: u8 = 17;

#[derive(Clone, Debug)]
pub struct Packet {
    pub from: SocketAddr,
    pub to: SocketAddr,
    /// The flags, sequence number and acknowledgement, unless it is of UDP.
    pub tcp: Option<(u8, u32, u32)>,
    pub hops: u8,
    /// DSCP and ECN.
    pub class: u8,
    pub id: u16,
    pub may_fragment: bool,
    pub has_checksum: bool,
    pub data: Vec<u8>,
}

impl Packet {
    pub fn datagram(from: SocketAddr, to: SocketAddr, data: &[u8]) -> Self {
        Self {
            from,
            to,
            tcp: None,
            hops: 64,
            class: 0,
            id: 1,
            may_fragment: false,
            has_checksum: true,
            data: data.into(),
        }
    }

    pub fn bytes(&self) -> Vec<u8> {
        let ports = [self.from.port().to_be_bytes(), self.to.port().to_be_bytes()].concat();
        let (protocol, checksum_at, header) = match self.tcp {
            Some((flags, sequence, ack)) => {
                (TCP, 16, [sequence.to_be_bytes(), ack.to_be_bytes(), [0x50, flags, 0xff, 0xff], [0; 4]].concat())
            }
            None => (UDP, 6, [(8 + self.data.len() as u16).to_be_bytes(), [0; 2]].concat()),
        };
        let mut transport = [ports, header, self.data.clone()].concat();
        let addresses = [octets(self.from.ip()), octets(self.to.ip())].concat();
        if self.has_checksum {
            let checksum = Some(!transport_sum(&addresses, protocol, &transport)).filter(|it| *it != 0);
            transport[checksum_at..][..2].copy_from_slice(&checksum.unwrap_or(0xffff).to_be_bytes());
        }
        let [length, id] =
            [transport.len() as u16 + if self.to.is_ipv4() { 20 } else { 0 }, self.id].map(u16::to_be_bytes);
        if self.to.is_ipv6() {
            let start = [[0x60 | self.class >> 4, self.class << 4], [0, 0], length, [protocol, self.hops]].concat();
            return [start, addresses, transport].concat();
        }
        let flags = [if self.may_fragment { 0 } else { 0x40 }, 0];
        let mut ip =
            [[[0x45, self.class], length, id, flags, [self.hops, protocol], [0; 2]].concat(), addresses].concat();
        let checksum = !sum(&ip);
        ip[10..12].copy_from_slice(&checksum.to_be_bytes());
        [ip, transport].concat()
    }
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

fn sum(bytes: &[u8]) -> u16 {
    let words = bytes.chunks(2).map(|word| u32::from(word[0]) << 8 | u32::from(*word.get(1).unwrap_or(&0)));
    words.fold(0, |sum, word| (sum + word) % 0x1_0000 + (sum + word) / 0x1_0000) as u16
}

fn transport_sum(addresses: &[u8], protocol: u8, transport: &[u8]) -> u16 {
    sum(&[addresses, &[0, protocol], &(transport.len() as u16).to_be_bytes(), transport].concat())
}

/// What a pod would make of a packet: all of one of TCP or UDP with right checksums, or the gist of an error.
pub fn meaning(packet: &[u8]) -> Option<Vec<u8>> {
    let is_ipv4 = packet[0] >> 4 == 4;
    let (protocol, addresses, rest) =
        if is_ipv4 { (packet[9], &packet[12..20], &packet[20..]) } else { (packet[6], &packet[8..40], &packet[40..]) };
    match protocol {
        // Too big, or out of hops: the type, the code, the MTU, and the ports that are quoted.
        1 if matches!(rest[..2], [3, 4] | [11, _]) => Some([&rest[..2], &rest[4..8], &rest[28..32]].concat()),
        58 if matches!(rest[0], 2 | 3) => Some([&rest[..2], &rest[4..8], &rest[48..52]].concat()),
        TCP | UDP if !is_ipv4 || sum(&packet[..20]) == 0xffff => {
            let is_unchecked =
                is_ipv4 && (packet[6] & 0x3f != 0 || packet[7] != 0 || protocol == UDP && rest[6..8] == [0; 2]);
            (is_unchecked || transport_sum(addresses, protocol, rest) == 0xffff).then(|| packet.into())
        }
        _ => None,
    }
}

/// Sends whole IP packets from a namespace, and sees all that arrive there.
pub struct Tap {
    senders: [OwnedFd; 2],
    capture: OwnedFd,
}

impl Tap {
    pub fn open(netns: &Netns) -> Self {
        let open =
            |family, kind, protocol| net::socket_with(family, kind, SocketFlags::CLOEXEC, Some(protocol)).unwrap();
        netns.enter(|| {
            let senders = [AddressFamily::INET, AddressFamily::INET6].map(|it| open(it, SocketType::RAW, ipproto::RAW));
            Self { senders, capture: open(AddressFamily::PACKET, SocketType::DGRAM, eth::ALL) }
        })
    }

    pub fn send(&self, to: IpAddr, bytes: &[u8]) {
        net::sendto(&self.senders[usize::from(to.is_ipv6())], bytes, SendFlags::empty(), &SocketAddr::new(to, 0))
            .unwrap();
    }

    /// The IP packets that it has sent and received since the last call.
    pub fn take(&self) -> Vec<Vec<u8>> {
        let mut buffer = [0; 2048];
        let next =
            || net::recv(&self.capture, &mut buffer, RecvFlags::DONTWAIT).ok().map(|(size, _)| buffer[..size].to_vec());
        std::iter::from_fn(next).filter(|packet| matches!(packet[0] >> 4, 4 | 6)).collect()
    }
}
