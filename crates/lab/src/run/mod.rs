//! Running a command in a pod network of its own.

mod attachment;
mod built_in;
mod command;
mod options;
mod plan;
mod resolver;
mod signals;

use std::process::Command;

use self::attachment::Attachment;
pub use self::options::{HairpinMode, NetworkOptions, Options, PublishedPort};
use self::plan::Plan;
use self::signals::Signals;
use crate::host::Host;
use crate::{Result, obstacle};

/// The exit status when podwire itself fails, as `env` and `timeout` have it.
pub const FAILED: u8 = 125;

/// Takes a line for the user about something that does not stop the run, or that happens after it.
pub type Warn = fn(&dyn std::fmt::Display);

/// Sets a pod up, runs `command` in it and tears it down. Returns the status to exit with, as a shell would give it.
pub fn run(options: &Options, command: Command, warn: Warn) -> Result<u8> {
    let plan = Plan::new(options, warn)?;
    let host =
        if options.sandbox { Host::sandbox(&plan.state_folders(), &plan.plugin_path)? } else { Host::machine()? };
    let mut signals = Signals::catch()?;

    let attachment = match (signals.defer(|| host.work(|| Attachment::set_up(&plan))), signals.deferred()) {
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
            if resolv_conf.nameservers.is_empty() && !options.sandbox {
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
