//! The plugins that give a pod a veth: `bridge`, `ptp`, and the all-in-one `podwire`.
//!
//! They differ in what the host end is connected to, which is the business of [`crate::system::bridge`] and
//! [`crate::system::ptp`], and in whether they also do the work of `loopback`, `portmap` and `bandwidth`.

mod add;
mod check;
mod config;
mod interface;
mod remove;

use cni::{AddResult, Args, Attachment};
use store::Result;

use crate::call::{Call, Verbs};
use crate::ipam::Ipam;
use crate::system::portmap;
use config::{Settings, Topology};
pub use interface::Wiring;

/// Which of the three plugins this is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flavor {
    Bridge,
    Ptp,
    AllInOne,
}

impl Verbs for Flavor {
    fn validate(&self, call: &Call<'_>, args: &Args) -> Result<()> {
        Settings::parse(*self, call, args).map(drop)
    }

    fn add(&self, call: &Call<'_>, attachment: &Attachment) -> Result<AddResult> {
        add::add(call, attachment, &Settings::parse(*self, call, &attachment.args()?)?)
    }

    fn del(&self, call: &Call<'_>, attachment: &Attachment) -> Result<()> {
        remove::del(*self, call, attachment)
    }

    fn check(&self, call: &Call<'_>, attachment: &Attachment) -> Result<()> {
        check::check(call, attachment, &Settings::parse(*self, call, &attachment.args()?)?)
    }

    fn gc(&self, call: &Call<'_>) -> Result<()> {
        remove::gc(*self, call)
    }

    fn status(&self, call: &Call<'_>) -> Result<()> {
        let settings = Settings::parse(*self, call, &Args::default())?;
        if let Topology::Bridge(bridge) = &settings.topology {
            bridge.find(call.node.rtnl()?)?;
        }
        if settings.masquerade || settings.checks_mac() || *self == Self::AllInOne && portmap::is_offered(call) {
            call.node.check_nftables()?;
        }
        call.node.store.check_writable()?;
        Ipam::find(call)?.status(call)
    }
}
