//! Random policies, judged three ways: by a naive reading of the specification, by `explain`, and by the kernel.

#![cfg(test)]

mod generate;
mod naive;
mod verdicts;

use testkit::harness::{self, Need};

fn main() -> std::process::ExitCode {
    harness::run(&[Need::Root], [verdicts::tests(), verdicts::stock_kernel::tests()])
}
