//! How full the conntrack table is. The kernel is asked at each scrape.

use std::fmt;

use kernel::sysctl::Sysctl;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::gauge::ConstGauge;

#[derive(Debug)]
pub struct ConntrackMetrics;

impl Collector for ConntrackMetrics {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let metrics =
            [("conntrack_entries", "Flows that the node tracks"), ("conntrack_limit", "The most that it can")];
        for ((name, help), sysctl) in metrics.into_iter().zip(Sysctl::tracked_flows()) {
            if let Some(value) = sysctl.get() {
                ConstGauge::new(value).encode(encoder.encode_descriptor(name, help, None, MetricType::Gauge)?)?;
            }
        }
        Ok(())
    }
}
