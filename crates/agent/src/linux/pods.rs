//! Restoring what running pods have lost, and clearing up after those that vanished without a DEL.

use std::time::Duration;

use address::NodeRange;
use host::Host;
use host::rules::{Feature, TABLES};
use host::state::{Entry, Record};
use host::state::{HOST_LINK_PREFIX, Store};
use ipnet::IpNet;
use kernel::MainRoute;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use tracing::info;

use super::pod_link;
use crate::daemon::{Context, Event, Pass, Reconciler};
use crate::{Error, Result};

/// The usual cause of a pod's link or rules going is its DEL, which this leaves time to finish.
pub const SETTLING: Duration = Duration::from_millis(250);

/// It works off the loop, since it takes the plugins' locks and may call firewalld.
#[derive(Clone, Default)]
pub struct Pods {
    live: Gauge,
    leased: Gauge,
    room: Gauge,
    reclaimed: Counter,
}

impl Pods {
    pub fn new(registry: &mut Registry) -> Self {
        let pods = Self::default();
        registry.register("pods", "Attachments on this node, as last counted", pods.live.clone());
        registry.register("range_used_addresses", "Pods that have an address of the node's range", pods.leased.clone());
        registry.register("range_addresses", "How many pods its smaller range has room for", pods.room.clone());
        registry.register("reclaimed_pods", "Pods that vanished without a DEL", pods.reclaimed.clone());
        pods
    }

    fn finish(&self, outcome: Outcome, cx: &mut Context<'_>) -> Result<()> {
        for record in &outcome.restored {
            info!("restored the rules or routes of {record}");
            cx.state.count_repair("pod");
        }
        outcome.reclaimed.iter().for_each(|record| info!("reclaimed what {record} had left"));
        self.reclaimed.inc_by(outcome.reclaimed.len() as u64);
        self.live.set(outcome.live as i64);
        self.leased.set(outcome.leased as i64);
        let room = cx.state.underlay.iter().flat_map(|it| &it.ranges).map(|range| NodeRange(*range).room()).min();
        self.room.set(room.unwrap_or(0).try_into().unwrap_or(i64::MAX));
        if outcome.busy > 0 {
            cx.schedule(2 * SETTLING);
        }
        cx.report("pods' routes", outcome.diverted.map(|problem| Error::misconfigured("PodRouteDiverted", problem)));
        let is_full = |range: &&IpNet| NodeRange(**range).room() <= outcome.leased as u128;
        let full = cx.state.underlay.iter().flat_map(|underlay| &underlay.ranges).find(is_full);
        let problem =
            full.map(|it| format!("range {it} is full, so no more pods can start; lower the kubelet's --max-pods"));
        cx.report("full range", problem.map(|problem| Error::misconfigured("RangeFull", problem)));
        outcome.failures.into_iter().next().map_or(Ok(()), |failure| Err(failure.into()))
    }
}

impl Reconciler for Pods {
    fn name(&self) -> &'static str {
        "pods"
    }

    fn on_event(&mut self, event: &Event, cx: &mut Context<'_>) {
        let ranges = cx.state.underlay.as_ref().map_or(&[][..], |underlay| &underlay.ranges);
        let is_concerned = match event {
            Event::Audit | Event::Underlay => return cx.schedule_now(),
            Event::Kernel(kernel::Event::ForwardingStopped | kernel::Event::RoutingRule) => true,
            Event::Kernel(kernel::Event::Link(link)) => link.name.starts_with(HOST_LINK_PREFIX),
            Event::Kernel(kernel::Event::DeletedRoute(route)) => {
                ranges.iter().any(|it| it.contains(&route.destination))
            }
            Event::Kernel(kernel::Event::DeletedAddress(_, address)) => ranges.iter().any(|it| it.contains(address)),
            Event::Kernel(event) => TABLES.iter().any(|table| event.concerns_table(table.name)),
            _ => false,
        };
        if is_concerned {
            cx.schedule(SETTLING);
        }
    }

    fn reconcile(&mut self, cx: &mut Context<'_>) -> Result<Pass> {
        let (pods, stale_links) = (self.clone(), cx.state.stale_links.clone());
        let mtu = cx.state.underlay.as_ref().map(|underlay| underlay.annotation.mtu);
        Ok(Pass::blocking(
            move || check_all(&Host::new(Store::from_env()), &stale_links, mtu),
            move |outcome, cx| pods.finish(outcome, cx),
        ))
    }
}

/// What a look at every pod came to.
#[derive(Debug, Default)]
pub struct Outcome {
    /// The pods that are there.
    pub live: usize,
    /// Those of them that are on the agent's network.
    pub leased: usize,
    /// Why the host's routes do not lead to one of those.
    pub diverted: Option<String>,
    /// Those that got back a rule, a route or a setting.
    pub restored: Vec<Record>,
    /// Those that were provably gone.
    pub reclaimed: Vec<Record>,
    /// Those that a call was working on, and that need another look.
    pub busy: usize,
    /// One pod's failure does not keep the others waiting.
    pub failures: Vec<host::Error>,
}

/// `mtu` is the one that the agent's pods should have, if that is known.
pub fn check_all(host: &Host, stale_links: &[String], mtu: Option<u32>) -> Result<Outcome> {
    let mut outcome = Outcome::default();
    let is_host = |route: &MainRoute| route.destination == route.destination.addr().into();
    let (routes, addresses) = (host.rtnl()?.main_routes(is_host)?, host.rtnl()?.all_addresses()?);
    for key in host.store.records()?.iter().map(Record::key) {
        let mut visit = || {
            let Some(entry) = host.store.try_lock_existing(&key)? else {
                outcome.busy += 1;
                return Ok(());
            };
            let Some(record) = entry.record().cloned() else { return Ok(()) };
            if host.is_gone(&record)? {
                outcome.reclaimed.extend(reclaim(host, entry, &record)?.then_some(record));
                return Ok(());
            }
            outcome.live += 1;
            if record.host_link.as_ref().is_some_and(|link| stale_links.contains(link)) {
                // Its host ports would lead to whoever has its address now.
                host.remove_rules(&record, Feature::ALL)?;
                return Ok(());
            }
            let mut is_restored = host.restore_rules(&record)?;
            if let Some(link) = pod_link::find(host, &record)? {
                outcome.leased += 1;
                is_restored |= pod_link::restore(host, &record, &link, &routes, &addresses)?;
                is_restored |= mtu.map_or(Ok(false), |mtu| pod_link::set_mtu(host, &record, &link, mtu))?;
                outcome.diverted = outcome.diverted.take().or(pod_link::diversion(host, &record, &link)?);
            }
            outcome.restored.extend(is_restored.then_some(record));
            Ok(())
        };
        if let Err(failure) = visit() {
            outcome.failures.push(failure);
        }
    }
    Ok(outcome)
}

/// A record whose leases are out of our sight stays, as the proof that lets a plugin free them.
pub fn reclaim(host: &Host, entry: Entry, record: &Record) -> host::Result<bool> {
    host.discard(record)?;
    let is_whole = record.lease_folder.as_ref().is_none_or(|folder| folder.parent().is_some_and(|it| it.is_dir()));
    if is_whole {
        entry.remove();
    }
    Ok(is_whole)
}
