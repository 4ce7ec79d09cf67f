//! Keeping the Nodes and a cloud in step.
//!
//! The [`machine`] is pure: it is told of Nodes and of what calls came to, and answers with more calls. Each step
//! follows from a Node and its instance as they are, so it goes on rightly after a crash at any point.

mod aliases;
mod instances;
mod machine;
mod node;
mod routes;
mod term;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use cloud::Cloud;

use crate::settings::{CLUSTER_CIDR, FlagError, Ranges};
pub(crate) use term::Term;

/// What is kept in step, and which side leads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// `IPAMFromCluster`: we allocate each range, and make it an alias of the instance.
    FromCluster,
    /// `IPAMFromCloud`: the instance's alias becomes the Node's range, if it is in the cluster's.
    FromCloud,
    /// `CloudAllocator`: the same with no cluster range, in the families of the service ranges.
    CloudAllocator,
    /// `--configure-cloud-routes`: each range that the range allocator gives gets a route.
    Routes,
}

/// The flags of a cloud mode.
#[derive(Clone, Debug)]
pub struct CloudSettings {
    /// The mode.
    pub mode: Mode,
    /// The start of our routes' names.
    pub cluster_name: String,
    /// The subnet's secondary range that pods' aliases are from.
    pub secondary_range: Option<String>,
    /// How often everything is read again, if not as seldom as the cluster's size suggests.
    pub resync_period: Option<Duration>,
}

impl CloudSettings {
    /// Checks that the ranges suit the mode.
    pub fn check(&self, ranges: &Ranges) -> Result<(), FlagError> {
        let problem = match (self.mode, &ranges.pool[..]) {
            (Mode::FromCluster | Mode::FromCloud, [only]) if only.range().addr().is_ipv4() => return Ok(()),
            (Mode::FromCluster | Mode::FromCloud, _) => {
                "alias ranges need exactly one, of IPv4; for dual stack use CloudAllocator"
            }
            (Mode::Routes, []) => "routes need it, since only those inside it may be deleted",
            (Mode::Routes | Mode::CloudAllocator, _) => return Ok(()),
        };
        Err(FlagError { flag: CLUSTER_CIDR, problem: problem.into() })
    }

    /// The source of upstream's Events in this mode, which alerts may match on.
    pub(crate) fn component(&self) -> &'static str {
        match self.mode {
            Mode::FromCluster | Mode::FromCloud => "cloudCIDRAllocator",
            Mode::CloudAllocator => "cidrAllocator",
            Mode::Routes => "route_controller",
        }
    }
}

/// A cloud, and what to do with it.
#[derive(Clone)]
pub struct CloudMode {
    /// The provider.
    pub cloud: Arc<dyn Cloud>,
    /// The flags.
    pub settings: CloudSettings,
}
