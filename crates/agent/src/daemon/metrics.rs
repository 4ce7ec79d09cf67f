//! What the agent tells Prometheus.

use std::collections::BTreeMap;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Registry, Unit};

use crate::Network;

type By<M> = Family<[(&'static str, &'static str); 1], M>;

pub struct Metrics {
    peer_ranges: By<Gauge>,
    skipped_nodes: Gauge,
    repairs: By<Counter>,
    pub pods: Gauge,
    pub reclaimed_pods: Counter,
    pub pass_duration: Histogram,
}

impl Metrics {
    pub fn register(registry: &mut Registry) -> Self {
        let metrics = Self {
            peer_ranges: Family::default(),
            skipped_nodes: Gauge::default(),
            repairs: Family::default(),
            pods: Gauge::default(),
            reclaimed_pods: Counter::default(),
            pass_duration: Histogram::new(exponential_buckets(0.0001, 4.0, 9)),
        };
        registry.register("peer_ranges", "Other nodes' ranges, by the path to them", metrics.peer_ranges.clone());
        registry.register("skipped_nodes", "Other nodes that are not served", metrics.skipped_nodes.clone());
        registry.register("repairs", "Times that something lost was put back, by kind", metrics.repairs.clone());
        registry.register("pods", "Attachments on this node, as last counted", metrics.pods.clone());
        registry.register("reclaimed_pods", "Pods that vanished without a DEL", metrics.reclaimed_pods.clone());
        let help = "Bringing routes and rules in line with a change";
        registry.register_with_unit("pass_duration", help, Unit::Seconds, metrics.pass_duration.clone());
        metrics
    }

    pub fn count_repair(&self, kind: &'static str) {
        self.repairs.get_or_create(&[("kind", kind)]).inc();
    }

    pub fn measure(&self, network: &Network) {
        let mut counts = BTreeMap::from(["direct", "vxlan", "external", "unreachable"].map(|path| (path, 0)));
        network.paths().for_each(|(.., path)| *counts.entry(path.name()).or_default() += 1);
        counts.into_iter().for_each(|(path, count)| _ = self.peer_ranges.get_or_create(&[("path", path)]).set(count));
        let others = network.peers().iter().len().saturating_sub(1);
        self.skipped_nodes.set(others.saturating_sub(network.served_peers()) as i64);
    }
}
