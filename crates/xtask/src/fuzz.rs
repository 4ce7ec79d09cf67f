//! Running the targets of `crates/fuzz` under libFuzzer, on stable Rust.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::platform::Platform;
use crate::{cargo, setup, shell};

/// What libFuzzer needs to see of a program. The parsers are safe code, so no sanitiser is added.
const INSTRUMENT: &str = "--cfg fuzzing -C passes=sancov-module -C llvm-args=-sanitizer-coverage-level=3 \
    -C llvm-args=-sanitizer-coverage-inline-8bit-counters -C llvm-args=-sanitizer-coverage-pc-table \
    -C llvm-args=-sanitizer-coverage-trace-compares";

#[derive(clap::Args)]
pub struct Args {
    /// The targets, which are the folders in crates/fuzz/seeds [default: all]
    #[arg(value_name = "TARGET")]
    targets: Vec<String>,
    /// How long to run each
    #[arg(long, default_value_t = 180)]
    seconds: u32,
}

pub fn run(args: &Args) -> Result<()> {
    let seeds = shell::repository("crates/fuzz/seeds");
    let mut known = Vec::from_iter(fs::read_dir(&seeds)?.flatten().filter_map(|it| it.file_name().into_string().ok()));
    known.sort();
    ensure!(args.targets.iter().all(|target| known.contains(target)), "the targets are {}", known.join(", "));
    setup::packages(&[("g++", &["g++"])])?;
    let mut build = cargo::building("build");
    Platform::Native.aim(&mut build, INSTRUMENT)?;
    let fuzzer = cargo::build(build.args(["--profile", "fuzz", "--package", "podwire-fuzz"]))?.pop();
    let fuzzer = fuzzer.context("Cargo built no program")?.executable;

    let mut failed = Vec::new();
    for target in if args.targets.is_empty() { &known } else { &args.targets } {
        let folder = shell::repository("target/fuzzing").join(target);
        fs::create_dir_all(folder.join("corpus"))?;
        let mut command = Command::new(&fuzzer);
        command.current_dir(&folder).env("PODWIRE_FUZZ_TARGET", target).arg("corpus").arg(seeds.join(target));
        command.args(["-timeout=10", "-verbosity=0", "-print_funcs=0", "-print_final_stats=1"]);
        eprintln!("==== {target}");
        if shell::run(command.arg(format!("-max_total_time={}", args.seconds))).is_err() {
            failed.push(folder.display().to_string());
        }
    }
    ensure!(failed.is_empty(), "inputs that fail are in {}; mend the fault, and keep them as seeds", failed.join(", "));
    Ok(())
}
