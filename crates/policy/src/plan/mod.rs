//! What one node's packet filter must hold.
//!
//! Each isolated pod has, for each direction, a [`Profile`]: steps that test the first packet of a connection against
//! sets of addresses. Profiles and sets are named by a digest of what they mean. Replicas therefore share a profile,
//! policies share sets, a restart finds the same names, and no user's text reaches the kernel. A pod that comes or goes
//! elsewhere changes only the members of sets.

mod compiler;
mod group;
mod profile;
#[cfg(test)]
mod tests;

use std::fmt;
use std::hash::{Hash, Hasher};
use std::net::IpAddr;

use ipnet::IpNet;
use sha2::{Digest as _, Sha256};

pub use compiler::{Attachment, Changes, Compiler, PodRef};
pub use profile::{Profile, Step, Test};

/// A name that follows from a meaning. It is long enough that nobody can craft two meanings with one name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Digest([u8; 16]);

impl Digest {
    fn of(meaning: &impl Hash) -> Self {
        struct Feed(Sha256);
        impl Hasher for Feed {
            fn write(&mut self, bytes: &[u8]) {
                self.0.update(bytes);
            }

            fn finish(&self) -> u64 {
                unreachable!("values only write to a hasher")
            }
        }
        let mut feed = Feed(Sha256::new());
        meaning.hash(&mut feed);
        let whole = feed.0.finalize();
        Self(std::array::from_fn(|position| whole[position]))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", u128::from_be_bytes(self.0))
    }
}

/// An address family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[allow(missing_docs, reason = "they need no introduction")]
pub enum Family {
    V4,
    V6,
}

impl Family {
    fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }
}

/// Which set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SetId {
    /// What it stands for.
    pub digest: Digest,
    /// The family of its members.
    pub family: Family,
    /// Their kind.
    pub shape: Shape,
}

/// The kind of [`Member`] that a set has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[allow(missing_docs, reason = "each is the member of that name")]
pub enum Shape {
    Address,
    Socket,
    Subnet,
}

/// One element of a set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Member {
    /// A pod's address.
    Address(IpAddr),
    /// A pod's address, and the number that the pod gives to a named port.
    Socket(IpAddr, u16),
    /// A subnet that overlaps no other in the set.
    Subnet(IpNet),
}
