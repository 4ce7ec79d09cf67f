//! A demonstration in throwaway namespaces, with real traffic: first pods on one host, and then three nodes.

mod checks;
mod nodes;
mod scene;
mod traffic;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use serde::{Serialize, Serializer};

use self::nodes::Cluster;
use self::scene::Scene;
pub use self::scene::{HOST, OUTSIDE};
use crate::host::Host;
use crate::{Result, obstacle};

/// The name of the first check on the three nodes.
pub const FIRST_NODE_CHECK: &str = nodes::STEPS[0].0;

/// How one step of the trial went.
#[derive(Clone, Debug, Serialize)]
pub struct Check {
    /// What was tried.
    pub name: &'static str,
    /// Whether it worked.
    pub ok: bool,
    /// What was seen, or what went wrong.
    pub detail: String,
    /// How long it took.
    #[serde(rename = "milliseconds", serialize_with = "as_milliseconds")]
    pub took: Duration,
}

/// Runs the trial with the plugins in `plugin_path`, or with our own if that is empty. Only ours can serve nodes.
///
/// Each check goes to `report` as it ends. An error means that there was nowhere to run them.
pub fn run(plugin_path: &[PathBuf], mut report: impl FnMut(Check) + Send) -> Result<()> {
    Host::sandbox(&[], plugin_path)?.work(|| {
        let mut scene = Scene::build(plugin_path).map_err(obstacle::suspect_modules)?;
        if checks::SET_UP.into_iter().all(|step| check(step, &mut scene, &mut report)) {
            for step in checks::WITH_PODS {
                check(step, &mut scene, &mut report);
            }
        }
        if plugin_path.is_empty() {
            let mut cluster = Cluster::build().map_err(obstacle::suspect_modules)?;
            nodes::STEPS.into_iter().all(|step| check(step, &mut cluster, &mut report));
        }
        Ok(())
    })
}

/// A name, and work on `T` that says what it saw.
type Step<T> = (&'static str, fn(&mut T) -> Result<String>);

fn check<T>((name, step): Step<T>, subject: &mut T, report: &mut impl FnMut(Check)) -> bool {
    let start = Instant::now();
    let outcome = step(subject);
    let (took, ok) = (start.elapsed(), outcome.is_ok());
    let detail = outcome.unwrap_or_else(|error| obstacle::suspect_modules(error).to_string());
    report(Check { name, ok, detail, took });
    ok
}

fn as_milliseconds<S: Serializer>(duration: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_f64(duration.as_micros() as f64 / 1000.0)
}
