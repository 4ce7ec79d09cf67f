//! What the host knows of the machines on its links.

use std::net::IpAddr;

use libc::{NDA_DST, RTM_GETNEIGH};

use super::Rtnl;
use super::link::LinkId;
use crate::IpFamily;
use crate::error::{Attempt, Result};
use crate::netlink::Message;

impl Rtnl {
    /// Whether the host has heard from `address` on `link`, or asked for it, and not yet forgotten.
    pub fn remembers_neighbour(&self, link: &LinkId, address: IpAddr) -> Result<bool> {
        let mut request = Message::new(RTM_GETNEIGH, 0, &ndmsg(IpFamily::of(address).number(), link));
        request.address(NDA_DST, address);
        let entry = self.0.get(request, |_| Some(())).or_missing();
        entry.map(|entry| entry.is_some()).doing(|| format!("look up neighbour {address} on link {link}"))
    }
}

fn ndmsg(family: u8, link: &LinkId) -> Vec<u8> {
    [[family, 0, 0, 0], link.index.to_ne_bytes(), [0; 4]].concat()
}
