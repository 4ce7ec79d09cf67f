//! Keeping a new pod from inheriting the connections of its address' last holder.
//!
//! Finding an address' flows means walking the kernel's whole table, which an ADD should not wait for. So they are
//! forgotten when a pod leaves, and at ADD only if that has not happened.

use std::collections::HashSet;
use std::net::IpAddr;

use ipnet::IpNet;
use kernel::{Flow, IpFamily, Netfilter};

/// Which of the node's addresses may have tracked flows.
#[derive(Debug, Default)]
pub struct Flows {
    surveyed: Vec<IpNet>,
    /// Those in the surveyed ranges that may.
    used: HashSet<IpAddr>,
}

impl Flows {
    /// Looks at what is there, unless it has for these ranges.
    pub fn survey(&mut self, netfilter: &Netfilter, ranges: &[IpNet]) -> kernel::Result<()> {
        if self.surveyed != ranges {
            for range in ranges {
                let flows = netfilter
                    .flows(IpFamily::of(range.addr()), None, |flow| ends(flow).any(|it| range.contains(&it)))?;
                self.used.extend(flows.iter().flat_map(ends).filter(|end| range.contains(end)));
            }
            self.surveyed = ranges.to_vec();
        }
        Ok(())
    }

    /// Notes addresses that pods have.
    pub fn occupy(&mut self, addresses: impl IntoIterator<Item = IpAddr>) {
        self.used.extend(addresses);
    }

    /// Forgets the flows of addresses that no pod is using.
    pub fn clear(&mut self, netfilter: &Netfilter, addresses: &[IpAddr]) -> kernel::Result<()> {
        let is_clean =
            |address: &IpAddr| !self.used.contains(address) && self.surveyed.iter().any(|it| it.contains(address));
        let doubtful: HashSet<_> = addresses.iter().copied().filter(|address| !is_clean(address)).collect();
        for family in IpFamily::ALL.into_iter().filter(|family| doubtful.iter().any(|it| IpFamily::of(*it) == *family))
        {
            let flows = netfilter.flows(family, None, |flow| ends(flow).any(|end| doubtful.contains(&end)))?;
            flows.iter().try_for_each(|flow| netfilter.forget_flow(flow))?;
        }
        self.used.retain(|address| !doubtful.contains(address));
        Ok(())
    }
}

fn ends(flow: &Flow) -> impl Iterator<Item = IpAddr> + use<> {
    [flow.client, flow.server.ip()].into_iter()
}
