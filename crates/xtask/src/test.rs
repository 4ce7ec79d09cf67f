//! The tiers of tests: which binaries belong to each, and how they are run.

use std::env;
use std::ffi::OsString;
use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use crate::cargo::{self, Artifact};
use crate::{dist, setup, shell, windows};

/// Crates whose own tests talk to the kernel, and so are worth repeating on another one.
const KERNEL_CRATES: &[&str] = &["kernel", "podwire", "runtime", "store"];
/// In the name of a test that needs a feature which Debian's kernel has and the machine's may lack.
const STOCK_KERNEL_ONLY: &str = "stock_kernel::";
/// How long one test binary may run. This is a guard against hangs, far above any real time.
const SECONDS_PER_BINARY: &str = "1500";

#[derive(clap::Args)]
pub struct Args {
    /// The tiers to run [default: all]
    #[arg(value_name = "TIER")]
    tiers: Vec<Tier>,
    /// Run only the tiers `unit` and `kernel`
    #[arg(long, conflicts_with = "tiers")]
    quick: bool,
    /// Arguments for every test binary, such as a filter or --nocapture
    #[arg(last = true, value_name = "ARG")]
    rest: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Tier {
    /// Pure code and the examples in its documentation
    Unit,
    /// The real binaries on this machine's kernel, in throwaway namespaces
    Kernel,
    /// The same on Debian's kernel, under emulation
    StockKernel,
    /// Real pods on real Kubernetes
    E2e,
    /// The programs for Windows, under Wine, against a stand-in for HNS
    Windows,
}

impl Tier {
    fn includes(self, binary: &Artifact) -> bool {
        let (is_e2e, is_windows) = (binary.target.name == "e2e", binary.target.name == "windows");
        let uses_kernel = KERNEL_CRATES.contains(&binary.crate_name());
        match self {
            Self::Unit => !uses_kernel,
            Self::Kernel | Self::StockKernel => uses_kernel && !is_e2e && !is_windows,
            Self::E2e => is_e2e,
            Self::Windows => is_windows,
        }
    }

    /// A command that runs the rest of its arguments on this tier's kernel, for a bounded time.
    fn launcher(self) -> Command {
        let (program, args) = match self {
            Self::StockKernel => (shell::repository("tools/stock-kernel"), ["run", "--timeout"]),
            _ => ("timeout".into(), ["--foreground", "--kill-after=5"]),
        };
        let mut command = Command::new(program);
        command.args(args).arg(SECONDS_PER_BINARY);
        command.current_dir(shell::repository("")).env("PATH", setup::search_path());
        command
    }

    fn name(self) -> String {
        self.to_possible_value().expect("no tier is hidden").get_name().to_owned()
    }
}

/// Runs every chosen tier, even after a failure, and sums up.
pub fn run(args: &Args) -> Result<()> {
    let tiers = match args.tiers.as_slice() {
        [] if args.quick => &[Tier::Unit, Tier::Kernel],
        [] => Tier::value_variants(),
        tiers => tiers,
    };
    let variables = prepare(tiers)?;
    let mut binaries = cargo::build(cargo::building("test").args(["--workspace", "--no-run"]))?;
    binaries.retain(|binary| binary.profile.test);
    binaries.sort_by_cached_key(label);

    let (mut summary, mut passed) = (String::new(), true);
    for &tier in tiers {
        let start = Instant::now();
        let failed = run_tier(tier, &binaries, &variables, &args.rest);
        let verdict = if failed.is_empty() { "ok".to_owned() } else { format!("FAILED: {}", failed.join(", ")) };
        summary += &format!("{:<13}{:>5} s  {verdict}\n", tier.name(), start.elapsed().as_secs());
        passed &= failed.is_empty();
    }
    eprint!("\n{summary}");
    ensure!(passed, "some tests failed");
    Ok(())
}

/// Installs and builds what the tiers need, and returns the `NAME=VALUE` pairs that tell tests where it is.
fn prepare(tiers: &[Tier]) -> Result<Vec<OsString>> {
    // The guest inherits no environment, so the caller's settings are spelled out too.
    let is_setting = |name: &str| name.starts_with("PODWIRE_TEST_") || name == "RUST_BACKTRACE";
    let settings = env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_setting));
    let mut variables: Vec<_> = settings.map(|(name, value)| assignment(name, value)).collect();
    if tiers == [Tier::Unit] {
        return Ok(variables);
    }

    setup::require_root()?;
    setup::programs()?;
    if tiers.contains(&Tier::E2e) || tiers.contains(&Tier::Windows) {
        setup::cluster_tools()?;
    }
    if tiers.contains(&Tier::Windows) {
        if env::var_os("PODWIRE_TEST_WINDOWS_DIR").is_none() {
            variables.push(assignment("PODWIRE_TEST_WINDOWS_DIR", windows::build_for_tests()?));
        }
        variables.push(assignment("PODWIRE_TEST_WINE_PREFIX", setup::wine()?));
    }
    if tiers.contains(&Tier::StockKernel) {
        setup::stock_kernel()?;
    }
    match setup::reference_plugins() {
        Ok(dir) => variables.push(assignment("PODWIRE_TEST_REFERENCE_DIR", dir)),
        // The few tests that need them say so themselves.
        Err(error) => eprintln!("going on without the reference plugins: {error}"),
    }
    // The slow tiers can afford a release build, so they test what is shipped.
    let is_slow = tiers.contains(&Tier::StockKernel) || tiers.contains(&Tier::E2e);
    match env::var_os("PODWIRE_TEST_BIN_DIR") {
        Some(dir) => variables.push(assignment("PODWIRE_TEST_BIN_DIR", std::path::absolute(dir)?)),
        None if is_slow => {
            variables.push(assignment("PODWIRE_TEST_BIN_DIR", dist::build(crate::platform::Platform::Native)?))
        }
        None => {}
    }
    Ok(variables)
}

fn assignment(name: impl Into<OsString>, value: impl Into<OsString>) -> OsString {
    [name.into(), "=".into(), value.into()].into_iter().collect()
}

/// Returns the labels of the binaries that failed.
fn run_tier(tier: Tier, binaries: &[Artifact], variables: &[OsString], rest: &[String]) -> Vec<String> {
    let mut failed = Vec::new();
    let mut attempt = |label: String, command: &mut Command| {
        eprintln!("==== {}: {label}", tier.name());
        if let Err(error) = shell::run(command.args(rest)) {
            eprintln!("{error:#}");
            failed.push(label);
        }
    };
    for binary in binaries.iter().filter(|binary| tier.includes(binary) && !is_empty(binary, rest)) {
        let mut command = tier.launcher();
        command.args(["env", "--chdir"]).arg(binary.crate_dir()).args(variables);
        match tier {
            Tier::Kernel => command.arg(&binary.executable).args(["--skip", STOCK_KERNEL_ONLY]),
            Tier::StockKernel => command.arg("PODWIRE_TEST_SLOW=1").arg(&binary.executable),
            Tier::Unit | Tier::E2e | Tier::Windows => command.arg(&binary.executable),
        };
        attempt(label(binary), &mut command);
    }
    if tier == Tier::Unit {
        attempt("documentation".to_owned(), cargo::command("test").args(["--workspace", "--doc", "--"]));
    }
    failed
}

/// Whether a binary has no test that the arguments select, and so is not worth booting a guest for.
fn is_empty(binary: &Artifact, rest: &[String]) -> bool {
    let listing = shell::read(Command::new(&binary.executable).arg("--list").args(rest));
    listing.is_ok_and(|listing| !listing.lines().any(|line| line.ends_with(": test")))
}

fn label(binary: &Artifact) -> String {
    format!("{} ({} {})", binary.crate_name(), binary.target.kind.join(", "), binary.target.name)
}
