//! Ethernet addresses.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// An Ethernet address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Mac(pub [u8; 6]);

impl Mac {
    /// Whether a link can have this address: it is neither multicast nor all zeros.
    pub fn is_assignable(self) -> bool {
        self.0[0] & 0x01 == 0 && self.0 != [0; 6]
    }
}

/// Text that is not an Ethernet address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InvalidMac;

impl fmt::Display for InvalidMac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("not a MAC address; write one like 02:42:0a:01:00:05")
    }
}

impl std::error::Error for InvalidMac {}

impl FromStr for Mac {
    type Err = InvalidMac;

    /// Takes `02:42:0a:01:00:05`, `02-42-0a-01-00-05` and `0242.0a01.0005`.
    fn from_str(text: &str) -> Result<Self, InvalidMac> {
        let groups: Vec<_> = text.split([':', '-', '.']).collect();
        let is_group = |group: &&str| group.len() * groups.len() == 12 && group.bytes().all(|b| b.is_ascii_hexdigit());
        if !matches!(groups.len(), 3 | 6) || !groups.iter().all(is_group) {
            return Err(InvalidMac);
        }
        let [_, _, bytes @ ..] = u64::from_str_radix(&groups.concat(), 16).map_err(|_| InvalidMac)?.to_be_bytes();
        Ok(Self(bytes))
    }
}

impl TryFrom<String> for Mac {
    type Error = InvalidMac;

    fn try_from(text: String) -> Result<Self, InvalidMac> {
        text.parse()
    }
}

impl From<Mac> for String {
    fn from(mac: Mac) -> Self {
        mac.to_string()
    }
}

impl fmt::Display for Mac {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [a, b, c, d, e, f] = self.0;
        write!(out, "{a:02x}:{b:02x}:{c:02x}:{d:02x}:{e:02x}:{f:02x}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_common_spelling_is_read() {
        for text in ["02:42:0a:01:00:05", "02-42-0A-01-00-05", "0242.0a01.0005"] {
            assert_eq!(text.parse::<Mac>().unwrap().to_string(), "02:42:0a:01:00:05");
        }
        for text in ["", "02:42:0a:01:00", "2:42:0a:01:00:005", "+2:42:0a:01:00:05", "02:42:0a:01:00:0g"] {
            assert_eq!(text.parse::<Mac>(), Err(InvalidMac), "{text}");
        }
    }
}
