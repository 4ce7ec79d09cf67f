//! Sending signals, and how this process takes them. Signals are the C library's numbers.

use std::mem::MaybeUninit;
use std::process::Child;
use std::{fs, ptr};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, kill_process_group, waitid};

/// Whether this process ignores a signal, as it does SIGHUP under `nohup`.
pub fn is_ignored(signal: i32) -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: with no new action the call only writes the current one, and all zeroes is a valid action too.
    unsafe {
        libc::sigaction(signal, ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}

/// Sends a signal to a child that has not been waited for.
pub fn send(child: &Child, signal: i32) {
    if let Some(signal) = Signal::from_named_raw(signal) {
        // A child that has changed its user is beyond our reach, and there is nothing else to try.
        let _ = kill_process(Pid::from_child(child), signal);
    }
}

/// Kills the process groups led by children that threads other than the main one have started.
///
/// The main thread's children may be strangers, inherited from the program that this process ran before.
pub fn kill_children_of_threads() {
    let main = fs::read_link("/proc/self").unwrap_or_default();
    let threads = fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
    for thread in threads.filter(|thread| thread.file_name() != main) {
        let children = fs::read_to_string(thread.path().join("children")).unwrap_or_default();
        for child in children.split_whitespace().filter_map(|number| Pid::from_raw(number.parse().ok()?)) {
            // `/proc` may number processes as another PID namespace does.
            let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
            if waitid(WaitId::Pid(child), peek).is_ok() {
                let _ = kill_process_group(child, Signal::KILL);
            }
        }
    }
}
