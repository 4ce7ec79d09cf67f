//! A node's store together with its kernel: judging whether a pod has gone, and clearing up after it.

use std::cell::OnceCell;
use std::time::{Duration, Instant};

use cni::{AttachmentId, NetworkName};
use kernel::{LinkId, Netfilter, Rtnl};

use crate::{Feature, Key, Leases, Record, Result, Store};

/// The kernel removes a dead namespace's links in the background, as a rule within some tens of milliseconds.
const DEPARTURE_PATIENCE: Duration = Duration::from_secs(1);
const DEPARTURE_POLL: Duration = Duration::from_millis(5);

/// The host that the calling thread is on. Its sockets are opened when first needed.
#[derive(Debug)]
pub struct Node {
    /// Its records.
    pub store: Store,
    rtnl: OnceCell<Rtnl>,
    /// Closed last of all, by when a link's deletion has covered the wait that closing it involves.
    netfilter: OnceCell<Netfilter>,
}

/// What can be said of a recorded attachment while no ADD of it is in flight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    /// Nothing suggests that it has gone.
    Live,
    /// The runtime has let go of its namespace, but its addresses may still be in use.
    Released,
    /// Provably gone: it is from an earlier boot, or its host link no longer exists.
    Gone,
}

impl Node {
    /// The node whose records are in `store`.
    pub fn new(store: Store) -> Self {
        Self { store, rtnl: OnceCell::new(), netfilter: OnceCell::new() }
    }

    /// The host's links, addresses and routes.
    pub fn rtnl(&self) -> Result<&Rtnl> {
        opened(&self.rtnl, Rtnl::open)
    }

    /// The host's nftables and tracked flows.
    pub fn netfilter(&self) -> Result<&Netfilter> {
        opened(&self.netfilter, Netfilter::open)
    }

    /// Whether the attachment is provably gone. The caller must hold its entry, or know that it has been wired.
    pub fn is_gone(&self, record: &Record) -> Result<bool> {
        if record.boot_id != self.store.boot_id()? {
            return Ok(true);
        }
        record.host_link.as_ref().map_or(Ok(false), |name| Ok(self.rtnl()?.link(name)?.is_none()))
    }

    /// As [`Node::is_gone`], with a look at the namespace too.
    pub fn presence(&self, record: &Record) -> Result<Presence> {
        Ok(match &record.sandbox {
            _ if self.is_gone(record)? => Presence::Gone,
            Some(sandbox) if sandbox.is_released() => Presence::Released,
            _ => Presence::Live,
        })
    }

    /// Whether any of the attachments is provably gone, allowing a moment for those that are on their way.
    pub fn await_any_gone(&self, records: &[Record]) -> Result<bool> {
        let mut leaving = Vec::new();
        for record in records {
            match self.presence(record)? {
                Presence::Gone => return Ok(true),
                Presence::Released if record.host_link.is_some() => leaving.push(record),
                Presence::Released | Presence::Live => {}
            }
        }
        let deadline = Instant::now() + DEPARTURE_PATIENCE;
        while !leaving.is_empty() && Instant::now() < deadline {
            std::thread::sleep(DEPARTURE_POLL);
            for record in &leaving {
                if self.is_gone(record)? {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    /// Removes from the kernel all that a record lists. Its leases and the record itself are the caller's to free,
    /// afterwards: an address must not be handed out while anything still answers to it.
    pub fn dismantle(&self, record: &Record) -> Result<()> {
        self.remove_rules(record, Feature::ALL)?;
        let mut links = Vec::new();
        if let Some(name) = &record.host_link {
            links.extend(self.link_of_kind(name, "veth")?);
        }
        if record.limits.is_some() {
            if record.host_link.is_none() {
                self.remove_queues(record)?;
            }
            links.extend(self.ifb(&record.network, &record.id)?);
        }
        if links.is_empty() { Ok(()) } else { Ok(self.rtnl()?.delete_links(&links)?) }
    }

    /// Dismantles an attachment and frees the leases that its record names.
    pub fn discard(&self, record: &Record) -> Result<()> {
        self.dismantle(record)?;
        let Some(folder) = &record.lease_folder else { return Ok(()) };
        let leases = Leases::open_existing(&self.store, &record.network, folder)?;
        leases.map_or(Ok(()), |mut leases| leases.release_recorded(record))
    }

    /// Lifts an attachment's bandwidth limits and leaves it working.
    pub fn remove_limits(&self, record: &Record) -> Result<()> {
        self.remove_queues(record)?;
        Ok(self.rtnl()?.delete_links(self.ifb(&record.network, &record.id)?.as_slice())?)
    }

    /// Takes our queues off a link that stays.
    fn remove_queues(&self, record: &Record) -> Result<()> {
        let Some(limits) = &record.limits else { return Ok(()) };
        // Another plugin may have given the name of a dead pod's link to a new one.
        if self.presence(record)? != Presence::Live {
            return Ok(());
        }
        let Some(link) = self.link_of_kind(&limits.link, "veth")? else { return Ok(()) };
        let ifb = self.ifb(&record.network, &record.id)?.map_or(0, |ifb| ifb.index);
        if self.rtnl()?.ingress_redirections(&link)?.contains(&ifb) {
            self.rtnl()?.remove_ingress(&link)?;
        }
        if limits.ingress.is_some() {
            self.rtnl()?.remove_bucket(&link)?;
        }
        Ok(())
    }

    /// The ifb of an attachment, if it exists.
    pub fn ifb(&self, network: &NetworkName, id: &AttachmentId) -> Result<Option<LinkId>> {
        self.link_of_kind(&Key::ifb(network, id), "ifb")
    }

    /// The link of this name, if it exists and has the driver that we would have given it.
    pub fn link_of_kind(&self, name: &str, kind: &str) -> Result<Option<LinkId>> {
        Ok(self.rtnl()?.link(name)?.filter(|link| link.kind == kind).map(|link| link.id))
    }

    /// Clears up after every attachment of `network` that is provably gone, and frees its addresses in `leases`.
    /// Returns the records of the others that are not in use by a call.
    pub fn reclaim(&self, network: &NetworkName, leases: &mut Leases) -> Result<Vec<Record>> {
        let mut remaining = Vec::new();
        for key in self.store.keys(network)? {
            let Some(entry) = self.store.try_lock_existing(&key)? else { continue };
            let is_leased_here = |record: &&Record| record.lease_folder.as_ref().is_none_or(|at| at == leases.folder());
            let Some(record) = entry.record().filter(is_leased_here) else { continue };
            if self.is_gone(record)? {
                self.dismantle(record)?;
                leases.release_recorded(record)?;
                entry.remove();
            } else {
                remaining.push(record.clone());
            }
        }
        Ok(remaining)
    }
}

fn opened<T>(socket: &OnceCell<T>, open: fn() -> kernel::Result<T>) -> Result<&T> {
    match socket.get() {
        Some(socket) => Ok(socket),
        None => Ok(open().map(|opened| socket.get_or_init(|| opened))?),
    }
}
