//! `host-local`: leases addresses from ranges, in files on this node.
//!
//! [`HostLocal`] serves another program. Our own plugins call the functions beside it in process, and then keep the
//! attachment's record themselves.

mod allocate;
mod config;
mod ranges;

use std::path::Path;

use cni::{AddResult, Args, Attachment, AttachmentId};
use store::{Key, Leases, Result};

use crate::call::{Call, Verbs, expect};
use crate::gc::Collector;
pub use allocate::allocate;
pub use config::{Settings, lease_folder};

pub struct HostLocal;

impl Verbs for HostLocal {
    fn validate(&self, call: &Call<'_>, args: &Args) -> Result<()> {
        Settings::parse(call, args).map(drop)
    }

    fn add(&self, call: &Call<'_>, attachment: &Attachment) -> Result<AddResult> {
        let settings = Settings::parse(call, &attachment.args()?)?;
        // The record only lets a lease free itself, so we do without if we must. If it is locked, our caller is
        // one of our own plugins from another file, and keeps it.
        let entry = call.node.store.try_lock(&call.key(attachment)).inspect_err(|error| store::warn(error));
        let Ok(Some(mut entry)) = entry else { return allocate(call, &settings, &attachment.id, |_| Ok(())) };
        if let Some(earlier) = entry.record()
            && call.node.await_any_gone(std::slice::from_ref(earlier))?
        {
            call.node.discard(earlier)?;
            entry.forget();
        }
        let mut record = entry.record().cloned().map_or_else(|| call.new_record(attachment), Ok)?;
        let earlier_folder = record.lease_folder.replace(settings.folder.clone());
        let result = allocate(call, &settings, &attachment.id, |addresses| {
            record.addresses = addresses;
            entry.save(&record).unwrap_or_else(store::warn);
            Ok(())
        });
        if result.is_err() {
            entry.release(|record| record.lease_folder = earlier_folder);
        }
        result
    }

    fn del(&self, call: &Call<'_>, attachment: &Attachment) -> Result<()> {
        let entry = call.node.store.try_lock_existing(&call.key(attachment)).unwrap_or_default();
        release(call, &lease_folder(call), &attachment.id)?;
        if let Some(entry) = entry {
            entry.release(|record| record.lease_folder = None);
        }
        Ok(())
    }

    fn check(&self, call: &Call<'_>, attachment: &Attachment) -> Result<()> {
        let (id, folder) = (&attachment.id, lease_folder(call));
        let held = held_by(call, id)?;
        expect(!held.is_empty(), || format!("no lease in {} names container {}", folder.display(), id.container_id))?;
        let settings = Settings::parse(call, &attachment.args()?)?;
        for ip in call.config.prev_result()?.unwrap_or_default().ips_on(&id.ifname) {
            let address = ip.address.addr();
            let is_ours = settings.pools.iter().any(|pool| pool.ranges.range_of(address).is_some());
            expect(!is_ours || held.contains(&address), || format!("{address} has no lease in {}", folder.display()))?;
        }
        Ok(())
    }

    fn gc(&self, call: &Call<'_>) -> Result<()> {
        let mut collector = Collector::new(call)?;
        collector.records(|entry, record| call.node.discard(record).map(|()| entry.remove()));
        let freed = free_unlisted(call, collector.valid.as_deref());
        collector.note(freed.map(drop));
        collector.finish()
    }

    fn status(&self, call: &Call<'_>) -> Result<()> {
        let settings = Settings::parse(call, &Args::default())?;
        let mut leases = Leases::open(&call.node.store, call.network(), &settings.folder)?;
        allocate::choose_reclaiming(call, &settings, &mut leases)?;
        leases.check_writable()
    }
}

/// The addresses leased to an attachment.
pub fn held_by(call: &Call<'_>, id: &AttachmentId) -> Result<Vec<std::net::IpAddr>> {
    let leases = Leases::open_existing(&call.node.store, call.network(), &lease_folder(call))?;
    leases.map_or(Ok(Vec::new()), |leases| leases.held_by(id))
}

/// Frees the leases of an attachment in `folder`.
pub fn release(call: &Call<'_>, folder: &Path, id: &AttachmentId) -> Result<()> {
    Leases::open_existing(&call.node.store, call.network(), folder)?.map_or(Ok(()), |mut leases| leases.release(id))
}

/// Frees every lease that is not among `valid`, if there is such a list, and returns whose they were.
pub fn free_unlisted(call: &Call<'_>, valid: Option<&[AttachmentId]>) -> Result<Vec<AttachmentId>> {
    let mut freed = Vec::new();
    let Some(mut leases) = Leases::open_existing(&call.node.store, call.network(), &lease_folder(call))? else {
        return Ok(freed);
    };
    for (address, holder) in leases.rescan()? {
        let is_in_flight =
            || holder.id().map_or(Ok(false), |id| call.node.store.is_busy(&Key::new(call.network(), &id)));
        let is_unlisted = valid.is_some_and(|valid| !valid.iter().any(|id| holder.may_be(id)));
        if holder.is_known() && is_unlisted && !is_in_flight()? {
            leases.remove(address)?;
            freed.extend(holder.id());
        }
    }
    Ok(freed)
}
