//! DEL and GC.

use cni::Attachment;
use store::{Feature, Result};

use super::Flavor;
use crate::call::Call;
use crate::host_local;
use crate::ipam::Ipam;
use crate::system::reference::{self, Whose};
use crate::system::{detach, portmap};

pub fn del(flavor: Flavor, call: &Call<'_>, attachment: &Attachment) -> Result<()> {
    detach::del(call, attachment, |ipam| remove_unrecorded(flavor, call, attachment, matches!(ipam, Ipam::BuiltIn)))
}

/// Looks for what an ADD may have made when no record lists it: the reference's ADD, or ours if the record is lost.
fn remove_unrecorded(flavor: Flavor, call: &Call<'_>, attachment: &Attachment, can_see_leases: bool) -> Result<()> {
    let (node, key) = (&call.node, call.key(attachment));
    let mut features = configured_features(call);
    if flavor == Flavor::AllInOne && portmap::has_mappings(call) {
        features.push(Feature::HostPorts);
    }
    node.sweep_rules(&features, |owner| Ok(*owner == key))?;
    reference::remove_rules(call, &features, Whose::Only(&attachment.id))?;

    let mut links = reference::ifbs(call, &attachment.id)?;
    match node.link_of_kind(&key.host_link(), "veth")? {
        Some(ours) => links.push(ours),
        None => {
            let may_hold_address = !can_see_leases || !host_local::held_by(call, &attachment.id)?.is_empty();
            links.extend(reference::veth(call, attachment, may_hold_address)?);
        }
    }
    Ok(node.rtnl()?.delete_links(&links)?)
}

pub fn gc(flavor: Flavor, call: &Call<'_>) -> Result<()> {
    let mut features = configured_features(call);
    if flavor == Flavor::AllInOne {
        features.push(Feature::HostPorts);
    }
    detach::gc(call, &features)
}

/// With none of these in the config, a call does no firewall work.
fn configured_features(call: &Call<'_>) -> Vec<Feature> {
    let keys = [("ipMasq", Feature::Masquerade), ("macspoofchk", Feature::MacCheck)];
    keys.into_iter().filter(|(key, _)| call.peek(&[key]).is_some_and(|on| on == true)).map(|(_, it)| it).collect()
}
