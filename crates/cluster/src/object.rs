//! What all objects have in common.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::DeserializeOwned;

/// Labels or annotations.
pub type Labels = BTreeMap<String, String>;

/// The part of an object that a program has a use for.
pub trait Object: DeserializeOwned + Send + 'static {
    /// Its `metadata.resourceVersion`.
    fn version(&self) -> &str;
}

/// An object's `metadata`, without the bulk. `A` picks the annotations to keep.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[allow(missing_docs, reason = "the fields are Kubernetes' own")]
pub struct Meta<A: Default = NoAnnotations> {
    pub name: String,
    pub namespace: String,
    pub uid: String,
    pub resource_version: String,
    /// In RFC 3339 and UTC, so that it sorts as text.
    pub creation_timestamp: String,
    pub deletion_timestamp: Option<String>,
    pub finalizers: Vec<String>,
    pub labels: Labels,
    pub annotations: A,
}

/// Keeps none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub struct NoAnnotations {}
