//! Which config wins, whether its plugins can serve it, and what the agent has to say.

use std::time::Duration;

use runtime::validate::{self, Severity as Validity};
use runtime::{Folder, Runtime};

use super::{Outcome, Report, Scene, Severity, list, quoted};

/// For each plugin to print its versions.
const PATIENCE: Duration = Duration::from_millis(700);

pub fn check(scene: &Scene, report: &mut Report) -> Outcome {
    let (conf, bin) = (&scene.options.cni_conf_dir, &scene.options.cni_bin_dir);
    // Some runtimes pass over a broken file, and others stop at it.
    let winner = scene.network().and_then(|network| network.file.as_deref());
    for broken in &Folder::read(conf)?.skipped {
        let comes_first = winner.is_none_or(|winner| broken.msg < winner.display().to_string());
        report.relay(if comes_first { Severity::Fault } else { Severity::Warning }, &broken.to_string());
    }
    let Some((network, file)) = scene.network().zip(winner) else {
        let cure = Folder::mix_up(conf, [("--cni-bin-dir", bin.as_path())]);
        let cure = cure.unwrap_or("install a pod network, or give the runtime's folder as --cni-conf-dir".into());
        report.fault(format!("{} has no usable config, so no pod can start", conf.display()), cure);
        return Ok(());
    };
    for finding in validate::file(file, &Runtime::new([bin]).with_timeout(PATIENCE)) {
        let severity = if finding.severity == Validity::Error { Severity::Fault } else { Severity::Warning };
        report.relay(severity, &format!("{}, line {}: {}", finding.file.display(), finding.line, finding.message));
    }
    if !bin.join("loopback").exists() {
        let cure = format!("podwire install-cni --bin-dir {}", quoted(&bin.to_string_lossy()));
        report.warn(format!("{} has no loopback, which containerd calls for every pod", bin.display()), cure);
    }
    if let Some(file) = scene.key("subnetFile").as_str().filter(|_| scene.pools.is_empty()) {
        report.fault(format!("{file} is missing or names no subnet"), "start flanneld, which writes it");
    }
    let losers = Vec::from_iter(scene.folder.networks.iter().skip(1).filter_map(|it| Some((it, it.file.as_deref()?))));
    let delegates = network.plugins().iter().any(|plugin| plugin.kind.starts_with("multus"));
    if let Some((_, ours)) = losers.iter().find(|(it, _)| scene.agent.is_some() && *it.name == *"podwire" && !delegates)
    {
        report.fault(
            format!("{} wins over {}", file.display(), ours.display()),
            format!("rm {}", quoted(&file.to_string_lossy())),
        );
    }
    let over = if losers.is_empty() {
        String::new()
    } else {
        format!(", and not {}", list(losers.iter().map(|it| it.1.display())))
    };
    let plugins = list(network.plugins().iter().map(|plugin| &plugin.kind));
    report.conclude(format!(
        "pods use {}{over}: network {}, version {}, with {plugins}",
        file.display(),
        network.name,
        network.version
    ))
}

pub fn check_agent(scene: &Scene, report: &mut Report) -> Outcome {
    let status = scene.agent.as_ref().ok_or("no podwire agent has run here")?;
    if !status.agent_running {
        report.fault("the agent is not running, so nothing follows changes".into(), "see the podwire pod of this node");
    }
    let is_set_up = status.node.as_ref().is_some_and(|node| node.backend.is_some());
    status
        .problems
        .iter()
        .for_each(|problem| report.relay(if is_set_up { Severity::Warning } else { Severity::Fault }, problem));
    report.conclude("it is running".into())
}
