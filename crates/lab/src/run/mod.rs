//! Running a command in a pod network of its own.

mod attachment;
mod built_in;
mod choice;
mod command;
mod resolver;
mod signals;

use std::process::Command;

use self::attachment::Attachment;
use self::choice::Choice;
use self::signals::Signals;
use crate::host::Host;
use crate::{NetworkOptions, PublishedPort, Result, Warn, obstacle};

/// The exit status when podwire itself fails, as `env` and `timeout` have it.
pub const FAILED: u8 = 125;

/// Where and how to wire the pod.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Use a throwaway host instead of this machine.
    pub sandbox: bool,
    /// The host's ports that lead to the pod.
    pub ports: Vec<PublishedPort>,
    /// The network.
    pub network: NetworkOptions,
}

/// Sets a pod up, runs `command` in it and tears it down. Returns the status to exit with, as a shell would give it.
pub fn run(options: &Options, command: Command, warn: Warn) -> Result<u8> {
    let choice = Choice::new(options, warn)?;
    let host = match options.sandbox {
        true => Host::sandbox(&choice.state_folders(&options.network), &options.network.program_folders())?,
        false => Host::machine()?,
    };
    let mut signals = Signals::catch()?;

    let attachment =
        match (signals.defer(|| host.work(|| Attachment::set_up(&choice, options, warn))), signals.deferred()) {
            (Ok(attachment), _) => attachment,
            (Err(error), None) => return Err(obstacle::suspect_modules(error)),
            (Err(error), Some(signal)) => {
                warn(&error);
                return Ok(command::status_of_signal(signal));
            }
        };
    let status = match signals.deferred() {
        Some(signal) => Ok(command::status_of_signal(signal)),
        None => {
            let resolv_conf = resolver::for_pod(&attachment.result);
            if resolv_conf.nameservers.is_empty() && !options.sandbox && !attachment.result.ips.is_empty() {
                warn(&"this machine knows no name server that a pod can reach; give the network a \"dns\" key");
            }
            command::run(command, &attachment.pod, &resolver::render(&resolv_conf), &mut signals, warn)
        }
    };
    match signals.defer(|| host.work(|| attachment.tear_down())) {
        Ok(()) => status,
        Err(error) => {
            warn(&error);
            status.map(|status| if status == 0 { FAILED } else { status })
        }
    }
}
