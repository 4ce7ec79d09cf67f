//! What the agent keeps in the runtime's folders: plugins, and the config that makes a node Ready.

use std::fs;
use std::path::{Path, PathBuf};

use ipnet::IpNet;
use serde_json::Value;
use tracing::info;

use crate::{Folders, Result};

const FILE: &str = "10-podwire.conflist";

pub fn path(folders: &Folders) -> PathBuf {
    folders.conf.join(FILE)
}

/// Installs or upgrades our plugin under these names.
pub fn install(folders: &Folders, names: &[&str]) -> Result<()> {
    for change in install::install(&folders.bin, &install::source()?, names)? {
        if change.action != install::Action::Unchanged {
            info!(name = change.name, action = ?change.action, folder = ?folders.bin, "installed a plugin");
        }
    }
    Ok(())
}

/// Removes the config, and returns whether it was there.
pub fn remove(folders: &Folders) -> Result<bool> {
    Ok(files::remove(&path(folders)).map_err(store::Error::file("remove", &path(folders)))?)
}

/// Writes the config, unless it is there.
pub fn write(folders: &Folders, config: &Value) -> Result<()> {
    let (path, text) = (path(folders), format!("{config:#}\n"));
    if fs::read(&path).is_ok_and(|present| present == text.as_bytes()) {
        return Ok(());
    }
    files::replace(&path, text.as_bytes()).map_err(store::Error::file("write", &path))?;
    info!(?path, "wrote the CNI config");
    Ok(())
}

/// Whether our config is there, and gives out addresses from anywhere but `ranges`.
pub fn is_for_other_ranges(folders: &Folders, ranges: &[IpNet]) -> bool {
    let config: Value =
        fs::read(path(folders)).ok().and_then(|text| serde_json::from_slice(&text).ok()).unwrap_or_default();
    let mut sets = config["plugins"][0]["ipam"]["ranges"].as_array().into_iter().flatten();
    sets.any(|set| !ranges.iter().any(|range| set[0]["subnet"] == range.to_string()))
}

/// The configs other than ours, in the order in which a runtime tries them.
pub fn others(conf: &Path) -> Result<Vec<PathBuf>> {
    let is_config = |name: &String| name != FILE && [".conf", ".conflist", ".json"].iter().any(|it| name.ends_with(it));
    let names = files::list(conf).map_err(store::Error::file("list", conf))?;
    Ok(names.into_iter().filter(is_config).map(|name| conf.join(name)).filter(|it| it.is_file()).collect())
}

/// Says so if a runtime would use another config than ours.
pub fn shadowing(folders: &Folders) -> Result<Option<String>> {
    let winner = others(&folders.conf)?.into_iter().next().filter(|other| *other < path(folders));
    Ok(winner.map(|file| {
        format!("{file:?} sorts before {FILE}, so new pods use it; remove it, unless it delegates to podwire")
    }))
}
