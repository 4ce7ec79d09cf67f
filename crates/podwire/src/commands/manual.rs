//! `podwire completions` and `podwire man-pages`: the command line, described to other programs.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;

use super::Podwire;
use crate::output;

/// Print the script with which a shell completes podwire's commands
#[derive(Debug, clap::Args)]
pub struct Completions {
    /// The shell
    shell: Shell,
}

impl Completions {
    pub fn execute(self) -> Result<()> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Podwire::command(), "podwire", &mut script);
        output::line(String::from_utf8_lossy(&script).trim_end())
    }
}

/// Write a manual page for each command
#[derive(Debug, clap::Args)]
pub struct ManPages {
    /// Where to put them
    dir: PathBuf,
}

impl ManPages {
    pub fn execute(self) -> Result<()> {
        let written =
            fs::create_dir_all(&self.dir).and_then(|()| clap_mangen::generate_to(Podwire::command(), &self.dir));
        written.with_context(|| format!("cannot write to {}", self.dir.display()))
    }
}
