//! The plugins' speed targets, measured by `tools/bench/pod-setup`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, io};

use anyhow::{Context, Result};
use serde::Deserialize;

use super::chart::{self, Group};
use super::table::{Row, Table, Target};
use crate::{dist, setup, shell};

const REFERENCE: &str = "reference";
/// `tools/bench/floor.c`, which makes only the system calls that an ADD needs.
const FLOOR: &str = "floor";
const FLOOR_SCENARIOS: [&str; 4] = ["plain", "ptp", "dual", "full"];
/// Our plugins under the reference's configuration, and the all-in-one `podwire` type.
const OURS: [&str; 2] = ["chained", "merged"];

/// The measure, its scenario and metric, and how many times better than the reference each of [`OURS`] must be.
const SPEED_TARGETS: &[(&str, &str, &str, [f64; 2])] = &[
    ("ADD", "plain", "add_wall_median_ms", [4.0, 7.0]),
    ("ADD", "ptp", "add_wall_median_ms", [4.0, 7.0]),
    ("ADD", "dual", "add_wall_median_ms", [5.5, 9.0]),
    ("ADD", "full", "add_wall_median_ms", [18.0, 35.0]),
    ("ADD", "podman", "add_wall_median_ms", [10.0, 10.0]),
    ("Burst of ADDs", "full", "burst_add_wall_ms", [25.0, 40.0]),
    ("DEL CPU", "plain", "del_cpu_median_ms", [4.0, 6.0]),
    ("DEL", "full", "del_wall_median_ms", [2.5, 5.0]),
];

#[derive(Deserialize)]
struct Report {
    kernel: String,
    cpus: u32,
    pods: u32,
    burst: u32,
    /// By scenario, then by contender.
    scenarios: BTreeMap<String, BTreeMap<String, Outcome>>,
}

#[derive(Deserialize)]
struct Outcome {
    metrics: BTreeMap<String, f64>,
}

impl Report {
    fn get(&self, scenario: &str, contender: &str, metric: &str) -> Result<f64> {
        let value = self.scenarios.get(scenario).and_then(|outcomes| outcomes.get(contender)?.metrics.get(metric));
        value.copied().with_context(|| format!("the report has no {metric} of {contender} in {scenario}"))
    }

    /// The largest value in any scenario.
    fn worst(&self, contender: &str, metric: &str) -> Result<f64> {
        self.scenarios.keys().try_fold(0.0, |worst, scenario| Ok(self.get(scenario, contender, metric)?.max(worst)))
    }
}

/// Runs the benchmark on the binaries in `dist`, and leaves every metric in `results` as JSON.
pub fn run(dist: &Path, results: &Path, quick: bool) -> Result<Table> {
    let reference = setup::reference_plugins()?;
    let plugins = super::install_plugins(dist, results)?;
    let contenders = [(REFERENCE, reference.as_path()), (OURS[0], &plugins), (OURS[1], &plugins)];
    let size: &[_] = if quick { &["--quick"] } else { &["--pods", "110"] };
    let compared = measure(&contenders, size, &results.join("pod-setup.json"))?;
    // Growth needs a fuller node, but neither the reference, which would take most of the time, nor bursts.
    let size = ["--pods", if quick { "20" } else { "250" }, "--burst", "1", "--rounds", "1"];
    let filled = measure(&contenders[1..], &size, &results.join("pod-setup-growth.json"))?;
    let (floor, merged) = (build_floor(results)?, format!("--merged={FLOOR}=podwire"));
    let mut size = vec!["--pods", if quick { "8" } else { "110" }, "--burst", "1", "--rounds", "1", &merged];
    size.extend(FLOOR_SCENARIOS.iter().flat_map(|scenario| ["--scenario", scenario]));
    let floored = measure(&[(FLOOR, &floor), contenders[2]], &size, &results.join("pod-setup-floor.json"))?;

    fs::write(results.join("pod-setup.svg"), draw(&compared)?)?;
    let mut table = tabulate(&compared, &filled, fs::metadata(dist.join("podwire-cni"))?.len())?;
    for scenario in FLOOR_SCENARIOS {
        let [floor, ours] = [FLOOR, OURS[1]].map(|who| floored.get(scenario, who, "add_wall_median_ms"));
        let measure = format!("ADD, `{scenario}`, with the floor as the reference");
        table
            .rows
            .push(Row { contender: OURS[1], ..Row::new(&measure, " ms", Some(floor?), ours?, Target::Share(1.25)) });
    }
    Ok(table)
}

/// Returns a folder in which it is the plugin `podwire`.
fn build_floor(results: &Path) -> Result<PathBuf> {
    let (folder, source) = (results.join(FLOOR), shell::repository("tools/bench/floor.c"));
    shell::empty_folder(&folder)?;
    shell::run(Command::new("cc").args(["-O2", "-static", "-o"]).arg(folder.join("podwire")).arg(source))?;
    Ok(folder)
}

fn measure(contenders: &[(&str, &Path)], size: &[&str], json: &Path) -> Result<Report> {
    let mut command = Command::new(shell::repository("tools/bench/pod-setup"));
    for (name, dir) in contenders {
        command.arg(format!("--bin-dir={name}={}", dir.display()));
    }
    command.arg(format!("--merged={}=podwire", OURS[1])).args(size).arg("--json").arg(json);
    shell::run(command.stdout(io::stderr()))?;
    Ok(serde_json::from_slice(&fs::read(json)?)?)
}

fn draw(report: &Report) -> Result<String> {
    let bars = |scenario: &String| -> Result<_> {
        let times = [REFERENCE, OURS[0], OURS[1]]
            .into_iter()
            .map(|who| Ok((who, report.get(scenario, who, "add_wall_median_ms")?)));
        Ok(Group { name: scenario.clone(), bars: times.collect::<Result<_>>()? })
    };
    let groups = report.scenarios.keys().map(bars).collect::<Result<Vec<_>>>()?;
    Ok(chart::bars("The time that ADD takes, each beside the reference plugins' own", " ms", &groups))
}

fn tabulate(compared: &Report, filled: &Report, plugin_bytes: u64) -> Result<Table> {
    let mut rows = Vec::new();
    // Adds a row for each of our contenders. `figure` gives the value of one of them, or of the reference.
    let mut add = |measure: String, unit, targets: [Target; 2], figure: &dyn Fn(&str) -> Result<f64>| -> Result<()> {
        let baseline = figure(REFERENCE).ok();
        for (contender, target) in OURS.into_iter().zip(targets) {
            rows.push(Row { measure: measure.clone(), contender, unit, baseline, ours: figure(contender)?, target });
        }
        Ok(())
    };
    for &(measure, scenario, metric, times) in SPEED_TARGETS {
        let figure = |who: &str| compared.get(scenario, who, metric);
        add(format!("{measure}, `{scenario}`"), " ms", times.map(Target::TimesBetter), &figure)?;
    }
    let reply = |who: &str| compared.get("dual", who, "reply_max_ms");
    add("Slowest first reply, `dual`".into(), " ms", [Target::AtMost(50.0); 2], &reply)?;
    let rss = |who: &str| Ok(compared.worst(who, "peak_rss_kib")? / 1024.0);
    add("Peak RSS".into(), " MiB", [Target::TimesBetter(2.0); 2], &rss)?;
    let growth = |who: &str| filled.worst(who, "add_cpu_growth");
    add(format!("ADD CPU, pod {} against the first", filled.pods), "x", [Target::AtMost(1.3); 2], &growth)?;
    let detached = |who: &str| compared.worst(who, "detached_processes");
    add("Processes that outlive a call".into(), "", [Target::AtMost(0.0); 2], &detached)?;
    rows.push(Row {
        measure: "Size of `podwire-cni`".into(),
        contender: "both",
        unit: " MB",
        baseline: None,
        ours: plugin_bytes as f64 / 1e6,
        target: Target::AtMost(dist::PLUGIN_SIZE_LIMIT as f64 / 1e6),
    });

    let Report { kernel, cpus, pods, burst, .. } = compared;
    let caption = format!(
        "Linux {kernel}, {cpus} CPUs, {pods} pods, bursts of {burst}. Times are medians, by the clock unless marked \
         CPU. A row that names no scenario shows the worst of them."
    );
    Ok(Table { caption, baseline: "Reference", rows })
}
