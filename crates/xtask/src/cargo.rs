//! Asking Cargo to build, and learning where it put the results.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use serde::Deserialize;

use crate::shell;

/// A program that Cargo built.
#[derive(Deserialize)]
pub struct Artifact {
    pub executable: PathBuf,
    pub target: Target,
    pub profile: Profile,
    manifest_path: PathBuf,
}

#[derive(Deserialize)]
pub struct Target {
    pub name: String,
    pub kind: Vec<String>,
}

#[derive(Deserialize)]
pub struct Profile {
    pub test: bool,
}

impl Artifact {
    /// The folder of the artifact's crate.
    pub fn crate_dir(&self) -> &Path {
        self.manifest_path.parent().expect("a manifest is in a folder")
    }

    /// The name of that folder.
    pub fn crate_name(&self) -> &str {
        self.crate_dir().file_name().and_then(|name| name.to_str()).expect("a crate's folder has a plain name")
    }
}

/// A Cargo command for this workspace.
pub fn command(verb: &str) -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    command.arg(verb).current_dir(shell::repository(""));
    // `cargo run` describes xtask in these. Build scripts that watch them would run again on every switch
    // between plain Cargo and xtask.
    let describes_xtask = |name: &str| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
    for (name, _) in env::vars_os().filter(|(name, _)| name.to_str().is_some_and(describes_xtask)) {
        command.env_remove(name);
    }
    command
}

/// A Cargo command for [`build`].
pub fn building(verb: &str) -> Command {
    let mut command = command(verb);
    command.arg("--message-format=json-render-diagnostics");
    command
}

/// Runs a command from [`building`], and lists the programs among its results.
pub fn build(command: &mut Command) -> Result<Vec<Artifact>> {
    let messages = shell::read(command)?;
    // Messages about libraries and build scripts have no executable, and so do not parse.
    Ok(messages.lines().filter_map(|message| serde_json::from_str(message).ok()).collect())
}
