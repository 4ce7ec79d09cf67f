//! `cargo xtask`: the release build, the tests and the benchmarks. CONTRIBUTING.md is the manual.

mod bench;
mod cargo;
mod dist;
mod image;
mod setup;
mod shell;
mod test;

use std::process::ExitCode;

use clap::Parser;

/// Builds, tests and measures podwire.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Build the static release binaries and the image in target/dist
    Dist,
    /// Install what the tests need, and run them
    Test(test::Args),
    /// Measure a release build against its speed targets
    Bench(bench::Args),
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Dist => dist::build().map(drop),
        Task::Test(args) => test::run(&args),
        Task::Bench(args) => bench::run(&args),
    };
    if let Err(error) = outcome {
        eprintln!("error: {error:#}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
