//! The flags that choose a cloud mode, named as kube-controller-manager's.

use std::env;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::builder::BoolishValueParser;
use clap::{ArgAction, Args, ValueEnum};
use cloud::gce::{self, Gce};
use controller::{CloudMode, CloudSettings, Mode, Ranges};
use http::Uri;
use http::uri::Authority;

use super::{WrongUsage, values};

#[derive(Debug, Args)]
#[command(next_help_heading = "Cloud")]
pub struct CloudFlags {
    /// Where ranges come from
    #[arg(long, value_name = "TYPE", value_enum, default_value_t)]
    cidr_allocator_type: AllocatorType,

    /// The cloud, for any type but RangeAllocator, and for routes
    #[arg(long, value_name = "NAME", value_parser = ["gce"])]
    cloud_provider: Option<String>,

    /// Keep one route in the cloud's network for each range that RangeAllocator gives
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, require_equals = true)]
    #[arg(default_value_t = false, default_missing_value = "true", value_parser = BoolishValueParser::new())]
    configure_cloud_routes: bool,

    /// The start of the names of this cluster's routes
    #[arg(long, value_name = "NAME", default_value = "kubernetes")]
    cluster_name: String,

    /// How often the cloud is read for changes that others have made [default: 1m, or up to 12m with few nodes]
    #[arg(long, visible_alias = "route-reconciliation-period", value_name = "TIME", value_parser = values::duration)]
    cloud_resync_period: Option<Duration>,

    /// The Compute Engine API; GCE_METADATA_HOST likewise replaces the metadata server
    #[arg(long, value_name = "URL", default_value = gce::ENDPOINT, value_parser = endpoint)]
    gce_api_endpoint: String,

    /// The subnet's secondary range that pods' aliases are from [default: for new aliases, the primary range]
    #[arg(long, value_name = "NAME", value_parser = label)]
    gce_secondary_range_name: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "PascalCase")]
enum AllocatorType {
    /// The flags and ClusterCIDR objects
    #[default]
    RangeAllocator,
    /// Each instance's alias range and IPv6 range, in the families of the service ranges
    CloudAllocator,
    /// --cluster-cidr; each block is made an alias range of its instance
    #[value(name = "IPAMFromCluster")]
    FromCluster,
    /// Each instance's alias range, which must be in --cluster-cidr
    #[value(name = "IPAMFromCloud")]
    FromCloud,
}

impl CloudFlags {
    /// Whether ranges have nothing to do with `--cluster-cidr`.
    pub fn needs_no_range(&self) -> bool {
        self.cidr_allocator_type == AllocatorType::CloudAllocator
    }

    /// `None` if the cloud has no part to play.
    pub fn check(&self, ranges: &Ranges) -> Result<Option<CloudSettings>, WrongUsage> {
        let refuse = |problem: &str| Err(WrongUsage(problem.into()));
        let mode = match (self.cidr_allocator_type, self.configure_cloud_routes) {
            (AllocatorType::RangeAllocator, false) => return Ok(None),
            (AllocatorType::RangeAllocator, true) => Mode::Routes,
            (_, true) => {
                return refuse("--configure-cloud-routes: alias ranges need no routes, and can have none; remove it");
            }
            (AllocatorType::CloudAllocator, _) => Mode::CloudAllocator,
            (AllocatorType::FromCluster, _) => Mode::FromCluster,
            (AllocatorType::FromCloud, _) => Mode::FromCloud,
        };
        if self.cloud_provider.is_none() {
            return refuse("--cloud-provider: alias ranges and routes need a cloud; add --cloud-provider gce");
        }
        if let (Mode::Routes, Err(cure)) = (mode, label(&self.cluster_name)) {
            return refuse(&format!("--cluster-name: {cure}"));
        }
        let (cluster_name, secondary_range) = (self.cluster_name.clone(), self.gce_secondary_range_name.clone());
        let settings = CloudSettings { mode, cluster_name, secondary_range, resync_period: self.cloud_resync_period };
        settings.check(ranges).map(|()| Some(settings)).map_err(WrongUsage::from_error)
    }

    /// Nothing is contacted yet.
    pub fn open(&self, settings: CloudSettings) -> Result<CloudMode> {
        let host =
            env::var_os("GCE_METADATA_HOST").filter(|host| !host.is_empty()).unwrap_or(gce::METADATA_HOST.into());
        let host = host.to_string_lossy();
        ensure!(
            host.parse::<Authority>().is_ok(),
            WrongUsage(format!("GCE_METADATA_HOST: write {host:?} as HOST or HOST:PORT"))
        );
        if self.gce_api_endpoint.starts_with("http:") {
            tracing::warn!("--gce-api-endpoint is plain HTTP, so anyone on the way can read the token");
        }
        Ok(CloudMode { cloud: Arc::new(Gce::new(&self.gce_api_endpoint, &host)?), settings })
    }
}

fn endpoint(text: &str) -> Result<String, String> {
    let text = format!("{}/", text.trim_end_matches('/'));
    let is_valid = text
        .parse::<Uri>()
        .is_ok_and(|url| matches!(url.scheme_str(), Some("https" | "http")) && url.query().is_none());
    if is_valid && text.ends_with("/compute/v1/") { Ok(text) } else { Err(format!("write it like {}", gce::ENDPOINT)) }
}

fn label(text: &str) -> Result<String, &'static str> {
    cloud::is_label(text).then(|| text.into()).ok_or("use lower-case letters, digits and '-', starting with a letter")
}
