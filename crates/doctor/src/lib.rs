//! Finding what is wrong with a node's pod network, whoever's it is. Nothing is changed.
//!
//! A `Snapshot` is read once, and each check is a function of it in a file of its own. [`trace`] and [`flows`]
//! are the node's part in the commands of those names.
//!
//! This crate is internal to podwire, and any release may change its interface.

#![forbid(unsafe_code)]

mod agent_health;
mod config;
mod encryption;
mod firewall;
pub mod flows;
mod leases;
mod machine;
mod peers;
mod pings;
mod routing;
mod service_calls;
mod snapshot;
mod trace;

use std::path::PathBuf;
use std::thread;

use inspect::{Finding, Severity};
use ipnet::IpNet;
use snapshot::Snapshot;
pub use trace::trace;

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
    /// The nodes to probe in place of a sample.
    pub peers: Option<Vec<String>>,
}

/// What one check has found so far.
struct Report {
    check: &'static str,
    findings: Vec<Finding>,
}

/// Why a check has ended early.
enum Halt {
    NotApplicable(String),
    Failed(String),
}

impl<E: std::error::Error> From<E> for Halt {
    fn from(error: E) -> Self {
        Self::Failed(error.to_string())
    }
}

type Outcome = Result<(), Halt>;
type Check = fn(&Snapshot, &mut Report) -> Outcome;

const CHECKS: [(&str, Check); 14] = [
    ("config", config::check),
    ("agent", agent_health::check),
    ("rules", agent_health::check_rules),
    ("services", agent_health::check_services),
    ("leases", leases::check),
    ("sysctls", machine::check_sysctls),
    ("kernel", machine::check_kernel),
    ("firewall", firewall::check),
    ("ranges", machine::check_ranges),
    ("routing", routing::check),
    ("bridge", machine::check_bridge),
    ("conntrack", machine::check_conntrack),
    ("encryption", encryption::check),
    ("peers", peers::check),
];

/// Makes every check. They run at once, since some wait for plugins and some for other nodes.
pub fn examine(options: &Options) -> Vec<Finding> {
    let snapshot = match Snapshot::read(options) {
        Ok(snapshot) => snapshot,
        Err(halt) => {
            let mut report = Report::new("access");
            report.halt(halt);
            return report.findings;
        }
    };
    let run = |(check, body): (&'static str, Check)| {
        let mut report = Report::new(check);
        body(&snapshot, &mut report).unwrap_or_else(|halt| report.halt(halt));
        report.findings
    };
    in_parallel(CHECKS, run).concat()
}

/// The same as [`examine`], with the peers and the Services that `podwire check` has chosen.
pub fn check(options: &Options, question: &inspect::protocol::Check) -> Vec<Finding> {
    let options = Options { peers: Some(question.peers.clone()), ..options.clone() };
    let parts: [&(dyn Fn() -> Vec<Finding> + Sync); 3] =
        [&|| examine(&options), &|| service_calls::call_services(&question.services), &|| {
            service_calls::query_resolvers(&question.resolvers)
        }];
    in_parallel(parts, |part| part()).concat()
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
    fn new(check: &'static str) -> Self {
        Self { check, findings: Vec::new() }
    }

    fn add(&mut self, severity: Severity, message: String, cure: Option<String>) {
        let finding = Finding::new(self.check, severity, &message, cure.as_deref());
        if !self.findings.contains(&finding) {
            self.findings.push(finding);
        }
    }

    /// Marks what `work` finds as being about the path to this node.
    fn about_peer<T>(&mut self, peer: &str, work: impl FnOnce(&mut Self) -> T) -> T {
        self.marking(|finding| finding.peer = Some(peer.into()), work)
    }

    /// Marks the faults that `work` finds as ones that other nodes will notice too.
    fn breaking_paths<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        self.marking(|finding| finding.breaks_paths = finding.severity == Severity::Fault, work)
    }

    fn marking<T>(&mut self, mark: impl Fn(&mut Finding), work: impl FnOnce(&mut Self) -> T) -> T {
        let mut own = Self::new(self.check);
        let outcome = work(&mut own);
        for mut finding in own.findings {
            mark(&mut finding);
            if !self.findings.contains(&finding) {
                self.findings.push(finding);
            }
        }
        outcome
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

    fn halt(&mut self, halt: Halt) {
        match halt {
            Halt::NotApplicable(reason) => self.skip(reason),
            Halt::Failed(cause) => self.relay(Severity::Unknown, &cause),
        }
    }

    /// Says that all is well, unless something is not.
    fn conclude(&mut self, summary: String) -> Outcome {
        if self.findings.iter().all(|finding| finding.severity > Severity::Unknown) {
            self.add(Severity::Ok, summary, None);
        }
        Ok(())
    }
}

fn not_applicable(reason: &str) -> Halt {
    Halt::NotApplicable(reason.into())
}

/// A cure that is a command, with where to run it.
fn on_node(command: impl std::fmt::Display) -> String {
    format!("{command}  # as root on this node")
}

/// Text as one word of a command that someone may paste.
fn quoted(text: &str) -> String {
    shlex::try_quote(text).map_or_else(|_| format!("{text:?}"), String::from)
}

fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
    Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(", ")
}
