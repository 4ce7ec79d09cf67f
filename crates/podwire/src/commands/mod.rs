//! The command line: one module for each command.

mod agent;
mod cloud_flags;
mod cluster_flags;
mod cni;
mod controller;
mod daemon_flags;
mod install_cni;
mod manifest;
mod network_flags;
mod node_flags;
mod passed_flags;
mod pod;
mod policy;
mod range_flags;
mod ranges;
mod repair;
mod run;
mod status;
mod trial;
mod uninstall;
mod values;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::output;

/// The status with which clap, too, answers wrong usage.
const WRONG_USAGE: u8 = 2;

/// Flags that clap has accepted one by one, and that make no sense together.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct WrongUsage(String);

impl WrongUsage {
    fn from_error(error: impl std::error::Error) -> Self {
        Self(error.to_string())
    }
}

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
    Pod(pod::Pod),
    Cni(cni::Cni),
    InstallCni(install_cni::InstallCni),
    Manifest(manifest::Manifest),
    Controller(controller::Controller),
    Ranges(ranges::Ranges),
    Agent(agent::Agent),
    Policy(policy::Policy),
    Status(status::Status),
    Repair(repair::Repair),
    Uninstall(uninstall::Uninstall),
}

impl Podwire {
    pub fn execute(self) -> ExitCode {
        let outcome = match self.command {
            Command::Try(command) => command.execute(),
            Command::Run(command) => return command.execute(),
            Command::Pod(command) => command.execute(),
            Command::Cni(command) => command.execute(),
            Command::InstallCni(command) => command.execute(),
            Command::Manifest(command) => command.execute(),
            Command::Controller(command) => command.execute(),
            Command::Ranges(command) => command.execute(),
            Command::Agent(command) => command.execute(),
            Command::Policy(command) => return command.execute(),
            Command::Status(command) => command.execute(),
            Command::Repair(command) => command.execute(),
            Command::Uninstall(command) => command.execute(),
        };
        let Err(error) = outcome else { return ExitCode::SUCCESS };
        output::complain(&error);
        if error.is::<WrongUsage>() { WRONG_USAGE.into() } else { ExitCode::FAILURE }
    }
}
