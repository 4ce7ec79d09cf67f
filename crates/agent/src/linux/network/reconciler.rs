//! When the network is brought in line, and when its segment is probed.

use std::rc::Rc;
use std::time::{Duration, Instant};

use cluster::{Api, backoff};
use kernel::Netfilter;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Registry, Unit};
use tracing::{debug, info};

use super::{Inputs, Network, Prober};
use crate::daemon::{Context, Event, Pass, Reconciler, Stage, Task};
use crate::linux::kernel_events::Readable;
use crate::linux::policy;
use crate::nodes::metrics::PeerMetrics;
use crate::{Error, Result, Settings};

/// A flush or a flap is many events, and whoever caused it may be about to put things back.
pub const SETTLING: Duration = Duration::from_millis(50);

pub struct NetworkReconciler {
    api: Api,
    network: Network,
    /// Passes in a row in which the kernel has refused a route or an entry.
    refused_passes: u32,
    serves_services: bool,
    is_protected: bool,
    awaits_encryption: bool,
    peer_metrics: PeerMetrics,
    pass_duration: Histogram,
}

impl NetworkReconciler {
    pub fn open(api: &Api, settings: &Settings, netfilter: Rc<Netfilter>, registry: &mut Registry) -> Result<Self> {
        let pass_duration = Histogram::new(exponential_buckets(0.0001, 4.0, 9));
        let help = "Bringing routes and rules in line with a change";
        registry.register_with_unit("pass_duration", help, Unit::Seconds, pass_duration.clone());
        let (network, peer_metrics) = (Network::open(settings.clone(), netfilter)?, PeerMetrics::register(registry));
        let (api, refused_passes, is_protected, awaits_encryption) = (api.clone(), 0, false, false);
        let serves_services = settings.services;
        Ok(Self {
            api,
            network,
            refused_passes,
            serves_services,
            is_protected,
            awaits_encryption,
            peer_metrics,
            pass_duration,
        })
    }
}

impl Reconciler for NetworkReconciler {
    fn name(&self) -> &'static str {
        "network"
    }

    fn stage(&self) -> Option<Stage> {
        Some(Stage::Network)
    }

    fn on_event(&mut self, event: &Event, cx: &mut Context<'_>) {
        match event {
            Event::Nodes(names) => self.network.changed.extend(names.iter().cloned()),
            Event::Policed | Event::Firewall | Event::FlannelDaemon | Event::Encryption => {}
            Event::Readiness if self.awaits_encryption => {}
            Event::Audit => self.network.mark_dirty(),
            // Policy is about to be restored, and the checks on pods' addresses must be there first.
            Event::Kernel(kernel::Event::Table(name)) if name == policy::TABLE.name => self.network.mark_dirty(),
            Event::Kernel(event) if self.network.note_event(event, cx.state.peers.own()) => {
                return cx.schedule(SETTLING);
            }
            _ => return,
        }
        cx.schedule_now();
    }

    fn reconcile(&mut self, cx: &mut Context<'_>) -> Result<Pass> {
        let peers = &cx.state.peers;
        if !peers.is_current() && peers.own().is_none() {
            return Err(Error::Waiting("waiting for the API server".into()));
        }
        let undecided = cx.state.readiness.obstacle_at(Stage::Encryption);
        self.awaits_encryption = undecided.is_some();
        if let Some(cause) = undecided {
            return Err(Error::Waiting(cause.into()));
        }
        let wireguard = cx.state.encryption.own.as_ref().map(|own| own.published);
        // Policy and encryption count on these rules, which must then outlast a flush too. So do connections
        // through Services, since the kernel translates nothing while it has no chain for NAT.
        if (cx.state.is_policed || wireguard.is_some() || self.serves_services) && !self.is_protected {
            self.network.protect()?;
            self.is_protected = true;
        }
        let (tracks_tunnel, flannel) = (cx.state.tracks_tunnel, cx.state.flannel_hints);
        self.network.set_inputs(Inputs { tracks_tunnel, flannel, wireguard });
        let start = Instant::now();
        let outcome = self.network.converge(peers)?;
        let (changes, took) = (outcome.changes, start.elapsed());
        self.pass_duration.observe(took.as_secs_f64());
        self.peer_metrics.measure(peers, self.network.served());
        if let Some(underlay) = self.network.underlay().filter(|it| cx.state.underlay.as_ref() != Some(it)) {
            let (peers, annotation) = (self.network.served().count(), &underlay.annotation);
            info!(peers, changes, ?took, annotation = %annotation.to_text(), "set up the network");
            if cx
                .state
                .underlay
                .replace(underlay.clone())
                .is_some_and(|old| old.annotation.addresses != annotation.addresses)
            {
                self.api.reconnect();
            }
            cx.emit(Event::Underlay);
        } else if outcome.is_repair && changes > 0 {
            info!(changes, ?took, "repaired the network");
            cx.state.count_repair("network");
        } else if changes > 0 {
            debug!(changes, ?took, "followed a change of nodes");
        }
        outcome.warnings.into_iter().for_each(|warning| cx.state.warn_as_witness(warning));

        // One peer that cannot be reached is no reason to turn pods away.
        if outcome.refusals.is_empty() {
            self.refused_passes = 0;
        } else {
            self.refused_passes = self.refused_passes.saturating_add(1);
            cx.schedule(backoff(self.refused_passes));
        }
        cx.report("routes", outcome.refusals.into_iter().next().map(Into::into));
        Ok(Pass::Done)
    }
}

/// Runs a [`Prober`] for as long as the underlay has a use for one.
#[derive(Default)]
pub struct Probes(Option<Readable<Prober>>);

impl Reconciler for Probes {
    fn name(&self) -> &'static str {
        "probes"
    }

    fn receive(&mut self, task: &mut Task<'_>, cx: &mut Context<'_>) -> Result<()> {
        if self.0.as_ref().is_some_and(|prober| prober.poll(task)) {
            cx.schedule_now();
        }
        Ok(())
    }

    fn on_event(&mut self, event: &Event, cx: &mut Context<'_>) {
        match (event, &mut self.0) {
            (Event::Nodes(_), Some(prober)) => prober.socket.hurry(cx.now),
            (Event::Underlay, _) => {}
            _ => return,
        }
        cx.schedule_now();
    }

    fn reconcile(&mut self, cx: &mut Context<'_>) -> Result<Pass> {
        let Some(underlay) = &cx.state.underlay else { return Ok(Pass::Done) };
        if !self.0.as_ref().is_some_and(|prober| prober.socket.fits(underlay)) {
            // Should no other open, the proofs of the last link must not be published for this one.
            (self.0, cx.state.proven) = (None, underlay.annotation.direct.clone());
            self.0 = Prober::open(underlay, cx.now)?.map(Readable::new).transpose()?;
        }
        let Some(Readable { socket: prober, .. }) = &mut self.0 else { return Ok(Pass::Done) };
        let received = prober.receive(underlay, &cx.state.peers, cx.now);
        prober.ask(underlay, &cx.state.peers, cx.now);
        if let Some(deadline) = prober.deadline() {
            cx.schedule(deadline.saturating_duration_since(cx.now));
        }
        if prober.proven() != cx.state.proven {
            cx.state.proven = prober.proven();
            cx.emit(Event::Proofs);
        }
        received.map(|()| Pass::Done)
    }
}
