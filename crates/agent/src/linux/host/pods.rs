//! Restoring what running pods have lost, and clearing up after those that vanished without a DEL.

use kernel::{AddressOptions, Hop, Route};
use store::{Entry, Node, Record};

use super::cni_config::{NETWORK, gateway};
use crate::Result;

/// What a look at every pod came to.
#[derive(Debug, Default)]
pub struct Tended {
    /// The pods that are there.
    pub live: usize,
    /// Those that got back a rule or a route.
    pub restored: Vec<Record>,
    /// Those that were provably gone.
    pub reclaimed: Vec<Record>,
    /// Those that a call was working on, and that need another look.
    pub busy: usize,
    /// One pod's failure does not keep the others waiting.
    pub failures: Vec<store::Error>,
}

pub fn tend(node: &Node) -> Result<Tended> {
    let mut tended = Tended::default();
    let is_host = |route: &kernel::MainRoute| route.destination == route.destination.addr().into();
    let routes = node.rtnl()?.main_routes(is_host)?;
    for key in node.store.records()?.iter().map(Record::key) {
        let mut visit = || {
            let Some(entry) = node.store.try_lock_existing(&key)? else {
                tended.busy += 1;
                return Ok(());
            };
            let Some(record) = entry.record().cloned() else { return Ok(()) };
            if node.is_gone(&record)? {
                tended.reclaimed.extend(reclaim(node, entry, &record)?.then_some(record));
                return Ok(());
            }
            tended.live += 1;
            if restore_routes(node, &record, &routes)? | node.restore_rules(&record)? {
                tended.restored.push(record);
            }
            Ok(())
        };
        if let Err(failure) = visit() {
            tended.failures.push(failure);
        }
    }
    Ok(tended)
}

/// A record whose leases are out of our sight stays, as the proof that lets a plugin free them.
pub fn reclaim(node: &Node, entry: Entry, record: &Record) -> store::Result<bool> {
    node.discard(record)?;
    let is_whole = record.lease_folder.as_ref().is_none_or(|folder| folder.parent().is_some_and(|it| it.is_dir()));
    if is_whole {
        entry.remove();
    }
    Ok(is_whole)
}

/// The node's end of a pod on the agent's own network, which is known to be routed.
fn restore_routes(node: &Node, record: &Record, routes: &[kernel::MainRoute]) -> store::Result<bool> {
    let rtnl = node.rtnl()?;
    let name = record.host_link.as_ref().filter(|_| record.network.as_str() == NETWORK);
    // A link that is down or has no carrier belongs to an ADD that was killed, or has been cut on purpose.
    let Some(link) = name.map_or(Ok(None), |name| rtnl.link(name))?.filter(kernel::Link::has_carrier) else {
        return Ok(false);
    };
    let mut is_restored = false;
    for net in &record.addresses {
        let route = Route::to_peer(net.addr());
        if !routes.iter().any(|it| it.destination == route.destination && it.hop == Hop::Link(link.id.index)) {
            rtnl.add_address(&link.id, gateway(*net).into(), AddressOptions::default())?;
            rtnl.add_route(&link.id, &route)?;
            is_restored = true;
        }
    }
    Ok(is_restored)
}
