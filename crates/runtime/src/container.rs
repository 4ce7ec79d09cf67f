//! What a runtime tells plugins about a container.

use cni::{Args, AttachmentId};
use serde_json::{Map, Value};

/// One interface of one container. DEL should be given the same value as its ADD.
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

    /// Gives the value of a capability, such as `portMappings` or `bandwidth`.
    #[must_use]
    pub fn with_capability(mut self, capability: &str, value: Value) -> Self {
        self.capabilities.insert(capability.to_owned(), value);
        self
    }
}
