//! The agent's loop: news from the cluster and the kernel in, chores out.

mod bell;
mod chores;
mod door;
mod gate;
mod metrics;
mod police;
mod schedule;

use std::pin::pin;
use std::time::{Duration, Instant};

use cluster::{Api, Change, Collection, Readiness, Recorder, until};
use kernel::{Fate, Monitor, Notice};
use prometheus_client::registry::Registry;
use store::{HOST_LINK_PREFIX, Store};
use tracing::{info, warn};

use crate::charge::Charge;
use crate::node::{NODES, Versioned};
use crate::problems::{Problems, Topic};
use crate::publish::{Publisher, unpublished};
use crate::system::host::{features, forward_chain};
use crate::system::isolation::{self, Isolated};
use crate::system::saved::Saved;
use crate::{Folders, Network, Node, Prober, Result, Settings};
use bell::{Bell, rings};
use gate::{Gate, Refusal};
use metrics::Metrics;
use police::Police;
use schedule::{Chore, Schedule};

/// A flush or a flap is many notices, and whoever caused it may be about to put things back.
const SETTLING: Duration = Duration::from_millis(50);
/// The usual cause of a pod's link or rules going is its DEL, which this leaves time to finish.
const POD_SETTLING: Duration = Duration::from_millis(250);
/// How long a starting agent waits for the API server before it goes by what it has saved.
const RECALL_AFTER: Duration = Duration::from_secs(1);

/// The node daemon. Stopping it changes nothing on the node.
pub struct Agent {
    api: Api,
    folders: Folders,
    clears_leftovers: bool,
    node: store::Node,
    network: Network,
    police: Police,
    /// As last enforced, by this agent or the one before.
    isolated: Isolated,
    prober: Option<Bell<Prober>>,
    schedule: Schedule,
    problems: Problems,
    readiness: Readiness,
    metrics: Metrics,
    /// Our Node, while another network keeps us off it.
    refused_node: Option<Node>,
    /// Whether the plugin on the node is known to be this version's.
    has_installed: bool,
}

impl Agent {
    /// Fails if the kernel lacks something. With `clears_leftovers` it will remove what another network has left.
    pub fn new(
        api: Api,
        settings: Settings,
        folders: Folders,
        clears_leftovers: bool,
        registry: &mut Registry,
    ) -> Result<Self> {
        features::check(settings.backend)?;
        let (registry, readiness) = (registry.sub_registry_with_prefix("podwire_agent"), Readiness::default());
        Ok(Self {
            problems: Problems::new(Recorder::new(&api, "podwire", registry), readiness.clone()),
            metrics: Metrics::register(registry),
            node: store::Node::new(Store::from_env()),
            police: Police::new(&settings),
            isolated: Isolated::default(),
            network: Network::open(settings)?,
            schedule: Schedule::default(),
            prober: None,
            refused_node: None,
            has_installed: false,
            api,
            folders,
            clears_leftovers,
            readiness,
        })
    }

    /// It is ready when a pod's ADD would work.
    pub fn readiness(&self) -> Readiness {
        self.readiness.clone()
    }

    /// Runs until `stop` completes, or the kernel's notices can no longer be read.
    pub async fn run(mut self, stop: impl Future<Output = ()>) -> Result<()> {
        let mut stop = pin!(stop);
        let _charge = tokio::select! {
            charge = Charge::wait_for(&self.node.store) => charge?,
            () = &mut stop => return Ok(()),
        };
        tokio::select! {
            outcome = self.serve() => outcome?,
            () = &mut stop => {}
        }
        self.save().unwrap_or_else(|error| warn!(%error, "cannot save"));
        Ok(())
    }

    async fn serve(&mut self) -> Result<()> {
        let routing = Bell::new(Monitor::of_routing()?)?;
        let nftables = Bell::new(Monitor::of_nftables(self.network.netfilter())?)?;
        let mut nodes = Collection::new(&self.api, NODES).follow::<Versioned>();
        let mut objects = isolation::objects::follow(&self.api, self.network.settings().isolation);
        let mut callers = door::open(&self.node.store)?;
        self.isolated = Saved::read(&self.node.store)?.map(|saved| saved.isolated).unwrap_or_default();
        let mut publisher = Publisher::new(self.api.clone());
        let gate = Gate {
            api: self.api.clone(),
            node_name: self.network.settings().node_name.clone(),
            conf: self.folders.conf.clone(),
            clears_leftovers: self.clears_leftovers,
        };
        let (mut gate, mut is_open) = (gate.watch(), false);
        self.schedule.within(RECALL_AFTER, Chore::Recall);
        self.schedule.now(Chore::Pods);
        loop {
            while let Some(chore) = self.schedule.take_due() {
                self.perform(chore);
            }
            self.publish(&mut publisher);
            let probing = self.prober.as_ref().and_then(|prober| prober.source.deadline());
            tokio::select! {
                refusal = gate.recv(), if !is_open => is_open = self.hear_gate(refusal),
                Some(change) = nodes.recv(), if is_open => {
                    self.see(change);
                    while let Ok(change) = nodes.try_recv() {
                        self.see(change);
                    }
                }
                Some(news) = objects.recv(), if is_open => {
                    self.hear_news(news);
                    while let Ok(news) = objects.try_recv() {
                        self.hear_news(news);
                    }
                }
                Some(caller) = callers.recv() => self.hear_caller(caller),
                () = rings(Some(&routing)) => routing.source.drain(|notice| self.hear(&notice))?,
                () = rings(Some(&nftables)) => nftables.source.drain(|notice| self.hear(&notice))?,
                () = rings(self.prober.as_ref()) => self.probe(Prober::receive),
                () = until(probing) => self.probe(|prober, network, now| {
                    prober.ask(network, now);
                    Ok(())
                }),
                outcome = publisher.finished() => self.report(Topic::Publishing, outcome.err().map(unpublished)),
                () = until(self.schedule.deadline()) => {}
            }
        }
    }

    /// Returns whether the gate has opened.
    fn hear_gate(&mut self, refusal: Option<Refusal>) -> bool {
        self.refused_node = None;
        let Some(Refusal { own, error }) = refusal else { return true };
        self.problems.subject = own.as_ref().map(Node::subject);
        self.refused_node = own;
        self.report(Topic::Start, Some(error));
        false
    }

    fn see(&mut self, change: Change<Versioned>) {
        let is_first = !self.network.is_current();
        if let Change::Listed(nodes) = &change {
            info!(nodes = nodes.len(), "listed the nodes");
        }
        self.network.see(change.map(|it| it.node));
        if is_first {
            self.report(Topic::Start, None);
            self.schedule.now(Chore::Audit);
        } else if self.network.peers().has_changed() {
            self.schedule.now(Chore::Network);
        }
    }

    fn hear(&mut self, notice: &Notice) {
        if self.network.peers().iter().len() > 0 && self.network.is_disturbed_by(notice) {
            self.network.doubt();
            self.schedule.within(SETTLING, Chore::Network);
        }
        if matches!(notice, Notice::Table(_, name) if name == isolation::ruleset::TABLE.name) {
            // Every moment without it is open, and its guards must come first.
            self.police.doubt();
            self.network.doubt();
            let is_set_up = self.network.site().is_some();
            is_set_up
                .then_some(Chore::Network)
                .into_iter()
                .chain([Chore::Policy])
                .for_each(|chore| self.schedule.now(chore));
        } else if *notice == Notice::Missed {
            self.police.doubt();
            self.schedule.within(SETTLING, Chore::Policy);
        }
        let ranges = self.network.site().map(|site| site.ranges.as_slice()).unwrap_or_default();
        let concerns_pods = match notice {
            Notice::Link(_, link) => link.name.starts_with(HOST_LINK_PREFIX),
            Notice::Route(Fate::Gone, route) => ranges.iter().any(|range| range.contains(&route.destination)),
            Notice::Address(Fate::Gone, _, address) => ranges.iter().any(|range| range.contains(address)),
            Notice::Table(Fate::Gone, name) => store::TABLES.iter().any(|table| table.name == name),
            Notice::Missed => true,
            _ => false,
        };
        if concerns_pods {
            self.schedule.within(POD_SETTLING, Chore::Pods);
        }
        if matches!(notice, Notice::Table(_, name) if name == forward_chain::TABLE_NAME) || *notice == Notice::Missed {
            self.schedule.within(POD_SETTLING, Chore::ForwardChain);
        }
    }

    fn probe(&mut self, step: impl FnOnce(&mut Prober, &Network, Instant) -> Result<()>) {
        if let Some(Err(error)) = self.prober.as_mut().map(|it| step(&mut it.source, &self.network, Instant::now())) {
            self.report(Topic::Probes, Some(error));
        }
    }

    fn publish(&self, publisher: &mut Publisher) {
        let proven = self.prober.as_ref().map(|prober| prober.source.proven()).unwrap_or_default();
        let is_sound = self.network.is_current() && !self.problems.has(Topic::Network);
        if let Some((own, advert)) = self.network.peers().own().filter(|_| is_sound).zip(self.network.advert(proven)) {
            publisher.publish(own, &advert, self.problems.obstacle().is_none());
        }
    }
}
