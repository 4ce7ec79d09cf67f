//! The agent on Windows.
//!
//! HNS gives no notice of changes, so the `daemon` makes whole passes: `site` puts the node's own network in place,
//! `routes` the ways to the others, and `cni_config` comes last. A pass keeps no state, which is all that it takes to
//! survive a reboot, or an HNS that starts late.

mod cni_config;
mod daemon;
mod routes;
mod site;
mod source_vip;
mod uninstall;

pub use daemon::Agent;
pub(crate) use hcn::Error as SystemError;
use ipnet::IpNet;
pub use uninstall::uninstall;

/// The agent's flags that only Windows has.
#[derive(Clone, Debug)]
pub struct WindowsSettings {
    /// The name of the HNS network, and so of the CNI network.
    pub network: cni::NetworkName,
    /// The Services' ranges.
    pub service_ranges: Vec<IpNet>,
}
