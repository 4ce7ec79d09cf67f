//! What the daemons share: logs, the status port, and stopping.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::{Context, Result};
use clap::Args;
use cluster::Readiness;
use prometheus_client::registry::Registry;
use tokio::net::TcpListener;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::output::Format;

#[derive(Debug, Args)]
#[command(next_help_heading = "Daemon")]
pub struct DaemonFlags {
    /// Where to serve /metrics, /healthz and /readyz, such as :9620 or 127.0.0.1:9620; 0 for nowhere
    #[arg(long, value_name = "ADDRESS", default_value = "0", value_parser = bind_address)]
    metrics_bind_address: BindAddress,

    /// The form of the log, which goes to standard error
    #[arg(long, value_name = "FORMAT", value_enum, default_value_t)]
    log_format: Format,

    /// The least that is logged: error, warn, info or debug
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    log_level: LevelFilter,
}

/// Addresses to try in turn.
#[derive(Clone, Debug)]
struct BindAddress(Vec<SocketAddr>);

impl DaemonFlags {
    pub fn start_logging(&self) {
        // Libraries log the errors that they return to us, without saying what we were doing.
        let filter = Targets::new().with_target("podwire", self.log_level);
        let log =
            tracing_subscriber::fmt::layer().with_writer(io::stderr).with_target(false).log_internal_errors(false);
        let log = match self.log_format {
            Format::Text => log.boxed(),
            Format::Json => log.json().flatten_event(true).boxed(),
        };
        tracing_subscriber::registry().with(log.with_filter(filter)).init();
    }

    pub async fn serve_status(&self, registry: Registry, readiness: Readiness) -> Result<()> {
        let BindAddress(addresses) = &self.metrics_bind_address;
        let Some(first) = addresses.first() else { return Ok(()) };
        let listener = TcpListener::bind(addresses.as_slice()).await;
        let listener = listener.with_context(|| format!("--metrics-bind-address: cannot listen on {first}"))?;
        tracing::info!(address = %listener.local_addr()?, "serving metrics and health");
        cluster::serve_status(listener, registry, readiness);
        Ok(())
    }
}

fn bind_address(text: &str) -> Result<BindAddress, &'static str> {
    let addresses = match text.strip_prefix(':').map(str::parse) {
        _ if matches!(text, "" | "0") => Some(Vec::new()),
        // The first serves both families, unless the kernel has no IPv6.
        Some(port) => {
            port.ok().map(|port| vec![(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()])
        }
        None => text.replacen("localhost:", "127.0.0.1:", 1).parse().ok().map(|address| vec![address]),
    };
    addresses.map(BindAddress).ok_or("write it like :9620, 127.0.0.1:9620 or [::1]:9620")
}
