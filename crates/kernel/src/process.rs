//! What a daemon needs of the system that the standard library does not offer.

use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{env, process};

use rustix::time::{ClockId, clock_gettime};

/// The time since boot. Every process agrees on it, and setting the clock does not move it.
pub fn uptime() -> Duration {
    clock_gettime(ClockId::Boottime).try_into().unwrap_or_default()
}

/// The socket that systemd has passed to this process, if it has. It can be taken once.
pub fn activated_socket() -> Option<OwnedFd> {
    static IS_TAKEN: AtomicBool = AtomicBool::new(false);
    let number = |name| env::var(name).ok()?.parse::<u32>().ok();
    let is_ours = number("LISTEN_PID")? == process::id() && number("LISTEN_FDS")? > 0;
    // SAFETY: by systemd's protocol descriptor 3 is open and has no owner, and the flag sees that it gets only one.
    (is_ours && !IS_TAKEN.swap(true, Ordering::Relaxed)).then(|| unsafe { OwnedFd::from_raw_fd(3) })
}

/// The user whose rights this process has.
pub fn user() -> u32 {
    rustix::process::geteuid().as_raw()
}
