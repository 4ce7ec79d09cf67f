//! End-to-end tests: real pods, started by a real kubelet and containerd and networked by podwire alone.

mod plugins;
mod traces;
mod web;

use std::process::ExitCode;

use testkit::harness::{self, Need};

fn main() -> ExitCode {
    harness::run(&[Need::Root], [plugins::tests()])
}
