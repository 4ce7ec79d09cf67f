//! What the agent last knew, for commands and for a restart while the API server is away.

use std::fs;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use store::Store;

use crate::charge::folder;
use crate::system::isolation::Isolated;
use crate::{Advert, Node, Result, Settings};
use files::if_exists;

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

fn path(store: &Store) -> PathBuf {
    folder(store).join("state.json")
}

impl<'a> Saved<&'a Node> {
    pub fn new(settings: Settings, advert: Option<Advert>, problems: Vec<String>, nodes: Vec<&'a Node>) -> Self {
        Self { version: VERSION, settings, advert, problems, nodes, isolated: Isolated::default() }
    }

    pub fn write(&self, store: &Store) -> Result<()> {
        let text = serde_json::to_vec(self).map_err(|cause| store::Error::file("write", &path(store))(cause.into()))?;
        Ok(files::replace(&path(store), &text).map_err(store::Error::file("write", &path(store)))?)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_is_read_whole() {
        let text = include_str!("../../fixtures/state-v1.json");
        let saved: Saved = serde_json::from_str(text).unwrap();
        assert_eq!(serde_json::to_value(&saved).unwrap(), serde_json::from_str::<serde_json::Value>(text).unwrap());
    }
}
