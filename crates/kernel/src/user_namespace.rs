//! Privilege over namespaces of one's own, which needs none over the machine.

use std::fs;

use rustix::process::{getegid, geteuid};
use rustix::thread::{CapabilitySet, UnshareFlags, capabilities, unshare_unsafe};

use crate::error::{Attempt, Result};

/// Whether this process may make namespaces and configure links without a user namespace.
pub fn is_privileged() -> bool {
    let needed = CapabilitySet::SYS_ADMIN | CapabilitySet::NET_ADMIN;
    // Anyone but root loses capabilities on starting a program, such as a plugin.
    geteuid().is_root() && capabilities(None).is_ok_and(|held| held.effective.contains(needed))
}

/// Moves the process for good into a new network namespace, as root of a new user namespace that owns it.
///
/// The process must have only one thread.
pub fn enter() -> Result<()> {
    let (user, group) = (geteuid().as_raw(), getegid().as_raw());
    // Both at once, because there is no way back to a network namespace that the old user namespace owns.
    // SAFETY: only unsharing the descriptor table can break Rust's assumptions.
    unsafe { unshare_unsafe(UnshareFlags::NEWUSER | UnshareFlags::NEWNET) }
        .doing(|| "create a user namespace".into())?;
    let maps = [("setgroups", "deny".into()), ("uid_map", format!("0 {user} 1")), ("gid_map", format!("0 {group} 1"))];
    maps.into_iter().try_for_each(|(file, text)| {
        fs::write(format!("/proc/self/{file}"), text).doing(|| format!("write {file} of a new user namespace"))
    })
}
