//! Calling an address as any program on the host would, to see what becomes of that.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SendFlags, SocketFlags, SocketType, sockopt};

use crate::error::{Attempt, Result};
use crate::{IpFamily, Netfilter, Protocol};

/// What a call has met.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Knock {
    /// A connection was made, or a datagram came back.
    Answered,
    /// The far end, or a rule, says that nothing listens.
    Refused,
    /// There is no route, or a rule forbids it.
    Unreachable,
    /// Nothing came back.
    Silent,
}

impl Knock {
    /// Opens a connection of TCP, and closes it.
    pub fn tcp(to: SocketAddr, timeout: Duration) -> Self {
        Self::of(TcpStream::connect_timeout(&to, timeout).map(drop))
    }

    /// Sends a datagram, and sends it again after half the time.
    pub fn udp(to: SocketAddr, payload: &[u8], timeout: Duration) -> Self {
        let call = || {
            let socket = UdpSocket::bind((IpFamily::of(to.ip()).everything().addr(), 0))?;
            socket.connect(to)?;
            socket.set_read_timeout(Some(timeout / 2))?;
            let attempt = || socket.send(payload).and_then(|_| socket.recv(&mut [0])).map(drop);
            attempt().or_else(|error| if error.kind() == ErrorKind::WouldBlock { attempt() } else { Err(error) })
        };
        Self::of(call())
    }

    fn of(outcome: io::Result<()>) -> Self {
        match outcome.map_err(|error| error.kind()) {
            Ok(()) => Self::Answered,
            Err(ErrorKind::ConnectionRefused) => Self::Refused,
            Err(ErrorKind::WouldBlock | ErrorKind::TimedOut) => Self::Silent,
            Err(_) => Self::Unreachable,
        }
    }
}

impl Netfilter {
    /// Where the rules send a call of TCP, or else of UDP, to this address. `None` if the call does not leave.
    ///
    /// One empty packet is sent, which goes no further than the next machine or a pod of this node.
    pub fn translation(&self, protocol: Protocol, to: SocketAddr) -> Result<Option<SocketAddr>> {
        let (family, is_tcp) = (IpFamily::of(to.ip()), protocol == Protocol::Tcp);
        let call = || {
            let kind = if is_tcp { SocketType::STREAM } else { SocketType::DGRAM };
            let domain = family.pick(AddressFamily::INET, AddressFamily::INET6);
            let socket = net::socket_with(domain, kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?;
            match family {
                IpFamily::V4 => sockopt::set_ip_ttl(&socket, 1)?,
                IpFamily::V6 => sockopt::set_ipv6_unicast_hops(&socket, Some(1))?,
            }
            // Whatever keeps the packet from leaving shows in that there is no flow.
            if net::connect(&socket, &to).is_ok() && !is_tcp {
                let _ = net::send(&socket, &[], SendFlags::empty());
            }
            Ok::<_, Errno>((SocketAddr::try_from(net::getsockname(&socket)?)?, socket))
        };
        let (from, _socket) = call().doing(|| format!("call {to}"))?;
        Ok(self.flow(protocol, from, to)?.map(|flow| flow.server))
    }
}
