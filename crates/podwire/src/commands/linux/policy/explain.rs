//! `podwire policy explain`.

use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use policy::Port;
use serde_json::json;

use super::source::Source;
use crate::output::{self, Format};

/// Judge one connection, and name the rule that decides it or the nearest miss
///
/// The exit status is 0 if it is allowed, 1 if it is denied, and 2 if there is no answer.
#[derive(Debug, Args)]
pub struct Explain {
    /// The client: NAMESPACE/POD, or an address
    from: String,

    /// The server: NAMESPACE/POD, or an address; for a Service, one of its pods
    to: String,

    /// The server's port, which for a Service is its targetPort
    #[arg(long, short, value_name = "N[/PROTO]")]
    port: Port,

    #[command(flatten)]
    source: Source,
}

impl Explain {
    pub fn execute(self) -> Result<ExitCode> {
        let (format, port, world) = (self.source.output, self.port, self.source.read()?);
        let (from, to) = (world.party(&self.from)?, world.party(&self.to)?);
        let explanation = world.explain(&from, &to, port)?;
        let word = |is_allowed| if is_allowed { "allowed" } else { "denied" };
        if format == Format::Json {
            let mut report = serde_json::to_value(&explanation)?;
            (report["from"], report["to"], report["port"]) =
                (json!(from.to_string()), json!(to.to_string()), json!(port.to_string()));
            output::line(format_args!("{report:#}"))?;
        } else {
            output::line(format_args!("{from} -> {to} on {port}: {}", word(explanation.is_allowed)))?;
            for (what, party, decision) in
                [("egress from", &from, &explanation.egress), ("ingress to", &to, &explanation.ingress)]
            {
                let reason = decision.reason.to_string().replace('\n', "\n    ");
                output::line(format_args!("  {what} {party}: {}\n    {reason}", word(decision.is_allowed)))?;
            }
        }
        Ok(if explanation.is_allowed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}
