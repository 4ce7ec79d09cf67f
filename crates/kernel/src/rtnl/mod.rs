//! The routing socket: links, addresses, routes and queues.

pub mod address;
pub mod bridge;
pub mod link;
pub mod route;
pub mod settings;
pub mod tc;

use crate::error::{Attempt, Result};
use crate::netlink::Socket;

/// A connection to the links, addresses, routes and queues of one network namespace.
#[derive(Debug)]
pub struct Rtnl(Socket);

impl Rtnl {
    /// Connects to the calling thread's namespace.
    pub fn open() -> Result<Self> {
        // Strict checking is what makes the kernel filter a dump, instead of sending every link's objects.
        let socket = Socket::open(None).and_then(|socket| socket.enable(libc::NETLINK_GET_STRICT_CHK).map(|()| socket));
        socket.map(Self).doing(|| "open a routing socket".into())
    }
}
