//! What the agent tells Prometheus.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use kernel::Netfilter;
use policy::Direction;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Registry, Unit};

use crate::Network;
use crate::system::isolation::{Isolated, drops};

type By<M> = Family<[(&'static str, &'static str); 1], M>;

pub struct Metrics {
    peer_ranges: By<Gauge>,
    skipped_nodes: Gauge,
    repairs: By<Counter>,
    isolated_pods: By<Gauge>,
    refused_pods: Counter,
    admission_duration: Histogram,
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
            isolated_pods: Family::default(),
            refused_pods: Counter::default(),
            admission_duration: Histogram::new(exponential_buckets(0.0001, 4.0, 9)),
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
        registry.register("isolated_pods", "Pods that policy restricts, by direction", metrics.isolated_pods.clone());
        registry.register("refused_pods", "ADDs that could not be vouched for", metrics.refused_pods.clone());
        let help = "From an ADD's question to its answer";
        registry.register_with_unit("admission_duration", help, Unit::Seconds, metrics.admission_duration.clone());
        registry.register_collector(Box::new(Denials));
        metrics
    }

    pub fn count_admission(&self, is_admitted: bool, took: Duration) {
        self.refused_pods.inc_by((!is_admitted).into());
        self.admission_duration.observe(took.as_secs_f64());
    }

    pub fn count_isolated(&self, Isolated { egress, ingress }: &Isolated) {
        for (direction, links) in [("egress", egress), ("ingress", ingress)] {
            self.isolated_pods.get_or_create(&[("direction", direction)]).set(links.len() as i64);
        }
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

/// The kernel counts them, and is asked at each scrape.
#[derive(Debug)]
struct Denials;

impl Collector for Denials {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let help = "Packets that policy has dropped, or would have in audit mode";
        let mut family = encoder.encode_descriptor("policy_denied_packets", help, None, MetricType::Counter)?;
        let Ok(netfilter) = Netfilter::open() else { return Ok(()) };
        for direction in Direction::BOTH {
            if let Ok(packets) = drops::count(&netfilter, direction) {
                ConstCounter::new(packets).encode(family.encode_family(&[("direction", direction.to_string())])?)?;
            }
        }
        Ok(())
    }
}
