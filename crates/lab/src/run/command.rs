//! The user's command, from its start to its exit status.

use std::io::ErrorKind;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use kernel::PrivateMounts;

use super::FAILED;
use super::resolver::RESOLV_CONF;
use super::signals::Signals;
use crate::pod::Pod;
use crate::{Result, Warn};

const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;

/// The command sees the pod's network, and the machine's files but for `resolv.conf` and `/sys`.
pub(super) fn run(mut command: Command, pod: &Pod, resolv_conf: &str, signals: &mut Signals, warn: Warn) -> Result<u8> {
    let started = PrivateMounts::with(|mounts| {
        pod.namespace.join()?;
        mounts.replace_file(RESOLV_CONF.as_ref(), resolv_conf)?;
        // Few commands look there, so where it is forbidden the rest are still worth running.
        let _ = mounts.refresh_sysfs();
        Ok(command.spawn())
    })?;
    match started {
        Ok(mut child) => {
            let status = signals.relay(&mut child)?;
            let code = status.code().and_then(|code| code.try_into().ok());
            Ok(code.or(status.signal().map(status_of_signal)).unwrap_or(FAILED))
        }
        Err(cause) => {
            warn(&format_args!("cannot run {}: {cause}", command.get_program().display()));
            Ok(if cause.kind() == ErrorKind::NotFound { NOT_FOUND } else { CANNOT_EXECUTE })
        }
    }
}

pub(super) fn status_of_signal(signal: i32) -> u8 {
    (128 + signal).try_into().unwrap_or(FAILED)
}
