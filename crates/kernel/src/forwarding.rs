//! Making the host a router, without cutting it off.

use crate::sysctl::Sysctl;
use crate::{IpFamily, Link, Result, Rtnl};

impl Rtnl {
    /// Turns forwarding on, unless it is on. The calling thread must be in this socket's namespace.
    pub fn enable_forwarding(&self, family: IpFamily) -> Result<()> {
        if self.forwards(family)? {
            return Ok(());
        }
        if family == IpFamily::V6 {
            // A router drops the default routes that it has learned, and learns no more, unless told to go on.
            for uplink in self.links()?.iter().filter(|link| relies_on_advertisements(link)) {
                Sysctl::of_link(family, &uplink.id.name, "accept_ra").set_if_possible(2)?;
            }
        }
        Sysctl::forwarding(family).set(1)
    }
}

/// Whether a link accepts router advertisements today and is an uplink, or may be one that has yet to hear its router.
fn relies_on_advertisements(link: &Link) -> bool {
    let faces_containers = link.kind == "bridge" || link.port.is_some() || link.id.name.starts_with("veth");
    let is_inert = link.is_loopback() || link.kind == "ifb";
    link.ipv6.is_some_and(|ipv6| ipv6.accept_ra == 1 && (ipv6.heard_router || !(faces_containers || is_inert)))
}
