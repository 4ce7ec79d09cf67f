//! The node on which pods are wired: this machine, or a throwaway one.

use std::path::{self, Path, PathBuf};
use std::{env, fs, io};

use kernel::{LinkChange, LinkId, MountNamespace, Namespace, PrivateMounts, Rtnl, user_namespace};

use crate::{Error, Result, obstacle};

/// Where a host's runs keep their lock and the links to our plugins.
const RUN_FOLDER: &str = "/run/podwire";
/// Where plugins keep their state unless told otherwise.
const STATE_FOLDERS: [&str; 3] = ["/var/lib/cni", "/run/cni", RUN_FOLDER];

/// The process is in the host's network namespace, but sees the host's files only during [`Host::work`].
pub(crate) enum Host {
    Machine,
    /// It has no link to anywhere, and vanishes with the process.
    Sandbox(MountNamespace),
}

impl Host {
    pub fn machine() -> Result<Self> {
        if user_namespace::is_privileged() {
            return Ok(Self::Machine);
        }
        let cure = "run this command with sudo, or add --sandbox for a throwaway host";
        Err(Error::Obstacle(format!("only root can add a pod to this machine's network; {cure}")))
    }

    /// The usual state folders and `state` start empty and live in memory, but `plugin_path` stays in sight.
    pub fn sandbox(state: &[PathBuf], plugin_path: &[PathBuf]) -> Result<Self> {
        if user_namespace::is_privileged() {
            Namespace::create()?.join()?;
            return Self::furnish(state, plugin_path);
        }
        let advice = obstacle::user_namespace_advice();
        let explain = |cause: kernel::Error| {
            let cause = io::Error::from_raw_os_error(cause.errno());
            Error::Obstacle(format!("cannot make a sandbox without root: {cause}: {advice}"))
        };
        user_namespace::enter().map_err(explain)?;
        // AppArmor may grant the namespace and withhold its capabilities.
        Self::furnish(state, plugin_path).map_err(|error| match error {
            Error::Kernel(cause) if matches!(cause.errno(), libc::EPERM | libc::EACCES) => explain(cause),
            other => other,
        })
    }

    fn furnish(state: &[PathBuf], plugin_path: &[PathBuf]) -> Result<Self> {
        Rtnl::open()?.change_link(&LinkId::loopback(), LinkChange::UP)?;
        let moved_state = env::var_os("PODWIRE_STATE_DIR").filter(|folder| !folder.is_empty());
        let state = STATE_FOLDERS
            .iter()
            .map(Path::new)
            .chain(moved_state.iter().map(Path::new))
            .chain(state.iter().map(|p| &**p));
        let plugin_path: Vec<_> = plugin_path.iter().flat_map(path::absolute).collect();
        let holds_plugins =
            |entry: &Path| plugin_path.iter().any(|folder| folder.starts_with(entry) || entry.parent() == Some(folder));
        let files = PrivateMounts::with(|mounts| {
            // Plugins read what daemons have put here, and drop lock files beside it.
            mounts.cover("/run".as_ref(), |_| true)?;
            for folder in state {
                mounts.cover(folder, holds_plugins)?;
            }
            // Our own plugins have no use for it.
            let _ = mounts.refresh_sysfs();
            mounts.namespace()
        });
        Ok(Self::Sandbox(files?))
    }

    /// Runs `work` where it sees the host's files, as do the plugins that it starts.
    pub fn work<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        match self {
            Self::Machine => work(),
            Self::Sandbox(files) => files.enter(work)?,
        }
    }
}

/// A folder for what need not outlast a reboot.
pub(crate) fn run_folder() -> Result<&'static Path> {
    fs::create_dir_all(RUN_FOLDER).map_err(Error::cannot(format!("create {RUN_FOLDER}")))?;
    Ok(RUN_FOLDER.as_ref())
}
