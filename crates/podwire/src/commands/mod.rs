//! The command line: one module for each command.

mod install_cni;
mod network_flags;
mod run;
mod trial;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::output;

/// The status with which clap, too, answers wrong usage.
const WRONG_USAGE: u8 = 2;

/// The whole pod network of a Kubernetes cluster in two small programs.
#[derive(Debug, Parser)]
#[command(version, max_term_width = 120, after_help = "New here? `podwire try` shows it at work and changes nothing.")]
pub struct Podwire {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    Try(trial::Try),
    Run(run::Run),
    InstallCni(install_cni::InstallCni),
}

impl Podwire {
    pub fn execute(self) -> ExitCode {
        let outcome = match self.command {
            Command::Try(command) => command.execute(),
            Command::Run(command) => return command.execute(),
            Command::InstallCni(command) => command.execute(),
        };
        outcome.inspect_err(|error| output::complain(error)).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
    }
}
