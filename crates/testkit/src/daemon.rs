//! A program that runs beside a test.

use std::fs;
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

use crate::Netns;
use crate::harness::eventually;

/// It is killed when dropped, and its log is printed if the test is failing.
pub struct Daemon {
    child: Child,
    log: NamedTempFile,
}

impl Daemon {
    /// Starts a command in a network namespace.
    pub fn start(netns: &Netns, command: &mut Command) -> Self {
        let log = NamedTempFile::new().expect("a temporary file");
        let output = log.reopen().expect("the same file");
        command.stdin(Stdio::null()).stderr(output.try_clone().expect("a descriptor")).stdout(output);
        Self { child: netns.enter(|| command.spawn()).expect("a program"), log }
    }

    /// All that it has printed.
    pub fn log(&self) -> String {
        fs::read_to_string(self.log.path()).expect("a log in UTF-8")
    }

    /// Waits until it has printed `text`, and returns the rest of that line.
    #[track_caller]
    pub fn await_log(&self, text: &str) -> String {
        let find = || Some(self.log().split_once(text)?.1.split_once('\n')?.0.to_owned());
        crate::cluster::retry(&format!("the log has {text:?}"), || find().ok_or_else(String::new))
    }

    /// Sends it a signal.
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).expect("a child of ours");
    }

    /// Sends it SIGTERM, and waits for its end.
    #[track_caller]
    pub fn stop(&mut self) -> ExitStatus {
        self.signal(Signal::TERM);
        eventually("the daemon ends", || self.child.try_wait().expect("a child of ours").is_some());
        self.child.wait().expect("a child of ours")
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            eprintln!("---- process {}\n{}", self.child.id(), lines[lines.len().saturating_sub(40)..].join("\n"));
        }
    }
}
