//! Asking before a plan is carried out.

use std::io::{self, IsTerminal};

use anyhow::{Result, ensure};
use clap::Args;

use super::WrongUsage;
use crate::output;

#[derive(Debug, Args)]
pub struct Consent {
    /// Only show the plan
    #[arg(long)]
    dry_run: bool,

    /// Do not ask before starting
    #[arg(long, short)]
    yes: bool,
}

impl Consent {
    /// Fails at once if there would be nobody to ask.
    pub fn check(&self) -> Result<(), WrongUsage> {
        if self.dry_run || self.yes || io::stdin().is_terminal() {
            return Ok(());
        }
        Err(WrongUsage("there is no terminal to ask on; give --yes or --dry-run".into()))
    }

    /// False in a dry run. A refusal is an error.
    pub fn is_given(&self) -> Result<bool> {
        if !self.dry_run && !self.yes {
            output::complain(&"type yes to start");
            let answer = io::stdin().lines().next().transpose()?.unwrap_or_default();
            ensure!(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()), "nothing was changed");
        }
        Ok(!self.dry_run)
    }
}
