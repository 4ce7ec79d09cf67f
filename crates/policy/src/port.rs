//! Ports: of a connection, and of a rule.

use std::fmt;
use std::num::NonZeroU16;
use std::str::FromStr;

use serde::{Deserialize, Serialize, Serializer};

use crate::Pod;

/// A protocol that a policy can name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
#[allow(missing_docs, reason = "they need no introduction")]
pub enum Protocol {
    #[default]
    Tcp,
    Udp,
    Sctp,
}

impl Protocol {
    /// All three.
    pub const ALL: [Self; 3] = [Self::Tcp, Self::Udp, Self::Sctp];
}

impl From<address::Protocol> for Protocol {
    fn from(protocol: address::Protocol) -> Self {
        match protocol {
            address::Protocol::Tcp => Self::Tcp,
            address::Protocol::Udp => Self::Udp,
            address::Protocol::Sctp => Self::Sctp,
        }
    }
}

impl From<Protocol> for address::Protocol {
    fn from(protocol: Protocol) -> Self {
        Self::ALL[protocol as usize]
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["TCP", "UDP", "SCTP"][*self as usize])
    }
}

/// Where a connection goes, after any Service has been resolved. It reads and prints as `80/TCP`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "they need no introduction")]
pub struct Port {
    pub protocol: Protocol,
    pub number: u16,
}

impl FromStr for Port {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (number, protocol) = text.split_once('/').unwrap_or((text, "TCP"));
        let protocol = Protocol::ALL.into_iter().find(|known| known.to_string().eq_ignore_ascii_case(protocol));
        let port =
            protocol.zip(number.parse().ok().map(NonZeroU16::get)).map(|(protocol, number)| Self { protocol, number });
        port.ok_or("write a port from 1 to 65535, and add /UDP or /SCTP unless it is TCP")
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.number, self.protocol)
    }
}

/// The ports of one protocol from `first` to `last`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[allow(missing_docs, reason = "they need no introduction")]
pub struct PortRange {
    pub protocol: Protocol,
    pub first: u16,
    pub last: u16,
}

impl PortRange {
    /// Every port of a protocol.
    pub fn whole(protocol: Protocol) -> Self {
        Self { protocol, first: 0, last: u16::MAX }
    }

    /// Whether the port is one of them.
    pub fn contains(&self, port: Port) -> bool {
        self.protocol == port.protocol && (self.first..=self.last).contains(&port.number)
    }
}

impl fmt::Display for PortRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { protocol, first, last } = self;
        match self {
            _ if *self == Self::whole(*protocol) => write!(f, "{protocol}"),
            _ if first == last => write!(f, "{first}/{protocol}"),
            _ => write!(f, "{first}-{last}/{protocol}"),
        }
    }
}

impl Serialize for PortRange {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// A name that each pod gives to a port of its own choice.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PortName {
    pub protocol: Protocol,
    pub name: Box<str>,
}

/// One entry of a rule's `ports`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Document")]
pub enum RulePort {
    Numbered(PortRange),
    Named(PortName),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Document {
    protocol: Option<Protocol>,
    port: Option<NumberOrName>,
    end_port: Option<u16>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a port is a number from 1 to 65535, or a name")]
enum NumberOrName {
    Number(NonZeroU16),
    Name(Box<str>),
}

impl TryFrom<Document> for RulePort {
    type Error = &'static str;

    fn try_from(Document { protocol, port, end_port }: Document) -> Result<Self, Self::Error> {
        let protocol = protocol.unwrap_or_default();
        match (port, end_port) {
            (None, None) => Ok(Self::Numbered(PortRange::whole(protocol))),
            (Some(NumberOrName::Name(name)), None) if name.contains(char::is_alphabetic) => {
                Ok(Self::Named(PortName { protocol, name }))
            }
            (Some(NumberOrName::Name(_)), None) => {
                Err("a port's name must have a letter; write a number without quotes")
            }
            (Some(NumberOrName::Number(first)), last) if last.is_none_or(|last| last >= first.get()) => {
                Ok(Self::Numbered(PortRange { protocol, first: first.get(), last: last.unwrap_or(first.get()) }))
            }
            _ => Err("endPort needs a port that is a number, and no greater"),
        }
    }
}

impl RulePort {
    /// What it comes to on a server, which may be no pod.
    pub fn on(&self, server: Option<&Pod>) -> Option<PortRange> {
        match self {
            Self::Numbered(range) => Some(*range),
            Self::Named(name) => {
                server?.port(name).map(|number| PortRange { protocol: name.protocol, first: number, last: number })
            }
        }
    }
}
