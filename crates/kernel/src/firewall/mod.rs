//! Working out what the host's firewalls would do with a packet, without sending one or adding a rule to trace it.
//!
//! The rules of nftables and of legacy iptables are read, and run here. A test that this module does not know counts
//! as failed, and makes the outcome uncertain if its rule could have decided.

mod extensions;
mod legacy;
mod nftables;

use std::net::SocketAddr;

use crate::nft::HookPoint;
use crate::{IpFamily, LinkId, Netfilter, Protocol, Result};

/// No ruleset that the kernel has accepted nests deeper.
const MOST_JUMPS: usize = 64;

/// The first packet of a flow.
#[derive(Clone, Debug)]
pub struct Packet {
    /// TCP or UDP.
    pub protocol: Protocol,
    /// Where it is from.
    pub source: SocketAddr,
    /// Where it is going.
    pub destination: SocketAddr,
    /// The link by which it comes; `None` if the host sends it.
    pub input: Option<LinkId>,
    /// The link by which it leaves; `None` if it is for the host.
    pub output: Option<LinkId>,
    /// Whether connection tracking sees it.
    pub is_tracked: bool,
    /// Its mark.
    pub mark: u32,
}

/// What stops a packet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Obstacle {
    /// The table's family as `nft` names it; `None` for legacy iptables.
    pub family: Option<&'static str>,
    /// The table.
    pub table: String,
    /// The chain in which the packet enters the table.
    pub base_chain: String,
    /// The chain whose rule drops or rejects it; `None` if it is the policy of the base chain.
    pub chain: Option<String>,
    /// Whether every rule that could have accepted it first was understood.
    pub is_certain: bool,
}

impl Netfilter {
    /// What would stop the packet, at most once for each base chain. The calling thread must be in this namespace.
    pub fn obstacles(&self, packet: &Packet) -> Result<Vec<Obstacle>> {
        Ok([nftables::obstacles(self, packet)?, legacy::obstacles(packet)?].concat())
    }
}

impl Packet {
    fn family(&self) -> IpFamily {
        IpFamily::of(self.source.ip())
    }

    fn hooks(&self) -> &'static [HookPoint] {
        use HookPoint::{Forward, Input, Output, Postrouting, Prerouting};
        match (&self.input, &self.output) {
            (None, _) => &[Output, Postrouting],
            (_, None) => &[Prerouting, Input],
            _ => &[Prerouting, Forward, Postrouting],
        }
    }

    /// Its input and output link, as far as they are known at a hook.
    fn links(&self, hook: HookPoint) -> [Option<&LinkId>; 2] {
        [self.input.as_ref(), self.output.as_ref().filter(|_| hook != HookPoint::Prerouting)]
    }
}

/// A link's name as the kernel holds it.
fn padded_name(link: Option<&LinkId>) -> Vec<u8> {
    let mut name = link.map_or(Vec::new(), |link| link.name.clone().into_bytes());
    name.resize(libc::IFNAMSIZ, 0);
    name
}
