//! Clearing what still leads to a backend that has left: flows of UDP, which never end by themselves, and affinities.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use ipnet::IpNet;
use kernel::nft::{Element, Mapped, Transaction, Value};
use kernel::{Flow, IpFamily, Netfilter, Protocol};
use services::{Changes, Destination, Frontend, Planner};
use tokio::task::JoinSet;

use super::TABLE;
use super::sets::{Role, destination_of};
use crate::daemon::{Context, Task};

/// For each, the kernel walks its table and sends only that port's flows. For more, it sends all of UDP once.
const MOST_PORTS: usize = 4;
/// After a sweep there is a pause this many times as long.
const PAUSE: u32 = 4;
const RETRY: Duration = Duration::from_secs(1);

/// Those of each family.
type Affinities = [Vec<Element>; 2];

/// Runs one sweep at a time, off the loop. No change waits for it.
#[derive(Default)]
pub struct Sweeper {
    due: BTreeSet<Destination>,
    /// Whether rules were missing, so that connections may have been started without a translation.
    had_gap: bool,
    running: JoinSet<(Sweep, Instant, kernel::Result<Affinities>)>,
    not_before: Option<Instant>,
}

struct Sweep {
    /// The destinations to look at, each with what serves it now.
    frontends: BTreeMap<Destination, Option<Arc<Frontend>>>,
    had_gap: bool,
}

impl Sweeper {
    pub fn add(&mut self, destinations: impl Iterator<Item = Destination>) {
        self.due.extend(destinations);
    }

    /// Each attempt of a connection follows its first, so one that missed the rules would hang for minutes.
    pub fn note_gap(&mut self) {
        self.had_gap = true;
    }

    /// Adds those whose change can leave something to clear.
    pub fn note(&mut self, changes: &Changes) {
        for (destination, [old, new]) in &changes.frontends {
            let has_stale_flows = match (old, new.as_ref().and_then(|it| it.serving.as_ref())) {
                (Some(old), Some(new)) => {
                    old.serving.iter().flat_map(|it| it.iter()).any(|it| new.binary_search(it).is_err())
                }
                // Flows that came before a frontend were not translated.
                _ => destination.protocol == Protocol::Udp,
            };
            if has_stale_flows || old.as_ref().is_some_and(|it| it.affinity_seconds.is_some()) {
                self.due.insert(*destination);
            }
        }
    }

    /// The kernel must have this plan.
    pub fn start(&mut self, planner: &Planner, cx: &mut Context<'_>) {
        if self.due.is_empty() || !self.running.is_empty() {
            return;
        }
        if let Some(due) = self.not_before.filter(|due| *due > cx.now) {
            return cx.schedule(due - cx.now);
        }
        let frontends = mem::take(&mut self.due).into_iter().map(|it| (it, planner.frontend(&it).cloned())).collect();
        let sweep = Sweep { frontends, had_gap: mem::take(&mut self.had_gap) };
        let (pods, start) = (planner.surroundings().pod_ranges.clone(), cx.now);
        self.running.spawn_blocking(move || {
            let outcome = sweep.run(&pods);
            (sweep, start, outcome)
        });
    }

    /// Affinities are deleted through `netfilter`, whose changes cause no event.
    pub fn receive(&mut self, task: &mut Task<'_>, netfilter: &Netfilter, cx: &mut Context<'_>) {
        while let Poll::Ready(Some(joined)) = self.running.poll_join_next(task) {
            let (sweep, start, outcome) = joined.expect("a panic ends the agent");
            cx.state.fast_path.forget_flows();
            let failure = outcome.and_then(|affinities| delete(netfilter, &affinities)).err();
            self.not_before = Some(cx.now + if failure.is_some() { RETRY } else { (cx.now - start) * PAUSE });
            if failure.is_some() {
                self.due.extend(sweep.frontends.into_keys());
                self.had_gap |= sweep.had_gap;
            }
            // One may have expired meanwhile.
            cx.report("stale flows", failure.filter(|error| !error.is_not_found()).map(Into::into));
            cx.schedule_now();
        }
    }
}

fn delete(netfilter: &Netfilter, affinities: &Affinities) -> kernel::Result<()> {
    let (maps, mut transaction) = (IpFamily::ALL.map(|family| Role::Affinities.name(family)), Transaction::default());
    maps.iter().zip(affinities).for_each(|(map, elements)| transaction.delete_elements(TABLE, map, elements));
    netfilter.commit(&transaction)
}

impl Sweep {
    /// Deletes the flows, and returns the affinities that must go. `pods` are this node's ranges.
    fn run(&self, pods: &[IpNet]) -> kernel::Result<Affinities> {
        let netfilter = Netfilter::open()?;
        let mut affinities = [Vec::new(), Vec::new()];
        for (family, stale) in IpFamily::ALL.into_iter().zip(&mut affinities) {
            let of_udp = self.frontends.keys().filter(|it| it.family() == family && it.protocol == Protocol::Udp);
            let ports = BTreeSet::from_iter(of_udp.map(|it| Some(it.port)));
            for port in if ports.len() > MOST_PORTS { [None].into() } else { ports } {
                let flows = netfilter.flows_to(family, Some((Protocol::Udp, port)), |flow| self.is_stale_flow(flow))?;
                flows.iter().try_for_each(|flow| netfilter.forget_flow(flow))?;
            }
            for protocol in [Protocol::Tcp, Protocol::Sctp].into_iter().filter(|_| self.had_gap) {
                let flows = netfilter.flows(family, Some(protocol), |flow| self.has_missed_rules(flow, protocol))?;
                flows.iter().try_for_each(|flow| netfilter.forget_flow(flow))?;
            }
            *stale = netfilter.elements_where(TABLE, &Role::Affinities.set(family), |it| self.is_stale(it, pods))?;
            // A set that grows while it is listed repeats some.
            stale.sort_by_cached_key(Element::to_string);
            stale.dedup();
        }
        Ok(affinities)
    }

    fn frontend_of(&self, Flow { destination, .. }: &Flow, protocol: Protocol) -> Option<&Option<Arc<Frontend>>> {
        self.frontends.get(&Destination { address: destination.ip(), protocol, port: destination.port() })
    }

    fn has_missed_rules(&self, flow: &Flow, protocol: Protocol) -> bool {
        !flow.is_answered()
            && flow.server == flow.destination
            && matches!(self.frontend_of(flow, protocol), Some(Some(_)))
    }

    fn is_stale_flow(&self, flow @ Flow { destination, server, .. }: &Flow) -> bool {
        match self.frontend_of(flow, Protocol::Udp) {
            Some(Some(frontend)) => frontend.serving.as_ref().is_some_and(|it| it.binary_search(server).is_err()),
            Some(None) => server != destination,
            None => false,
        }
    }

    fn is_stale(&self, affinity: &Element, pods: &[IpNet]) -> bool {
        let Some(frontend) = destination_of(affinity).and_then(|destination| self.frontends.get(&destination)) else {
            return false;
        };
        let (Some(frontend), Some((client, backend))) = (frontend, ends_of(affinity)) else { return true };
        let outside = frontend.outside_backends.as_ref().filter(|_| !pods.iter().any(|range| range.contains(&client)));
        frontend.affinity_seconds.is_none() || !outside.unwrap_or(&frontend.backends).contains(&backend)
    }
}

fn ends_of(Element { key, mapped, .. }: &Element) -> Option<(IpAddr, SocketAddr)> {
    let (Some(Value::Address(client)), Mapped::Values(backend)) = (key.last(), mapped) else { return None };
    let [Value::Address(address), Value::Port(port)] = backend[..] else { return None };
    Some((*client, SocketAddr::new(address, port)))
}
