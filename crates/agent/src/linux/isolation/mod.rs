//! NetworkPolicy and tenants, in the kernel.
//!
//! The `policy` crate decides what the filter must hold. `ruleset` says that in nftables, and an [`Enforcer`] applies
//! the difference.

pub mod drops;
mod enforcer;
pub(crate) mod flows;
pub(crate) mod objects;
pub(crate) mod ruleset;
mod update;

pub use enforcer::Enforcer;
pub(crate) use enforcer::Isolated;
pub use objects::world_of;
use policy::plan::{Attachment, PodRef};
use store::{PodName, Record};

use crate::system::host::cni_config::NETWORK;

/// What policy needs of a record, if that is of a pod which is on the agent's network now.
pub fn attachment_of(node: &store::Node, record: &Record) -> store::Result<Option<Attachment>> {
    let Some(link) = record.host_link.clone().filter(|_| record.network.as_str() == NETWORK) else { return Ok(None) };
    let pod = record.pod.clone().map(|PodName { namespace, name, uid }| PodRef { namespace, name, uid });
    let addresses = record.addresses.iter().map(ipnet::IpNet::addr).collect();
    Ok((!node.is_gone(record)?).then_some(Attachment { link, pod, addresses }))
}
