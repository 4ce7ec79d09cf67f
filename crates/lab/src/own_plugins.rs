//! Our plugins, with nothing installed.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

use tempfile::TempDir;

use crate::{Error, Result, host};

/// A temporary folder in which each plugin's name leads to the running program.
pub(crate) struct OwnPlugins(TempDir);

impl OwnPlugins {
    pub fn link() -> Result<Self> {
        // This path holds even if the program's own is replaced meanwhile, or hidden by the sandbox.
        let program = own_process()?.join("exe");
        let parent = host::run_folder()?;
        let link = || -> io::Result<_> {
            let folder = TempDir::with_prefix_in("plugins-", parent)?;
            plugins::NAMES.iter().try_for_each(|name| symlink(&program, folder.path().join(name)))?;
            Ok(Self(folder))
        };
        link().map_err(Error::cannot(format!("link the built-in plugins in {}", parent.display())))
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }
}

/// What `/proc/self` means to this process, in words that mean the same to its children.
pub(crate) fn own_process() -> Result<PathBuf> {
    fs::canonicalize("/proc/self").map_err(Error::cannot("find this process in /proc"))
}
