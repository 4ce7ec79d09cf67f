//! What the agent looks after on a node besides the way to other nodes.

pub mod cni_config;
pub mod features;
pub mod foreign;
pub mod forward_chain;
pub mod old_leases;
pub mod pods;

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use crate::Result;

/// The names in a folder, sorted; none if it is missing.
pub fn list(folder: &Path) -> Result<Vec<String>> {
    let names = fs::read_dir(folder).and_then(|files| files.map(|file| Ok(file?.file_name())).collect());
    let names: Vec<_> = if_exists(names).map_err(store::Error::file("list", folder))?.unwrap_or_default();
    let mut names: Vec<_> = names.into_iter().filter_map(|name: std::ffi::OsString| name.into_string().ok()).collect();
    names.sort();
    Ok(names)
}

/// Replaces a file so that a reader, or the next boot, finds the old one or the new one, whole.
pub fn replace(path: &Path, content: &[u8]) -> Result<()> {
    // A runtime ignores this extension.
    let draft = path.with_extension("podwire-draft");
    let write = || {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let mut file = File::create(&draft)?;
        file.write_all(content).and_then(|()| file.sync_all())?;
        fs::rename(&draft, path)
    };
    Ok(write().inspect_err(|_| _ = fs::remove_file(&draft)).map_err(store::Error::file("write", path))?)
}

/// Removes a file, and returns whether it was there.
pub fn remove(path: &Path) -> Result<bool> {
    Ok(if_exists(fs::remove_file(path)).map_err(store::Error::file("remove", path))?.is_some())
}

pub fn if_exists<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(cause) if matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => Ok(None),
        other => other.map(Some),
    }
}
