//! Hearing of each flow that the kernel starts to track. It tells of none while nobody listens.

use crate::error::{Attempt, Result};
use crate::family::Numbered;
use crate::netlink::Socket;
use crate::{Flow, IpFamily};

/// A subscription to the flows whose first packet has passed all of this host's rules.
#[derive(Debug)]
pub struct NewFlows(Socket);

impl NewFlows {
    /// Subscribes in the calling thread's namespace.
    pub fn open() -> Result<Self> {
        let socket = Socket::subscribe(Some(rustix::net::netlink::NETFILTER), &[libc::NFNLGRP_CONNTRACK_NEW as u32]);
        Ok(Self(socket.doing(|| "subscribe to new flows (module nf_conntrack_netlink)".into())?))
    }

    /// Shows `visit` those that are waiting, and returns whether none was lost.
    pub fn drain(&self, mut visit: impl FnMut(&Flow)) -> Result<bool> {
        let is_whole = self.0.drain(|_, message| {
            let family = message.u8_at(0).and_then(IpFamily::from_number);
            family.and_then(|family| Flow::parse(message, family)).iter().for_each(&mut visit);
        });
        is_whole.doing(|| "read the new flows".into())
    }
}
