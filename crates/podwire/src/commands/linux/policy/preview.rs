//! `podwire policy preview`.

use anyhow::Result;
use clap::Args;
use policy::Effect;
use serde_json::json;

use super::source::Source;
use crate::output::{self, Format};

const NAMED_PODS: usize = 5;

/// Say which policies will begin to bite in a cluster that has enforced none
///
/// It changes nothing, and needs nothing installed.
#[derive(Debug, Args)]
pub struct Preview {
    #[command(flatten)]
    source: Source,
}

impl Preview {
    pub fn execute(self) -> Result<()> {
        let (format, effects) = (self.source.output, self.source.read()?.effects());
        if format == Format::Json {
            return output::line(format_args!("{:#}", json!({"policies": serde_json::to_value(effects)?})));
        }
        let (biting, idle): (Vec<_>, Vec<_>) =
            effects.iter().partition(|it| !it.ingress.is_empty() || !it.egress.is_empty());
        for Effect { policy, ingress, egress, without_dns, fault } in &biting {
            output::line(policy)?;
            for (what, pods) in [
                ("limits ingress to", ingress),
                ("limits egress from", egress),
                ("leaves no way to DNS for", without_dns),
            ] {
                let more = pods.len().checked_sub(NAMED_PODS + 1).map(|more| format!(", and {} more", more + 1));
                if !pods.is_empty() {
                    output::line(format_args!(
                        "  {what} {}{}",
                        pods[..pods.len().min(NAMED_PODS)].join(", "),
                        more.unwrap_or_default()
                    ))?;
                }
            }
            fault.iter().try_for_each(|fault| {
                output::line(format_args!("  cannot be compiled, and allows nothing: {fault}"))
            })?;
        }
        if !idle.is_empty() {
            output::line(format_args!(
                "These limit no pod at present: {}",
                output::list(idle.iter().map(|it| &it.policy))
            ))?;
        }
        output::line(format_args!("{} of {} policies will bite.", biting.len(), effects.len()))
    }
}
