//! Installing the plugins in a folder that a runtime is using, and putting back what was there.
//!
//! A name only ever changes by a rename, so a caller finds the old program or the new one, whole. Before that
//! rename, the ledger says that the new entry is ours and the old one has been kept. After a kill at any point,
//! either operation therefore finds what it needs to finish.

#![forbid(unsafe_code)]

mod entry;
mod error;
mod folder;
mod ledger;
mod program;

use std::path::{Path, PathBuf};
use std::{env, iter};

use serde::Serialize;

use crate::entry::Entry;
use crate::error::Attempt;
pub use crate::error::{Error, Result};
use crate::folder::Folder;
use crate::ledger::Ledger;
use crate::program::Program;

/// The file name of the multi-call plugin. Each plugin's name is a link to it, or on Windows a copy.
pub const PROGRAM: &str = if cfg!(windows) { "podwire-cni.exe" } else { "podwire-cni" };

/// What became of one name in the folder.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Change {
    /// The name.
    pub name: String,
    /// What was done to it.
    pub action: Action,
}

/// What an installation or a rollback did to a name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    /// It was free, and is now ours.
    Added,
    /// It was someone else's, whose file has been kept.
    Replaced,
    /// It held another build of ours.
    Upgraded,
    /// It was already as it should be.
    Unchanged,
    /// The kept file is back.
    Restored,
    /// We had added it, and it is free again.
    Removed,
    /// What is there now is not ours.
    LeftAlone,
}

/// The program to install: the [`PROGRAM`] beside the running one, or else the running one, which can stand in.
pub fn source() -> Result<PathBuf> {
    let running = env::current_exe().doing("follow", "/proc/self/exe".as_ref())?;
    Ok(Some(running.with_file_name(PROGRAM)).filter(|beside| beside.is_file()).unwrap_or(running))
}

/// Copies `source` to [`PROGRAM`] in the folder at `path`, which is made if need be, and links each of `names` to it.
pub fn install(path: &Path, source: &Path, names: &[&str]) -> Result<Vec<Change>> {
    let program = Program::open(source).doing("read", source)?;
    let folder = Folder::create(path)?;
    let mut ledger = Ledger::read(&folder)?.unwrap_or_default();

    // The program comes first, so that no link ever dangles.
    let copy = program.entry.clone();
    let alias = if cfg!(windows) { copy.clone() } else { Entry::Link(PROGRAM.into()) };
    let names = Vec::from_iter(names.iter().map(|name| format!("{name}{}", env::consts::EXE_SUFFIX)));
    let links = names.iter().map(|name| (name.as_str(), alias.clone()));
    let mut changes = Vec::new();
    for (name, wanted) in iter::once((PROGRAM, copy)).chain(links) {
        let action = match folder.entry(name)? {
            None => Action::Added,
            Some(found) if found == wanted && (name != PROGRAM || folder.is_executable(name)) => Action::Unchanged,
            Some(found) if ledger.is_ours(name, &found) => Action::Upgraded,
            // It serves as the plugin of its name, and without it there would be no command to roll back with.
            Some(Entry::File(_)) if name != PROGRAM && files::is_this_program(&path.join(name)) => Action::Unchanged,
            Some(_) => Action::Replaced,
        };
        if action != Action::Unchanged {
            ledger.claim(name, wanted);
        }
        changes.push(Change { name: name.to_owned(), action });
    }

    let due: Vec<_> = changes.iter().filter(|change| change.action != Action::Unchanged).collect();
    if !due.is_empty() {
        ledger.write(&folder)?;
    }
    for Change { name, action } in due {
        if *action == Action::Replaced {
            folder.keep(name)?;
        }
        match &alias {
            Entry::Link(target) if name != PROGRAM => folder.put_link(name, target)?,
            _ => folder.put_program(name, &program)?,
        }
    }
    Ok(changes)
}

/// Undoes every installation in the folder at `path`. If there has been none, there are no changes.
pub fn roll_back(path: &Path) -> Result<Vec<Change>> {
    let folder = Folder::open(path)?;
    let Some(ledger) = Ledger::read(&folder)? else {
        folder.tidy();
        return Ok(Vec::new());
    };

    // The program goes last, so that no link ever dangles.
    let mut names: Vec<_> = ledger.names().collect();
    names.sort_by_key(|&name| name == PROGRAM);
    let mut changes = Vec::new();
    for name in names {
        let is_foreign = match folder.entry(name) {
            Err(Error::NotAProgram(_)) => true,
            found => found?.is_some_and(|found| !ledger.is_ours(name, &found)),
        };
        let action = if is_foreign {
            Action::LeftAlone
        } else if folder.has_kept(name)? {
            folder.restore(name)?;
            Action::Restored
        } else {
            folder.remove(name)?;
            Action::Removed
        };
        changes.push(Change { name: name.to_owned(), action });
    }
    folder.forget()?;
    Ok(changes)
}
