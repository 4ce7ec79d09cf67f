//! What the agent last knew, for commands and for a restart while the API server is away.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use store::Store;

use crate::host::{self, if_exists};
use crate::isolation::Isolated;
use crate::{Advert, Node, Result, Settings};

const VERSION: u32 = 1;

/// A stored format: add optional keys freely, and change none. `N` is a [`Node`] or a reference to one.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Saved<N = Node> {
    version: u32,
    pub settings: Settings,
    /// As paths were chosen by. `None` until the network has been set up.
    pub advert: Option<Advert>,
    /// What keeps the node from working as it should.
    pub problems: Vec<String>,
    pub nodes: Vec<N>,
    #[serde(default)]
    pub isolated: Isolated,
}

fn folder(store: &Store) -> PathBuf {
    store.root().join("agent")
}

fn path(store: &Store) -> PathBuf {
    folder(store).join("state.json")
}

impl<'a> Saved<&'a Node> {
    pub fn new(settings: Settings, advert: Option<Advert>, problems: Vec<String>, nodes: Vec<&'a Node>) -> Self {
        Self { version: VERSION, settings, advert, problems, nodes, isolated: Isolated::default() }
    }

    pub fn write(&self, store: &Store) -> Result<()> {
        let text = serde_json::to_vec(self).map_err(|cause| store::Error::file("write", &path(store))(cause.into()))?;
        host::replace(&path(store), &text)
    }
}

impl Saved {
    /// `None` if no agent has run here. The file is only a cache, so one that is damaged or too new counts as none.
    pub fn read(store: &Store) -> Result<Option<Self>> {
        let text = if_exists(fs::read(path(store))).map_err(store::Error::file("read", &path(store)))?;
        let saved = text.and_then(|text| serde_json::from_slice::<Self>(&text).ok());
        Ok(saved.filter(|saved| saved.version == VERSION))
    }

    pub fn own(&self) -> Option<&Node> {
        self.nodes.iter().find(|node| node.name == self.settings.node_name)
    }
}

/// The right to change the node's network, which one process has at a time.
#[derive(Debug)]
pub struct Charge {
    _folder: File,
}

impl Charge {
    /// `None` if another process has it.
    pub fn take(store: &Store) -> Result<Option<Self>> {
        let path = folder(store);
        DirBuilder::new().recursive(true).mode(0o700).create(&path).map_err(store::Error::file("create", &path))?;
        let folder = File::open(&path).map_err(store::Error::file("open", &path))?;
        match folder.try_lock() {
            Ok(()) => Ok(Some(Self { _folder: folder })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(cause)) => Err(store::Error::file("lock", &path)(cause).into()),
        }
    }

    /// Whether a process has it. Nothing is created.
    pub fn is_taken(store: &Store) -> bool {
        File::open(folder(store)).is_ok_and(|folder| matches!(folder.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }

    /// Removes all that the agent has saved.
    pub fn forget(self, store: &Store) -> Result<()> {
        Ok(fs::remove_dir_all(folder(store)).map_err(store::Error::file("remove", &folder(store)))?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_is_read_whole() {
        let text = include_str!("../fixtures/state-v1.json");
        let saved: Saved = serde_json::from_str(text).unwrap();
        assert_eq!(serde_json::to_value(&saved).unwrap(), serde_json::from_str::<serde_json::Value>(text).unwrap());
    }
}
