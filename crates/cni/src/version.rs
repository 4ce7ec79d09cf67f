//! The versions of the specification, and the verbs that each has.

use std::fmt;
use std::str::FromStr;

use serde::{Serialize, Serializer};

use crate::error::{Code, Error, excerpt};

/// A version of the specification. Later versions compare greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Version {
    /// The version of a config that names none.
    V0_1_0,
    /// Adds VERSION.
    V0_2_0,
    /// Adds chains, and results with interfaces and several addresses.
    V0_3_0,
    /// Corrects the name of the result's `ips` key.
    V0_3_1,
    /// Adds CHECK, and `prevResult` on DEL.
    V0_4_0,
    /// Drops `version` from the result's addresses.
    V1_0_0,
    /// Adds GC and STATUS.
    V1_1_0,
}

impl Version {
    /// Every version, oldest first.
    pub const ALL: &[Self] =
        &[Self::V0_1_0, Self::V0_2_0, Self::V0_3_0, Self::V0_3_1, Self::V0_4_0, Self::V1_0_0, Self::V1_1_0];

    /// The newest version.
    pub const LATEST: Self = Self::V1_1_0;

    /// The version as documents spell it.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::V0_1_0 => "0.1.0",
            Self::V0_2_0 => "0.2.0",
            Self::V0_3_0 => "0.3.0",
            Self::V0_3_1 => "0.3.1",
            Self::V0_4_0 => "0.4.0",
            Self::V1_0_0 => "1.0.0",
            Self::V1_1_0 => "1.1.0",
        }
    }
}

impl FromStr for Version {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::ALL.iter().copied().find(|version| version.as_str() == text).ok_or_else(|| {
            let known: Vec<_> = Self::ALL.iter().map(|version| version.as_str()).collect();
            let (text, known) = (excerpt(text, 40), known.join(", "));
            let msg = format!("incompatible CNI versions: cniVersion {text:?} is unknown; use one of {known}");
            Error::new(Code::INCOMPATIBLE_VERSION, msg)
        })
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl Serialize for Version {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

/// What a plugin is asked to do: the value of `CNI_COMMAND`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Verb {
    /// Attach a container to the network.
    Add,
    /// Undo an ADD, however far it got.
    Del,
    /// Verify that an attachment is as ADD left it.
    Check,
    /// Release what belongs to attachments that the runtime no longer knows.
    Gc,
    /// Report whether ADD can work.
    Status,
    /// List the supported versions.
    Version,
}

impl Verb {
    /// The verb as `CNI_COMMAND` spells it.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Add => "ADD",
            Self::Del => "DEL",
            Self::Check => "CHECK",
            Self::Gc => "GC",
            Self::Status => "STATUS",
            Self::Version => "VERSION",
        }
    }

    /// The oldest config version with which the verb may be sent.
    pub fn since(self) -> Version {
        match self {
            Self::Add | Self::Del | Self::Version => Version::V0_1_0,
            Self::Check => Version::V0_4_0,
            Self::Gc | Self::Status => Version::V1_1_0,
        }
    }
}

impl FromStr for Verb {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let verbs = [Self::Add, Self::Del, Self::Check, Self::Gc, Self::Status, Self::Version];
        verbs.into_iter().find(|verb| verb.as_str() == text).ok_or_else(|| {
            let text = excerpt(text, 40);
            let msg = format!("{text:?} is not a verb; use ADD, DEL, CHECK, GC, STATUS or VERSION");
            Error::new(Code::INVALID_ENVIRONMENT, msg)
        })
    }
}

impl fmt::Display for Verb {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}
