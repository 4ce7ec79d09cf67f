//! The error document.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The outcome of anything that may end up as a plugin's answer.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error code. Those below 100 are reserved by the specification; podwire's own start at 100.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Code(pub u32);

impl Code {
    /// The plugin does not speak the config's version, or that version lacks the verb.
    pub const INCOMPATIBLE_VERSION: Self = Self(1);
    /// The config has a key whose value the plugin cannot honour.
    pub const UNSUPPORTED_FIELD: Self = Self(2);
    /// The container is unknown or does not exist.
    pub const UNKNOWN_CONTAINER: Self = Self(3);
    /// A `CNI_` variable is missing or malformed.
    pub const INVALID_ENVIRONMENT: Self = Self(4);
    /// Reading or writing a file or stream failed.
    pub const IO: Self = Self(5);
    /// A document is not JSON, or a value has the wrong JSON type.
    pub const DECODING: Self = Self(6);
    /// The config is well formed but its values make no sense.
    pub const INVALID_CONFIG: Self = Self(7);
    /// `CNI_NETNS` is not a pod's network namespace.
    pub const INVALID_NETNS: Self = Self(8);
    /// The condition should clear by itself.
    pub const TRY_AGAIN_LATER: Self = Self(11);
    /// In answer to STATUS: ADD cannot work.
    pub const NOT_AVAILABLE: Self = Self(50);
    /// In answer to STATUS: ADD cannot work, and running pods may be affected.
    pub const LIMITED_CONNECTIVITY: Self = Self(51);
    /// The kernel refused an operation or lacks a feature.
    pub const KERNEL: Self = Self(100);
    /// An address range has no free address.
    pub const RANGE_FULL: Self = Self(101);
    /// A name, address or port belongs to something else.
    pub const CONFLICT: Self = Self(102);
    /// CHECK found that the attachment is not as ADD left it.
    pub const MISMATCH: Self = Self(103);
    /// A plugin that was called is missing, or failed without a usable error document.
    pub const PLUGIN_FAILED: Self = Self(104);
    /// podwire has no implementation of the operation for this operating system.
    pub const UNSUPPORTED_SYSTEM: Self = Self(105);
    /// The Go library's catch-all. podwire reads it and never reports it.
    pub const INTERNAL: Self = Self(999);
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Why a call failed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Error {
    /// The class of failure, for programs.
    pub code: Code,
    /// The object, the cause and the cure, for people. Runtimes show this in the pod's events.
    #[serde(default)]
    pub msg: String,
    /// Anything longer. Some runtimes drop it.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub details: String,
}

impl Error {
    /// An error with no details.
    pub fn new(code: Code, msg: impl Into<String>) -> Self {
        Self { code, msg: msg.into(), details: String::new() }
    }

    /// An error with the code [`Code::INVALID_CONFIG`].
    pub fn invalid_config(msg: impl Into<String>) -> Self {
        Self::new(Code::INVALID_CONFIG, msg)
    }

    /// The error document that a failed plugin has printed, if it has.
    pub fn reported_in(stdout: &[u8]) -> Option<Self> {
        let error = crate::json::decode::<Self>(&crate::json::parse(stdout).ok()?).ok()?;
        Some(if matches!(error.code, Code::INTERNAL | Code(0)) { error.with_code(Code::PLUGIN_FAILED) } else { error })
    }

    /// The same error under another code.
    #[must_use]
    pub fn with_code(self, code: Code) -> Self {
        Self { code, ..self }
    }

    /// The same error, with `subject` in front of its message.
    #[must_use]
    pub fn about(self, subject: impl fmt::Display) -> Self {
        Self { msg: format!("{subject}: {}", self.msg), ..self }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.msg)?;
        if !self.details.is_empty() {
            write!(f, "; {}", self.details)?;
        }
        Ok(())
    }
}

impl std::error::Error for Error {}

/// Someone else's text, cut to a length that suits a message.
pub(crate) fn excerpt(text: &str, max_chars: usize) -> String {
    match text.char_indices().nth(max_chars) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}
