//! The agent's loop.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cluster::{Api, Collection, Readiness, Recorder, until};
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use store::{Leases, Store};
use tracing::{info, warn};

use super::site::{self, Site, Wish};
use super::{WindowsSettings, cni_config, routes, source_vip};
use crate::charge::Charge;
use crate::node::{NODES, Versioned};
use crate::peers::Peers;
use crate::problems::{Problems, Topic};
use crate::publish::{Publisher, unpublished};
use crate::{Error, Folders, Isolation, Result, Settings, plan, runtime_files};

const RETRY: Duration = Duration::from_secs(1);
const AUDIT_PERIOD: Duration = Duration::from_secs(15);
/// A range must hold its own address, the gateway, the host's or kube-proxy's, a pod and the broadcast address.
const FEWEST_HOST_BITS: u8 = 3;

/// The node daemon. Stopping it changes nothing on the node.
pub struct Agent {
    api: Api,
    orders: Arc<Orders>,
    peers: Peers,
    site: Option<Site>,
    problems: Problems,
    readiness: Readiness,
    served_nodes: Gauge,
}

struct Orders {
    settings: Settings,
    windows: WindowsSettings,
    folders: Folders,
    clears_leftovers: bool,
}

impl Agent {
    /// With `clears_leftovers` it will delete an HNS network that is in the way, and its pods' endpoints.
    pub fn new(
        api: Api,
        (settings, windows): (Settings, WindowsSettings),
        folders: Folders,
        clears_leftovers: bool,
        registry: &mut Registry,
    ) -> Result<Self> {
        site::check(&settings)?;
        if settings.mtu.is_some() {
            warn!("--mtu has no effect on Windows, where pods have the adapter's, less the tunnel's headers");
        }
        let (registry, readiness) = (registry.sub_registry_with_prefix("podwire_agent"), Readiness::default());
        let served_nodes = Gauge::default();
        registry.register("served_nodes", "Other nodes that are served", served_nodes.clone());
        Ok(Self {
            problems: Problems::new(Recorder::new(&api, "podwire", registry), readiness.clone()),
            peers: Peers::new(&settings.node_name, settings.backend),
            orders: Arc::new(Orders { settings, windows, folders, clears_leftovers }),
            site: None,
            api,
            readiness,
            served_nodes,
        })
    }

    /// It is ready when a pod's ADD would work.
    pub fn readiness(&self) -> Readiness {
        self.readiness.clone()
    }

    /// Runs until `stop` completes.
    pub async fn run(mut self, stop: impl Future<Output = ()>) -> Result<()> {
        tokio::select! {
            outcome = self.serve() => outcome,
            () = pin!(stop) => Ok(()),
        }
    }

    async fn serve(&mut self) -> Result<()> {
        let _charge = Charge::wait_for(&Store::from_env()).await?;
        let mut nodes = Collection::new(&self.api, NODES).follow::<Versioned>();
        let (mut publisher, mut due) = (Publisher::new(self.api.clone()), None);
        loop {
            if self.peers.has_changed() || due.is_some_and(|due| due <= Instant::now()) {
                let is_sound = self.pass().await;
                due = Some(Instant::now() + if is_sound { AUDIT_PERIOD } else { RETRY });
            }
            if let Some((own, site)) = self.peers.own().zip(self.site.as_ref()) {
                publisher.publish(own, &site.advert, self.problems.obstacle().is_none());
            }
            tokio::select! {
                Some(change) = nodes.recv() => {
                    self.peers.see(change.map(|it| it.node));
                    while let Ok(change) = nodes.try_recv() {
                        self.peers.see(change.map(|it| it.node));
                    }
                    due = due.or(Some(Instant::now()));
                }
                outcome = publisher.finished() => {
                    self.problems.set(Topic::Publishing, outcome.err().map(unpublished));
                }
                () = until(due) => {}
            }
        }
    }

    /// Returns whether all of it worked.
    async fn pass(&mut self) -> bool {
        self.peers.take_changed();
        self.problems.subject = self.peers.own().map(|own| own.subject());
        self.problems.set(Topic::Start, None);
        self.say_that_nothing_is_enforced();
        let earlier = self.site.take();
        let site = match self.settle().await {
            Ok(site) => self.site.insert(site).clone(),
            Err(error) => {
                self.problems.set(Topic::Network, Some(error));
                return false;
            }
        };
        self.problems.set(Topic::Network, None);
        let is_new = earlier.is_none_or(|earlier| earlier.network.id != site.network.id);
        if is_new {
            info!(advert = %site.advert.to_text(), "set up the network");
            // Moving the host's address to the network's switch breaks connections without a word.
            self.api.reconnect();
        }

        let mut warnings = Vec::new();
        let plans =
            self.peers.iter().filter_map(|(name, _)| plan::peer(&self.peers, name, &site.advert, &mut warnings));
        let peers: Vec<_> = plans.collect();
        warnings.into_iter().for_each(|warning| self.problems.report_peer(warning, self.peers.iter().len()));
        self.served_nodes.set(peers.len() as i64);

        let is_first = is_new || self.problems.has(Topic::Config);
        let (routed, configured) = self
            .blocking(move |orders| {
                (routes::converge(&site, &peers, orders.settings.vxlan_id), orders.configure(&site, is_first))
            })
            .await;
        if let Ok(changes @ 1..) = routed {
            info!(changes, "changed the ways to other nodes");
        }
        let is_sound = routed.is_ok() && configured.is_ok();
        self.problems.set(Topic::Routes, routed.err());
        let shadowing = configured.as_ref().ok().cloned().flatten();
        self.problems.set(Topic::OtherConfig, shadowing.map(|message| Error::unfit("OtherConfigWins", message)));
        self.problems.set(Topic::Config, configured.err());
        is_sound
    }

    async fn settle(&self) -> Result<Site> {
        if let Some(own) =
            self.peers.own().filter(|own| runtime_files::is_for_other_ranges(&self.orders.folders, &own.ranges))
        {
            // The Node has been created anew, and the range in the config may be another node's by now.
            runtime_files::remove(&self.orders.folders)?;
            info!(ranges = ?own.ranges, "removed the CNI config, since its range is no longer this node's");
        }
        let own = plan::own(&self.peers, &self.orders.settings.node_name, FEWEST_HOST_BITS)?.clone();
        self.blocking(move |Orders { settings, windows, clears_leftovers, .. }| {
            Wish { settings, name: &windows.network, own: &own, clears_leftovers: *clears_leftovers }.fulfil()
        })
        .await
    }

    fn say_that_nothing_is_enforced(&mut self) {
        let isolation = self.orders.settings.isolation;
        if isolation != Isolation::Flat && self.problems.subject.is_some() && !self.problems.has(Topic::IgnoredPolicies)
        {
            let problem =
                format!("--isolation {isolation} is not enforced on Windows: no policy restricts this node's pods");
            let message = format!("{problem}; keep pods that need one on Linux nodes");
            self.problems.set(Topic::IgnoredPolicies, Some(Error::unfit("NetworkPolicyNotEnforced", message)));
        }
    }

    /// A call to HNS can take a minute, in which the probes must still be answered.
    async fn blocking<T: Send + 'static>(&self, work: impl FnOnce(&Orders) -> T + Send + 'static) -> T {
        let orders = self.orders.clone();
        let joined = tokio::task::spawn_blocking(move || work(&orders)).await;
        joined.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
    }
}

impl Orders {
    /// Makes the node fit for pods, and says so if another config would win over ours.
    fn configure(&self, site: &Site, is_first: bool) -> Result<Option<String>> {
        let (node, network, plugin) =
            (store::Node::new(Store::from_env()), &self.windows.network, cni_config::plugin(site));
        if is_first || !self.folders.bin.join(plugin).with_extension("exe").exists() {
            runtime_files::install(&self.folders, &[plugin])?;
        }
        if is_first {
            // A reboot takes the pods and leaves their leases.
            node.reclaim(network, &mut Leases::open(&node.store, network, &source_vip::lease_folder(network))?)?;
        }
        if self.settings.backend.has_tunnel() {
            source_vip::ensure(&node.store, network, site)?;
        }
        runtime_files::write(&self.folders, &cni_config::cni_config(&self.settings, &self.windows, site))?;
        runtime_files::shadowing(&self.folders)
    }
}
