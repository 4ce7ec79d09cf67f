//! What `doctor` finds on a node.

use serde::{Deserialize, Serialize};

/// How much a finding matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// Pods fail, or are about to.
    Fault,
    /// It matters, and could not be seen.
    Unknown,
    /// It may be meant, or may be harmless.
    Warning,
    /// It does not apply here, or is only for a run on the host.
    Skipped,
    /// It was looked at, and is sound.
    Ok,
}

/// One thing that a check has found.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Finding {
    /// The check.
    pub check: String,
    /// How much it matters.
    pub severity: Severity,
    /// What it is.
    pub message: String,
    /// The least that would put it right.
    pub cure: Option<String>,
    /// The other node, if it is about the path to one, and the cause may be at either end.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub peer: Option<String>,
    /// Whether it is a fault of this node that breaks its paths to others.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub breaks_paths: bool,
}

impl Finding {
    /// One about a node alone.
    pub fn new(check: &str, severity: Severity, message: &str, cure: Option<&str>) -> Self {
        let (message, cure) = (crate::printable(message), cure.map(crate::printable));
        Self { check: crate::printable(check), severity, message, cure, peer: None, breaks_paths: false }
    }
}
