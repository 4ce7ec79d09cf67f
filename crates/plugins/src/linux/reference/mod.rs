//! What the reference plugins made before podwire took their place, for DEL and GC to remove and CHECK to accept.
//!
//! None of this runs for a pod of ours that has its record.

mod chains;
mod legacy;
mod links;
mod nftables;

use cni::AttachmentId;
use store::{Error, Feature, Record, Result};

use crate::call::{Call, mismatch};
use chains::ContainerChains;
pub use links::{ifbs, veth};

/// Whose rules, within one network.
#[derive(Clone, Copy)]
pub enum Whose<'a> {
    Only(&'a AttachmentId),
    AllBut(&'a [AttachmentId]),
}

/// Removes the reference's rules, whichever backend it used.
pub fn remove_rules(call: &Call<'_>, features: &[Feature], whose: Whose<'_>) -> Result<()> {
    for &feature in features {
        match nftables::remove(call, feature, whose) {
            Err(Error::Kernel(error)) if error.is_unsupported() => {}
            outcome => outcome?,
        }
        if let Some(chains) = ContainerChains::new(call.network(), feature, whose) {
            legacy::remove(&chains)?;
        }
    }
    Ok(())
}

/// For CHECK: the kernel has the rules that `expected` calls for, or else the reference's, if it added the pod.
pub fn verify_rules(call: &Call<'_>, expected: &Record, feature: Feature) -> Result<()> {
    let Some(problem) = call.node.missing_rule(expected, &[feature])? else { return Ok(()) };
    let whose = Whose::Only(&expected.id);
    let chains = ContainerChains::new(call.network(), feature, whose);
    let in_legacy = || chains.map_or(Ok(false), |chains| legacy::exists(&chains));
    if nftables::exists(call, feature, whose)? || in_legacy()? { Ok(()) } else { Err(mismatch(problem)) }
}
