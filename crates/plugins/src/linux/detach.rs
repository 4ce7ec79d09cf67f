//! DEL and GC of every plugin that gives a pod an interface.

use cni::{Attachment, AttachmentId};
use kernel::LinkId;
use store::{Feature, Key, Result, Sandbox};

use crate::call::Call;
use crate::gc::Collector;
use crate::host_local;
use crate::ipam::Ipam;
use crate::system::reference;

/// `remove_unrecorded` looks for the interface when no record lists it.
pub fn del(
    call: &Call<'_>,
    attachment: &Attachment,
    remove_unrecorded: impl FnOnce(&Ipam) -> Result<()>,
) -> Result<()> {
    let entry = call.node.store.lock_existing(&call.key(attachment))?;
    let record = entry.as_ref().and_then(|entry| entry.record());
    let found = Ipam::find_for_del(call, record.is_some() || call.peek(&["prevResult"]).is_some());
    let ipam = found.as_ref().unwrap_or(&Ipam::None);
    in_order(call, (&attachment.id, &attachment.netns), ipam, || {
        if let Some(mut record) = record.cloned() {
            // The runtime may know the namespace by another path by now.
            let inode = record.device.as_ref().and(record.sandbox.as_ref()).map(|sandbox| sandbox.inode);
            let same = inode.and_then(|inode| Sandbox::at(&attachment.netns).filter(|now| now.inode == inode));
            record.sandbox = same.or(record.sandbox);
            call.node.dismantle(&record)?;
        }
        if record.is_none_or(|record| !record.has_interface()) {
            remove_unrecorded(ipam)?;
        }
        let moved_folder = record.and_then(|record| record.lease_folder.as_ref());
        let moved_folder = moved_folder.filter(|folder| **folder != host_local::lease_folder(call));
        moved_folder.map_or(Ok(()), |folder| host_local::release(call, folder, &attachment.id))
    })?;
    found?;
    if let Some(entry) = entry {
        entry.remove();
    }
    Ok(())
}

/// Links and rules go before the addresses, which must not be handed out while anything answers to them. Only an
/// IPAM plugin that needs the link to give them back has its turn first.
pub fn in_order(
    call: &Call<'_>,
    (id, netns): (&AttachmentId, &str),
    ipam: &Ipam,
    dismantle: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let release = || ipam.release(call, id, netns);
    if ipam.needs_link() { release().and(dismantle()) } else { dismantle().and_then(|()| release()) }
}

/// `features` are those of which the plugin may have left rules.
pub fn gc(call: &Call<'_>, features: &[Feature]) -> Result<()> {
    let ipam = Ipam::find(call)?;
    let mut collector = Collector::new(call)?;
    collector.records(|entry, record| {
        // Few IPAM plugins have a GC of their own, but each has a DEL.
        let must_release = matches!(ipam, Ipam::Program(_)) && (record.has_interface() || !record.addresses.is_empty());
        let ipam = if must_release { &ipam } else { &Ipam::None };
        in_order(call, (&record.id, ""), ipam, || call.node.discard(record))?;
        entry.remove();
        Ok(())
    });
    collector.rules(features);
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
