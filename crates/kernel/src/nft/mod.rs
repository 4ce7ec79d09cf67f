//! Typed nftables.
//!
//! Describe [`Chain`]s and [`Set`]s, and have a [`TableSync`] keep a table so. Where a table has several writers, gather
//! changes in a [`Transaction`] instead. Everything prints as the text that `nft -f` would take, but text is
//! never what reaches the kernel, so no name or comment can be mistaken for syntax.

mod diff;
mod expression;
mod notes;
mod query;
mod rule;
mod set;
mod stored;
mod subnets;
mod subscription;
mod sync;
mod timeouts;
mod transaction;
pub(crate) mod wire;

use std::fmt;

pub use diff::{Delta, Deltas, Diff, Layout, Listing, Wanted};
#[cfg(feature = "fuzz")]
pub(crate) use query::fuzz_sets;
pub use query::{ForwardChain, StoredRule};
pub use rule::{Chain, ChainKind, Field, Hook, HookPoint, Rule, State, Statement, Test, Verdict};
pub use set::{Element, Mapped, Set, SetKind, Type, Value};
pub use stored::{StoredChain, StoredTable};
pub(crate) use subscription::Subscription;
pub use sync::TableSync;
pub use transaction::Transaction;

use crate::IpFamily;
use crate::family::Numbered;

/// The packets that a table sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// IPv4 and IPv6.
    Inet,
    /// One of the two.
    Ip(IpFamily),
    /// Frames that cross a bridge.
    Bridge,
}

impl Family {
    fn number(self) -> u8 {
        match self {
            Self::Inet => libc::NFPROTO_INET as u8,
            Self::Ip(family) => family.number(),
            Self::Bridge => libc::NFPROTO_BRIDGE as u8,
        }
    }
}

/// A table, which holds chains and sets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Table {
    /// The packets that it sees.
    pub family: Family,
    /// Its name.
    pub name: &'static str,
}

impl Table {
    /// A request about something in this table. Every kind of message names its table in attribute 1.
    fn request(self, kind: u8, flags: u16) -> crate::netlink::Message {
        let mut request = crate::netfilter::request(wire::SUBSYSTEM, kind, flags, self.family.number());
        request.text(1, self.name);
        request
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let family = match self.family {
            Family::Inet => "inet",
            Family::Ip(family) => family.pick("ip", "ip6"),
            Family::Bridge => "bridge",
        };
        write!(f, "{family} {}", self.name)
    }
}

/// Prints a slice with a separator between its items.
struct Joined<'a, T>(&'a [T], &'static str);

impl<T: fmt::Display> fmt::Display for Joined<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (position, item) in self.0.iter().enumerate() {
            write!(f, "{}{item}", if position == 0 { "" } else { self.1 })?;
        }
        Ok(())
    }
}
