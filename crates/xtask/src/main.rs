//! `cargo xtask`: the release build, the tests and the benchmarks. CONTRIBUTING.md is the manual.

mod bench;
mod cargo;
mod dist;
mod image;
mod platform;
mod setup;
mod shell;
mod test;
mod windows;

use std::process::ExitCode;

use clap::Parser;

/// Builds, tests and measures podwire.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Build the static release binaries and the image in target/dist
    Dist(dist::Args),
    /// Install what the tests need, and run them
    Test(test::Args),
    /// Run Clippy on the code for Windows
    ClippyWindows,
    /// Measure a release build against its speed targets
    Bench(bench::Args),
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Dist(args) => dist::run(&args),
        Task::Test(args) => test::run(&args),
        Task::ClippyWindows => windows::clippy(),
        Task::Bench(args) => bench::run(&args),
    };
    if let Err(error) = outcome {
        eprintln!("error: {error:#}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
