//! DEL and GC.

use cni::{Attachment, AttachmentId};
use kernel::LinkId;
use store::{Feature, Key, Result};

use super::Flavor;
use crate::call::Call;
use crate::gc::Collector;
use crate::host_local;
use crate::ipam::Ipam;
use crate::system::portmap;
use crate::system::reference::{self, Whose};

pub fn del(flavor: Flavor, call: &Call<'_>, attachment: &Attachment) -> Result<()> {
    let entry = call.node.store.lock_existing(&call.key(attachment))?;
    let record = entry.as_ref().and_then(|entry| entry.record());
    let ipam = Ipam::find_for_del(call, record.is_some() || call.peek(&["prevResult"]).is_some());

    // Links and rules go before the addresses, which must not be handed out while anything answers to them.
    if let Some(record) = record {
        call.node.dismantle(record)?;
    }
    if record.is_none_or(|record| record.host_link.is_none()) {
        remove_unrecorded(flavor, call, attachment, matches!(ipam, Ok(Ipam::BuiltIn)))?;
    }
    let moved_folder = record.and_then(|record| record.lease_folder.as_ref());
    if let Some(folder) = moved_folder.filter(|folder| **folder != host_local::lease_folder(call)) {
        host_local::release(call, folder, &attachment.id)?;
    }
    ipam?.release(call, &attachment.id, &attachment.netns)?;
    if let Some(entry) = entry {
        entry.remove();
    }
    Ok(())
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
    let ipam = Ipam::find(call)?;
    let mut collector = Collector::new(call)?;
    collector.records(|entry, record| {
        call.node.discard(record)?;
        // Few IPAM plugins have a GC of their own, but each has a DEL.
        if matches!(ipam, Ipam::Program(_)) && record.host_link.is_some() {
            ipam.release(call, &record.id, "")?;
        }
        entry.remove();
        Ok(())
    });
    let mut features = configured_features(call);
    if flavor == Flavor::AllInOne {
        features.push(Feature::HostPorts);
    }
    collector.rules(&features);
    let freed = ipam.gc(call, collector.valid.as_deref());
    collector
        .note(freed.and_then(|freed| remove_links_of(call, &freed, collector.valid.as_deref().unwrap_or_default())));
    collector.finish()
}

/// Deletes the links of attachments that had a lease but no record.
fn remove_links_of(call: &Call<'_>, freed: &[AttachmentId], valid: &[AttachmentId]) -> Result<()> {
    let mut links: Vec<LinkId> = Vec::new();
    for id in freed {
        links.extend(call.node.link_of_kind(&Key::new(call.network(), id).host_link(), "veth")?);
        // The reference has one ifb for all of a container's interfaces.
        if !valid.iter().any(|other| other.container_id == id.container_id) {
            links.extend(reference::ifbs(call, id)?);
        }
    }
    Ok(call.node.rtnl()?.delete_links(&links)?)
}

/// With none of these in the config, a call does no firewall work.
fn configured_features(call: &Call<'_>) -> Vec<Feature> {
    let keys = [("ipMasq", Feature::Masquerade), ("macspoofchk", Feature::MacCheck)];
    keys.into_iter().filter(|(key, _)| call.peek(&[key]).is_some_and(|on| on == true)).map(|(_, it)| it).collect()
}
