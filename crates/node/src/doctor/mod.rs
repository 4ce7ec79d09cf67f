//! Finding what is wrong with a node's pod network, whoever's it is. Nothing is changed.
//!
//! A `Scene` is read once, and each check is a function of it in a file of its own.

mod config;
mod firewall;
mod host;
mod leases;
mod peers;
mod scene;

use std::path::PathBuf;
use std::thread;

use ipnet::IpNet;
use scene::Scene;
use serde::Serialize;

/// Where to look.
#[derive(Clone, Debug)]
pub struct Options {
    /// The runtime's folder of plugins.
    pub cni_bin_dir: PathBuf,
    /// Its folder of configs.
    pub cni_conf_dir: PathBuf,
    /// All pods' ranges, by which other nodes are found where no agent knows them.
    pub cluster_cidr: Vec<IpNet>,
    /// The most peers to probe.
    pub sample: usize,
}

/// How much a finding matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// Pods fail, or are about to.
    Fault,
    /// It may be meant, or may be harmless.
    Warning,
    /// It could not be looked at from here.
    Skipped,
    /// It was looked at, and is sound.
    Ok,
}

/// One thing that a check has found.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Finding {
    /// The check.
    pub check: &'static str,
    /// How much it matters.
    pub severity: Severity,
    /// What it is.
    pub message: String,
    /// The least that would put it right.
    pub cure: Option<String>,
}

/// What one check has found so far.
struct Report {
    check: &'static str,
    findings: Vec<Finding>,
}

type Outcome = Result<(), Box<dyn std::error::Error>>;
type Check = fn(&Scene, &mut Report) -> Outcome;

const CHECKS: [(&str, Check); 10] = [
    ("config", config::check),
    ("agent", config::check_agent),
    ("leases", leases::check),
    ("sysctls", host::check_sysctls),
    ("kernel", host::check_kernel),
    ("firewall", firewall::check),
    ("ranges", host::check_ranges),
    ("bridge", host::check_bridge),
    ("conntrack", host::check_conntrack),
    ("peers", peers::check),
];

/// Makes every check. They run at once, since some wait for plugins and some for other nodes.
pub fn examine(options: &Options) -> kernel::Result<Vec<Finding>> {
    let scene = &Scene::read(options)?;
    let run = |(check, body): (&'static str, Check)| {
        let mut report = Report { check, findings: Vec::new() };
        body(scene, &mut report).unwrap_or_else(|cause| report.skip(cause.to_string()));
        report.findings
    };
    Ok(in_parallel(CHECKS, run).concat())
}

fn in_parallel<T: Send, R: Send>(items: impl IntoIterator<Item = T>, work: impl Fn(T) -> R + Sync) -> Vec<R> {
    thread::scope(|scope| {
        let threads = Vec::from_iter(items.into_iter().map(|item| scope.spawn(|| work(item))));
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}

impl Report {
    fn add(&mut self, severity: Severity, message: String, cure: Option<String>) {
        // Names and messages come from files and from other nodes, and a terminal would obey them.
        let tame = |text: String| text.replace(char::is_control, "\u{fffd}");
        let finding = Finding { check: self.check, severity, message: tame(message), cure: cure.map(tame) };
        if !self.findings.contains(&finding) {
            self.findings.push(finding);
        }
    }

    fn fault(&mut self, message: String, cure: impl Into<String>) {
        self.add(Severity::Fault, message, Some(cure.into()));
    }

    fn warn(&mut self, message: String, cure: impl Into<String>) {
        self.add(Severity::Warning, message, Some(cure.into()));
    }

    /// For a message of ours that ends in its cure.
    fn relay(&mut self, severity: Severity, message: &str) {
        let (message, cure) =
            message.split_once("; ").map_or((message, None), |(message, cure)| (message, Some(cure.into())));
        self.add(severity, message.into(), cure);
    }

    fn skip(&mut self, reason: impl Into<String>) {
        self.add(Severity::Skipped, reason.into(), None);
    }

    /// Says that all is well, unless something is not.
    fn conclude(&mut self, summary: String) -> Outcome {
        if self.findings.iter().all(|finding| finding.severity != Severity::Fault) {
            self.add(Severity::Ok, summary, None);
        }
        Ok(())
    }
}

/// Text as one word of a command that someone may paste.
fn quoted(text: &str) -> String {
    shlex::try_quote(text).map_or_else(|_| format!("{text:?}"), String::from)
}

fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
    Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(", ")
}
