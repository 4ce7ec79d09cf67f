//! The routing socket: links, addresses, routes and queues.

pub mod address;
pub mod bpf_filter;
pub mod bridge;
pub mod link;
pub mod local_table;
pub mod main_rule;
pub mod main_table;
pub mod mark_rule;
pub mod neighbour;
pub mod new_link;
pub mod route;
pub mod settings;
pub mod source_rule;
pub mod tc;
pub mod vxlan;

use std::os::fd::AsFd;

use crate::Namespace;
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

    /// The namespace that this is connected to. Unlike [`Namespace::current`], it needs no look-up in `/proc`.
    pub fn namespace(&self) -> Result<Namespace> {
        Namespace::of_socket(self.0.as_fd())
    }
}
