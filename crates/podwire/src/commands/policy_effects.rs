//! Saying which policies will start to block traffic.

use anyhow::Result;
use policy::{Effect, Tier};

use crate::output;

const NAMED_PODS: usize = 5;

pub fn print_effects(effects: &[Effect]) -> Result<()> {
    let (limiting, idle): (Vec<_>, Vec<_>) =
        effects.iter().partition(|it| !it.ingress.is_empty() || !it.egress.is_empty());
    for Effect { policy, tier, ingress, egress, without_dns, fault, is_audited } in &limiting {
        if *tier == Tier::NetworkPolicy {
            output::line(policy)?;
        } else {
            output::line(format_args!("{policy} (a ClusterNetworkPolicy in the tier {tier:?})"))?;
        }
        if *is_audited {
            output::line("  only reports what follows, because its namespace has podwire/policy-audit=true")?;
        }
        for (what, pods) in
            [("limits ingress to", ingress), ("limits egress from", egress), ("leaves no way to DNS for", without_dns)]
        {
            let more = pods.len().checked_sub(NAMED_PODS + 1).map(|more| format!(", and {} more", more + 1));
            if !pods.is_empty() {
                output::line(format_args!(
                    "  {what} {}{}",
                    pods[..pods.len().min(NAMED_PODS)].join(", "),
                    more.unwrap_or_default()
                ))?;
            }
        }
        if let Some(fault) = fault {
            let is_void = *tier == Tier::NetworkPolicy;
            let effect =
                if is_void { "cannot be compiled, and allows nothing" } else { "is not enforced as it is written" };
            output::line(format_args!("  {effect}: {fault}"))?;
        }
    }
    if !idle.is_empty() {
        output::line(format_args!(
            "These limit no pod at present: {}",
            output::list(idle.iter().map(|it| &it.policy))
        ))?;
    }
    let blocking = limiting.iter().filter(|it| !it.is_audited).count();
    output::line(format_args!("{blocking} of {} policies will start to block traffic.", effects.len()))
}
