//! What an agent tells the others, in an annotation on its Node.

use std::net::IpAddr;

use address::{IpFamily, Mac};
use ipnet::IpNet;
use policy::Isolation;
use serde::{Deserialize, Serialize};

use crate::{Backend, plan};

pub const ANNOTATION: &str = "podwire/network";
const VERSION: u32 = 1;
const LONGEST_TEXT: usize = 1024;

/// How a node can be reached. It names no pod range: those come from the Node's spec, which its agent cannot write.
///
/// This is a stored format: add optional keys freely, and change none.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Advert {
    version: u32,
    /// Its backend.
    pub backend: Backend,
    /// The link that leads to the other nodes.
    #[serde(default)]
    pub interface: String,
    /// That link's address and subnet, in one family or both. The first is the end of the tunnel.
    pub addresses: Vec<IpNet>,
    /// The MTU of its pods.
    #[serde(default)]
    pub mtu: u32,
    /// The families in which a probe has shown that its segment carries pod addresses.
    #[serde(default)]
    pub direct: Vec<IpFamily>,
    /// Its MAC in the tunnel, if that is not its own to choose, as on Windows.
    #[serde(default, rename = "tunnelMAC", skip_serializing_if = "Option::is_none")]
    pub tunnel_mac: Option<Mac>,
    /// Whether it runs Windows, which enforces nothing, and has either the tunnel or routes but never both.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub windows: bool,
    /// What it is told to enforce.
    #[serde(default, skip_serializing_if = "is_usual")]
    pub isolation: Isolation,
}

fn is_usual(isolation: &Isolation) -> bool {
    *isolation == Isolation::default()
}

impl Advert {
    pub(crate) fn new(backend: Backend, interface: String, addresses: Vec<IpNet>, mtu: u32) -> Self {
        Self {
            version: VERSION,
            backend,
            interface,
            addresses,
            mtu,
            direct: Vec::new(),
            tunnel_mac: None,
            windows: false,
            isolation: Isolation::default(),
        }
    }

    /// Reads another node's word, which may be anything.
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }

        if text.len() > LONGEST_TEXT {
            return Err(format!("it is longer than {LONGEST_TEXT} bytes"));
        }
        let garbled = |cause: serde_json::Error| format!("{:.200}", cause.to_string().escape_debug().to_string());
        let Versioned { version } = serde_json::from_str(text).map_err(garbled)?;
        if version != VERSION {
            return Err(format!("it has version {version}, and this agent knows {VERSION}"));
        }
        let advert: Self = serde_json::from_str(text).map_err(garbled)?;
        if let Some(net) = advert.addresses.iter().find(|net| !is_host_address(net.addr())) {
            return Err(format!("{} cannot be a node's address", net.addr()));
        }
        if let Some(mac) = advert.tunnel_mac.filter(|mac| !mac.is_assignable() || plan::is_derived(*mac)) {
            return Err(format!("{mac} cannot be its MAC in the tunnel"));
        }
        match advert.addresses[..] {
            [_] => Ok(advert),
            [first, second] if first.addr().is_ipv4() != second.addr().is_ipv4() => Ok(advert),
            _ => Err("it must have one address, or one of each family".into()),
        }
    }

    pub(crate) fn to_text(&self) -> String {
        serde_json::json!(self).to_string()
    }

    /// The end of its tunnel.
    pub fn endpoint(&self) -> Option<IpAddr> {
        self.addresses.first().map(IpNet::addr)
    }

    pub(crate) fn address(&self, family: IpFamily) -> Option<IpNet> {
        self.addresses.iter().copied().find(|net| IpFamily::of(net.addr()) == family)
    }

    /// The other's address in a family, if each is in the other's subnet.
    pub(crate) fn neighbour(&self, other: &Self, family: IpFamily) -> Option<IpAddr> {
        let (ours, theirs) = (self.address(family)?, other.address(family)?);
        (ours.contains(&theirs.addr()) && theirs.contains(&ours.addr())).then_some(theirs.addr())
    }
}

/// Whether packets from another machine could be sent to this address.
pub fn is_host_address(address: IpAddr) -> bool {
    let is_special = match address {
        IpAddr::V4(address) => address.is_broadcast(),
        IpAddr::V6(address) => address.is_unicast_link_local() || address.to_ipv4_mapped().is_some(),
    };
    !(is_special || address.is_unspecified() || address.is_loopback() || address.is_multicast())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_is_read_and_written_as_it_always_was() {
        let text = r#"{"addresses":["192.0.2.7/24","2001:db8::7/64"],"backend":"auto","direct":["IPv4"],"interface":"eth0","mtu":1450,"version":1}"#;
        assert_eq!(Advert::parse(text).unwrap().to_text(), text);
        assert!(Advert::parse(&text.replace("\"mtu\"", "\"later\"")).is_ok());
    }

    #[test]
    fn nonsense_is_refused_with_its_cause() {
        let with = |addresses: &str| format!(r#"{{"version":1,"backend":"vxlan","addresses":[{addresses}]}}"#);
        for (text, cause) in [
            ("{".to_owned(), "EOF"),
            (r#"{"version":2}"#.to_owned(), "version 2"),
            (with(""), "one address"),
            (with(r#""192.0.2.1/24","192.0.2.2/24""#), "one of each"),
            (with(r#""127.0.0.1/8""#), "127.0.0.1"),
            (with(r#""ff02::1/128""#), "ff02::1"),
            (" ".repeat(2000), "longer"),
        ] {
            assert!(Advert::parse(&text).unwrap_err().contains(cause), "{text}");
        }
    }
}
