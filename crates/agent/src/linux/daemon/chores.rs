//! The work itself. Each chore can run at any time, and says what is wrong instead of failing.

use std::time::{Duration, Instant};

use tracing::{debug, info};

use super::Agent;
use super::bell::Bell;
use super::schedule::Chore;
use crate::problems::Topic;
use crate::system::host::{cni_config, forward_chain, old_leases, pods};
use crate::system::saved::Saved;
use crate::{Error, Prober, Result, runtime_files};

const RETRY: Duration = Duration::from_secs(1);
/// Reading and saving take longer in a larger cluster, and so are done less often there.
const AUDIT_PERIOD: (Duration, Duration) = (Duration::from_secs(30), Duration::from_millis(50));
const SAVING_DELAY: (Duration, Duration) = (Duration::from_millis(100), Duration::from_millis(2));

impl Agent {
    pub(super) fn perform(&mut self, chore: Chore) {
        let (topic, outcome) = match chore {
            Chore::Recall => (Topic::Saving, self.recall()),
            Chore::Audit => return self.audit(),
            Chore::Network => (Topic::Network, self.converge()),
            Chore::Policy => (Topic::Policy, self.police()),
            Chore::ForwardChain => (Topic::ForwardChain, self.open_forward_chain()),
            Chore::Pods => (Topic::Pods, self.tend_pods()),
            Chore::Config => match self.write_config() {
                Ok(false) => return,
                outcome => (Topic::Config, outcome.map(drop)),
            },
            Chore::Save => (Topic::Saving, self.save()),
        };
        if outcome.is_err() {
            self.schedule.within(RETRY, chore);
        }
        self.report(topic, outcome.err());
    }

    pub(super) fn report(&mut self, topic: Topic, problem: Option<Error>) {
        if self.problems.set(topic, problem) {
            self.save_soon();
        }
    }

    fn by_cluster_size(&self, (least, per_node): (Duration, Duration)) -> Duration {
        least.max(per_node.saturating_mul(self.network.peers().iter().len().try_into().unwrap_or(u32::MAX)))
    }

    pub(super) fn save_soon(&mut self) {
        self.schedule.within(self.by_cluster_size(SAVING_DELAY), Chore::Save);
    }

    fn recall(&mut self) -> Result<()> {
        let is_usable =
            |saved: &Saved| saved.advert.is_some() && saved.settings.node_name == self.network.settings().node_name;
        if !self.network.is_current()
            && self.refused_node.is_none()
            && let Some(saved) = Saved::read(&self.node.store)?.filter(is_usable)
        {
            info!(nodes = saved.nodes.len(), "the API server has not answered; keeping up the network as it last was");
            self.network.recall(saved.nodes);
            self.schedule.now(Chore::Audit);
        }
        Ok(())
    }

    fn audit(&mut self) {
        self.network.doubt();
        for chore in [Chore::Network, Chore::Policy, Chore::ForwardChain, Chore::Pods, Chore::Config] {
            self.schedule.now(chore);
        }
        self.schedule.within(self.by_cluster_size(AUDIT_PERIOD), Chore::Audit);
    }

    fn converge(&mut self) -> Result<()> {
        let (start, site) = (Instant::now(), self.network.site().cloned());
        self.problems.subject = self.network.peers().own().map(|own| own.subject());
        if self.network.peers().has_changed() {
            self.prober.iter_mut().for_each(|prober| prober.source.hurry(start));
            self.share_ranges();
            self.save_soon();
        }
        let outcome = self.network.converge().inspect_err(|_| self.schedule.now(Chore::Config))?;
        self.metrics.pass_duration.observe(start.elapsed().as_secs_f64());
        let (changes, took) = (outcome.changes, start.elapsed());
        if outcome.is_repair && changes > outcome.refusals.len() {
            info!(changes, ?took, "repaired the network");
            self.metrics.count_repair("network");
        } else if self.network.site() != site.as_ref() {
            let advert = self.network.site().map(|site| site.advert.to_text()).unwrap_or_default();
            info!(peers = self.network.served_peers(), changes, ?took, %advert, "set up the network");
            let endpoints = [site.as_ref(), self.network.site()].map(|site| site.map(|it| &it.advert.addresses));
            if matches!(endpoints, [Some(old), Some(new)] if old != new) {
                self.api.reconnect();
            }
            [Chore::ForwardChain, Chore::Config].into_iter().for_each(|chore| self.schedule.now(chore));
            self.save_soon();
        } else if changes > 0 {
            debug!(changes, ?took, "followed a change of nodes");
        }
        if self.problems.has(Topic::Network) {
            self.schedule.now(Chore::Config);
        }
        let cluster_size = self.network.peers().iter().len();
        outcome.warnings.into_iter().for_each(|warning| self.problems.report_peer(warning, cluster_size));
        if outcome.is_complete || !outcome.refusals.is_empty() {
            self.report(Topic::Routes, outcome.refusals.into_iter().next().map(Into::into));
        }
        let probing = self.fit_prober();
        self.report(Topic::Probes, probing.err());
        Ok(())
    }

    fn fit_prober(&mut self) -> Result<()> {
        if self.prober.as_ref().zip(self.network.site()).is_some_and(|(prober, site)| prober.source.fits(site)) {
            return Ok(());
        }
        self.prober = None;
        self.prober = Prober::open(&self.network, Instant::now())?.map(Bell::new).transpose()?;
        Ok(())
    }

    fn open_forward_chain(&mut self) -> Result<()> {
        let Some(site) = self.network.site() else { return Ok(()) };
        if forward_chain::open(self.network.netfilter(), site)? {
            info!("the FORWARD policy of iptables is DROP; let pod traffic through");
            self.metrics.count_repair("forward-chain");
        }
        let obstacle = forward_chain::legacy_obstacle(site)?;
        self.report(Topic::LegacyIptables, obstacle.map(|message| Error::unfit("ForwardingBlocked", message)));
        Ok(())
    }

    fn tend_pods(&mut self) -> Result<()> {
        self.police.must_recount = true;
        self.schedule.now(Chore::Policy);
        let tended = pods::tend(&self.node)?;
        for record in &tended.restored {
            info!("restored the rules or routes of {record}");
            self.metrics.count_repair("pod");
        }
        tended.reclaimed.iter().for_each(|record| info!("reclaimed what {record} had left"));
        self.metrics.reclaimed_pods.inc_by(tended.reclaimed.len() as u64);
        self.metrics.pods.set(tended.live as i64);
        if tended.busy > 0 {
            self.schedule.within(RETRY / 2, Chore::Pods);
        }
        tended.failures.into_iter().next().map_or(Ok(()), |failure| Err(failure.into()))
    }

    /// The config is what makes the node Ready, so it is written only when all else is in place.
    /// Returns whether that is so.
    fn write_config(&mut self) -> Result<bool> {
        let own = self.network.peers().own().filter(|_| self.network.is_current());
        let site = self.network.site().filter(|site| own.is_some_and(|own| own.ranges == site.ranges));
        let Some(site) = site.filter(|_| !self.problems.has(Topic::Network)) else {
            // The Node has been created anew, and the range in the config may be another node's by now.
            if own.is_some_and(|own| runtime_files::is_for_other_ranges(&self.folders, &own.ranges)) {
                runtime_files::remove(&self.folders)?;
                info!("removed the CNI config, since its range is no longer this node's");
            }
            return Ok(false);
        };
        if !self.police.has_converged {
            return Ok(false);
        }
        if !self.has_installed || !cni_config::has_plugins(&self.folders) {
            cni_config::install_plugins(&self.folders)?;
            self.has_installed = true;
        }
        let held = old_leases::held(self.node.rtnl()?, &site.ranges)?;
        let config = cni_config::cni_config(&site.ranges, site.advert.mtu, &held, site.advert.isolation);
        if config.is_err() {
            runtime_files::remove(&self.folders)?;
        }
        runtime_files::write(&self.folders, &config?)?;
        let shadowing = runtime_files::shadowing(&self.folders)?;
        self.report(Topic::OtherConfig, shadowing.map(|message| Error::unfit("OtherConfigWins", message)));
        Ok(true)
    }

    pub(super) fn save(&mut self) -> Result<()> {
        self.metrics.measure(&self.network);
        let mut advert = self.network.site().map(|site| site.advert.clone());
        let mut nodes: Vec<_> = self.network.peers().iter().map(|(_, node)| node).collect();
        // Until there is a list, what was saved is all that anyone has.
        let earlier = if nodes.is_empty() { Saved::read(&self.node.store)? } else { None };
        if let Some(earlier) = &earlier {
            (advert, nodes) = (earlier.advert.clone(), earlier.nodes.iter().collect());
        }
        if let Some(own) = self.refused_node.as_ref().filter(|_| nodes.is_empty()) {
            nodes.push(own);
        }
        let mut saved = Saved::new(self.network.settings().clone(), advert, self.problems.list(), nodes);
        saved.isolated.clone_from(&self.isolated);
        saved.write(&self.node.store)
    }
}
