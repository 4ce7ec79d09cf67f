//! Exec plugins: a program that is told a pod's names, and does the rest itself.

use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;

use cni::{AddResult, Code, Error, Result, json};
use serde::Deserialize;

use super::plugin::initialised;
use super::{NetworkPlugin, Pod, PodStatus, Setup};
use crate::sys::{self, Ending};

/// A program that takes the verbs `init`, `setup`, `teardown` and `status`.
pub struct Exec {
    name: String,
    program: PathBuf,
    setup: Option<Setup>,
}

impl Exec {
    /// Where the kubelet looked for them.
    pub const DEFAULT_FOLDER: &str = "/usr/libexec/kubernetes/kubelet-plugins/net/exec";

    /// One for each subfolder: `NAME/NAME`, or `VENDOR~NAME/NAME` for the plugin `VENDOR/NAME`.
    pub fn probe(folder: &Path) -> Vec<Self> {
        let plugin = |folder: PathBuf| {
            let name = folder.file_name()?.to_str()?.replace('~', "/");
            let program = folder.join(name.rsplit('/').next()?);
            // The same folder may hold configs, with folders of their own.
            program.exists().then_some(Self { name, program, setup: None })
        };
        let mut plugins: Vec<_> =
            fs::read_dir(folder).into_iter().flatten().flatten().filter_map(|it| plugin(it.path())).collect();
        plugins.sort_by(|a, b| a.name.cmp(&b.name));
        plugins
    }

    fn call(&self, verb: &str, pod: Option<&Pod>) -> Result<Vec<u8>> {
        let fail =
            |problem: String| Error::new(Code::PLUGIN_FAILED, format!("{verb} by plugin {}: {problem}", self.name));
        let deadline = Instant::now() + initialised(self.setup.as_ref())?.timeout;
        let mut command = Command::new(&self.program);
        command.arg(verb).args(pod.iter().flat_map(|pod| [&pod.namespace, &pod.name, pod.id.as_str()]));
        sys::prepare(command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()))?;
        let ended = command.spawn().and_then(|child| sys::supervise(child, &[], deadline));
        match ended.map_err(|cause| fail(format!("cannot run {}: {cause}", self.program.display())))? {
            ended if matches!(ended.how, Ending::Exited(status) if status.success()) => Ok(ended.stdout),
            ended => Err(fail(format!("it {}{}", ended.how, ended.last_words()))),
        }
    }
}

impl NetworkPlugin for Exec {
    fn name(&self) -> &str {
        &self.name
    }

    fn init(&mut self, setup: &Setup) -> Result<()> {
        if !sys::is_executable(&self.program)? {
            let message = format!("{} is not an executable file; run chmod +x on it", self.program.display());
            return Err(Error::new(Code::PLUGIN_FAILED, message));
        }
        self.setup = Some(setup.clone());
        self.call("init", None).map(drop)
    }

    fn set_up_pod(&self, pod: &Pod) -> Result<AddResult> {
        self.call("setup", Some(pod)).map(|_| AddResult::default())
    }

    fn tear_down_pod(&self, pod: &Pod) -> Result<()> {
        self.call("teardown", Some(pod)).map(drop)
    }

    fn pod_status(&self, pod: &Pod) -> Result<PodStatus> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Answer {
            api_version: Option<String>,
            kind: Option<String>,
            ip: Option<IpAddr>,
        }

        let answer = self.call("status", Some(pod))?;
        if answer.trim_ascii().is_empty() {
            return Ok(PodStatus::default());
        }
        let read = || {
            let Answer { api_version, kind, ip } = json::decode(&json::parse(&answer)?)?;
            for (key, found, wanted) in [("apiVersion", api_version, "v1beta1"), ("kind", kind, "PodNetworkStatus")] {
                if let Some(found) = found.filter(|found| found != wanted) {
                    return Err(Error::invalid_config(format!("{key} is {found:.60?}, and must be {wanted}")));
                }
            }
            Ok(PodStatus { ips: ip.into_iter().collect() })
        };
        read()
            .map_err(|error| error.with_code(Code::PLUGIN_FAILED).about(format_args!("status by plugin {}", self.name)))
    }
}
