//! What the agent looks after on a node besides the way to other nodes.

pub mod cni_config;
pub mod features;
pub mod foreign;
pub mod forward_chain;
pub mod old_leases;
pub mod pods;

use std::path::Path;

use crate::Result;

/// The names in a folder, sorted; none if it is missing.
pub fn list(folder: &Path) -> Result<Vec<String>> {
    Ok(files::list(folder).map_err(store::Error::file("list", folder))?)
}

/// Removes a file, and returns whether it was there.
pub fn remove(path: &Path) -> Result<bool> {
    Ok(files::remove(path).map_err(store::Error::file("remove", path))?)
}
