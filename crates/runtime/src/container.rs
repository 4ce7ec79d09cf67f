//! What a runtime tells plugins about a container.

use cni::{Args, AttachmentId, ContainerId, Result};
use serde_json::{Map, Value};
use sha2::{Digest, Sha512};

/// One interface of one container.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Container {
    /// The container's id and the name of the interface.
    pub id: AttachmentId,
    /// The path of its network namespace. For DEL it may be empty.
    pub netns: String,
    /// `CNI_ARGS`, which every plugin gets.
    pub args: Args,
    /// Values for `runtimeConfig`, by capability. A plugin gets those that it declares.
    pub capabilities: Map<String, Value>,
}

impl Container {
    /// A container with no arguments and no capability values.
    pub fn new(id: AttachmentId, netns: impl Into<String>) -> Self {
        Self { id, netns: netns.into(), args: Args::default(), capabilities: Map::new() }
    }

    /// The id that `cnitool` gives the container of the namespace at this absolute path.
    pub fn cnitool_id(netns: &str) -> Result<ContainerId> {
        format!("cnitool-{}", crate::cache::hex(&Sha512::digest(netns)[..10])).parse()
    }

    /// Gives the value of a capability, such as `portMappings` or `bandwidth`.
    #[must_use]
    pub fn with_capability(mut self, capability: &str, value: Value) -> Self {
        self.capabilities.insert(capability.to_owned(), value);
        self
    }
}
