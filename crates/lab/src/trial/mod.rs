//! A demonstration: two pods and an outside host in throwaway namespaces, and real traffic between them.

mod checks;
mod scene;
mod traffic;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use serde::{Serialize, Serializer};

use self::scene::Scene;
pub use self::scene::{HOST, OUTSIDE};
use crate::host::Host;
use crate::{Result, obstacle};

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

/// Runs the trial with the plugins in `plugin_path`, or with our own if that is empty.
///
/// Each check goes to `report` as it ends. An error means that there was nowhere to run them.
pub fn run(plugin_path: &[PathBuf], mut report: impl FnMut(Check) + Send) -> Result<()> {
    Host::sandbox(&[], plugin_path)?.work(|| {
        let mut scene = Scene::build(plugin_path).map_err(obstacle::suspect_modules)?;
        let mut check = |(name, step): checks::Step| {
            let start = Instant::now();
            let outcome = step(&mut scene);
            let (took, ok) = (start.elapsed(), outcome.is_ok());
            let detail = outcome.unwrap_or_else(|error| obstacle::suspect_modules(error).to_string());
            report(Check { name, ok, detail, took });
            ok
        };
        if checks::SET_UP.into_iter().all(&mut check) {
            for step in checks::WITH_PODS {
                check(step);
            }
        }
        Ok(())
    })
}

fn as_milliseconds<S: Serializer>(duration: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_f64(duration.as_micros() as f64 / 1000.0)
}
