//! The tiers of tests: which binaries belong to each, and how they are run.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::process::Command;
use std::time::Instant;
use std::{env, thread};

use anyhow::{Result, ensure};
use clap::ValueEnum;

use crate::cargo::{self, Artifact};
use crate::platform::Platform;
use crate::{dist, released, setup, shell, windows};

/// Crates whose own tests talk to the kernel, and so are worth repeating on another one.
const KERNEL_CRATES: &[&str] = &["host", "kernel", "podwire", "runtime"];
/// In the name of a test that needs a feature which Debian's kernel has and the machine's may lack.
const STOCK_KERNEL_ONLY: &str = "stock_kernel::";
/// Emulation is slow, so besides the crate `kernel` only the modules that ask most of it are repeated.
const REPEATED_MODULES: &[&str] = &[
    "stock_kernel",
    "all_in_one",
    "bandwidth",
    "connections",
    "devices",
    "firewall",
    "ipv6",
    "masquerade",
    "repairs",
    "sbr",
    "trial",
    "verdicts",
];
/// In the names of the tests that need a kernel to lack something, and of those that repeat a slow one with other cases.
const NOT_ON_STOCK_KERNEL: [&str; 3] = ["_on_a_lesser_kernel", "agree_on_new_", "agree_on_dozens_"];
/// In the name of the test that `cargo xtask soak` runs, and no tier.
const SOAK: &str = "soak::";
/// In the name of a test that runs the programs of the last release.
const UPGRADE: &str = "upgrade::";
/// How long one test binary may run. This is a guard against hangs, far above any real time.
const SECONDS_PER_BINARY: &str = "3000";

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

#[derive(clap::Args)]
pub struct SoakArgs {
    /// How many pods to add and delete
    #[arg(long, default_value_t = 10_000)]
    lifecycles: u32,
    /// Decides which calls are killed, and when the ruleset is flushed and the agent restarted
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Tier {
    /// Pure code and the examples in its documentation
    Unit,
    /// The real binaries on this machine's kernel, in throwaway namespaces
    Kernel,
    /// The programs for Windows, under Wine, against a stand-in for HNS
    Windows,
    /// Part of `kernel` on Debian's kernel, under emulation
    StockKernel,
    /// Real pods on real Kubernetes
    E2e,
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

    /// The slow tiers can afford a release build, so they test what is shipped.
    fn tests_release(self) -> bool {
        matches!(self, Self::StockKernel | Self::E2e)
    }

    /// Words in the names of the tests that this tier leaves out. A caller who chooses tests gets any that can run.
    fn skips(self, binary: &Artifact, rest: &[String]) -> BTreeSet<String> {
        match self {
            Self::Kernel => [STOCK_KERNEL_ONLY.into()].into(),
            Self::StockKernel => {
                let is_thinned = rest.is_empty() && binary.crate_name() != "kernel";
                let tests = is_thinned.then(|| list(binary, &[])).flatten().unwrap_or_default();
                let is_repeated =
                    |test: &String| REPEATED_MODULES.contains(&test.split("::").next().unwrap_or_default());
                tests
                    .into_iter()
                    .filter(|test| !is_repeated(test))
                    .chain(NOT_ON_STOCK_KERNEL.map(String::from))
                    .collect()
            }
            Self::E2e => rest.is_empty().then(|| SOAK.into()).into_iter().collect(),
            Self::Unit | Self::Windows => BTreeSet::new(),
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

pub fn run(args: &Args) -> Result<()> {
    let tiers = match args.tiers.as_slice() {
        [] if args.quick => &[Tier::Unit, Tier::Kernel],
        [] => Tier::value_variants(),
        tiers => tiers,
    };
    run_tiers(tiers, &args.rest, None)
}

pub fn soak(SoakArgs { lifecycles, seed }: &SoakArgs) -> Result<()> {
    let plan = assignment("PODWIRE_TEST_SOAK", format!("{lifecycles} {seed}"));
    run_tiers(&[Tier::E2e], &[SOAK.into(), "--nocapture".into()], Some(plan))
}

/// Runs every tier, even after a failure, and sums up.
fn run_tiers(tiers: &[Tier], rest: &[String], setting: Option<OsString>) -> Result<()> {
    if tiers != [Tier::Unit] {
        setup::require_root()?;
    }
    // Installing, linking a release and the early tiers each leave a core idle, so they overlap.
    let chosen = env::var_os("PODWIRE_TEST_BIN_DIR").map(std::path::absolute).transpose()?;
    let must_build = chosen.is_none() && tiers.iter().any(|tier| tier.tests_release());
    let mut release = must_build.then(|| thread::spawn(|| dist::build(Platform::Native)));
    let binaries = thread::spawn(|| cargo::build(cargo::building("test").args(["--workspace", "--no-run"])));
    let mut variables = prepare(tiers)?;
    variables.extend(chosen.map(|dir| assignment("PODWIRE_TEST_BIN_DIR", dir)).into_iter().chain(setting));
    if let Some(dir) = env::var_os("PODWIRE_TEST_RELEASE_DIR") {
        variables.push(assignment("PODWIRE_TEST_RELEASE_DIR", std::path::absolute(dir)?));
    }
    let mut binaries = binaries.join().expect("building does not panic")?;
    binaries.retain(|binary| binary.profile.test);
    binaries.sort_by_cached_key(label);
    let must_build_last = env::var_os("PODWIRE_TEST_RELEASE_DIR").is_none() && runs_upgrade(tiers, &binaries, rest);
    let mut last_release = must_build_last.then(released::start_build).transpose()?;

    let (mut summary, mut passed) = (String::new(), true);
    for &tier in tiers {
        if let Some(release) = release.take_if(|_| tier.tests_release()) {
            variables.push(assignment("PODWIRE_TEST_BIN_DIR", release.join().expect("building does not panic")?));
        }
        if let Some(build) = last_release.take_if(|_| tier == Tier::E2e) {
            variables.push(assignment("PODWIRE_TEST_RELEASE_DIR", build.join().expect("building does not panic")?));
        }
        let start = Instant::now();
        let failed = run_tier(tier, &binaries, &variables, rest);
        let verdict = if failed.is_empty() { "ok".to_owned() } else { format!("FAILED: {}", failed.join(", ")) };
        summary += &format!("{:<13}{:>5} s  {verdict}\n", tier.name(), start.elapsed().as_secs());
        passed &= failed.is_empty();
    }
    eprint!("\n{summary}");
    ensure!(passed, "some tests failed");
    Ok(())
}

fn runs_upgrade(tiers: &[Tier], binaries: &[Artifact], rest: &[String]) -> bool {
    let e2e = binaries.iter().filter(|binary| Tier::E2e.includes(binary));
    tiers.contains(&Tier::E2e) && e2e.filter_map(|binary| list(binary, rest)).flatten().any(|it| it.contains(UPGRADE))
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

    setup::programs()?;
    if tiers.contains(&Tier::E2e) || tiers.contains(&Tier::Windows) {
        setup::cluster_tools()?;
    }
    if tiers.contains(&Tier::E2e) {
        setup::promtool()?;
    }
    if tiers.contains(&Tier::Kernel) {
        variables.push(assignment("PODWIRE_TEST_FIREWALLD_DIR", setup::peers()?));
    }
    if tiers.contains(&Tier::StockKernel) || tiers.contains(&Tier::E2e) {
        setup::stock_kernel()?;
    }
    match setup::reference_plugins() {
        Ok(dir) => variables.push(assignment("PODWIRE_TEST_REFERENCE_DIR", dir)),
        // The few tests that need them say so themselves.
        Err(error) => eprintln!("going on without the reference plugins: {error}"),
    }
    if tiers.contains(&Tier::Windows) {
        if env::var_os("PODWIRE_TEST_WINDOWS_DIR").is_none() {
            variables.push(assignment("PODWIRE_TEST_WINDOWS_DIR", windows::build_for_tests()?));
        }
        variables.push(assignment("PODWIRE_TEST_WINE_PREFIX", setup::wine()?));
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
    for binary in binaries.iter().filter(|binary| tier.includes(binary)) {
        let skips = Vec::from_iter(tier.skips(binary, rest).into_iter().flat_map(|words| ["--skip".into(), words]));
        // One with nothing to run is not worth booting a guest for.
        if list(binary, &[&skips, rest].concat()).is_some_and(|tests| tests.is_empty()) {
            continue;
        }
        let mut command = tier.launcher();
        command.args(["env", "--chdir"]).arg(binary.crate_dir()).args(variables);
        command.args((tier == Tier::StockKernel).then_some("PODWIRE_TEST_SLOW=1")).arg(&binary.executable).args(skips);
        attempt(label(binary), &mut command);
    }
    if tier == Tier::Unit {
        attempt("documentation".to_owned(), cargo::command("test").args(["--workspace", "--doc", "--"]));
    }
    failed
}

/// The tests of a binary that the arguments select.
fn list(binary: &Artifact, args: &[String]) -> Option<Vec<String>> {
    let listing = shell::read(Command::new(&binary.executable).arg("--list").args(args)).ok()?;
    Some(listing.lines().filter_map(|line| line.strip_suffix(": test")).map(String::from).collect())
}

fn label(binary: &Artifact) -> String {
    format!("{} ({} {})", binary.crate_name(), binary.target.kind.join(", "), binary.target.name)
}
