//! The identifiers of HNS' objects.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use windows_sys::core::GUID;

/// An identifier. The default is all zeros, which names nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Guid(u128);

impl Guid {
    pub(crate) fn raw(self) -> GUID {
        GUID::from_u128(self.0)
    }
}

impl FromStr for Guid {
    type Err = &'static str;

    /// Takes either letter case, with or without braces.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let bare = text.strip_prefix('{').and_then(|rest| rest.strip_suffix('}')).unwrap_or(text);
        let is_shaped = bare.split('-').map(str::len).eq([8, 4, 4, 4, 12]) && !bare.contains('+');
        let number = u128::from_str_radix(&bare.replace('-', ""), 16).ok();
        number.filter(|_| is_shaped).map(Self).ok_or("not a GUID")
    }
}

impl fmt::Display for Guid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hex = format!("{:032x}", self.0);
        write!(f, "{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
    }
}

impl TryFrom<String> for Guid {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<Guid> for String {
    fn from(guid: Guid) -> Self {
        guid.to_string()
    }
}
