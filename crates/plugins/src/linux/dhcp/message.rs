//! DHCP messages: what a request says, and what a reply means.

use std::net::Ipv4Addr;

use cni::{Dns, Route};
use dhcproto::Encodable;
use dhcproto::v4::{self, DhcpOption, Flags, MessageType, Opcode, OptionCode, UnknownOption, borrowed};
use ipnet::Ipv4Net;
use kernel::Mac;
use serde::{Deserialize, Serialize};

use super::options::Options;

const NOBODY: Ipv4Addr = Ipv4Addr::UNSPECIFIED;
/// Some relays drop a message that is shorter than BOOTP's.
const LEAST_BYTES: usize = 300;
/// The kernel's scope of a route to the link itself.
const LINK_SCOPE: u8 = 253;

/// What a client asks.
#[derive(Clone, Copy)]
pub enum Question {
    /// For offers, of this address if possible.
    Discover(Option<Ipv4Addr>),
    /// For the address that a server has offered.
    Accept {
        address: Ipv4Addr,
        server: Ipv4Addr,
    },
    /// For more time on the address that it has.
    Extend(Ipv4Addr),
    Release {
        address: Ipv4Addr,
        server: Ipv4Addr,
    },
}

/// Who asks, and which exchange a message belongs to.
pub struct Sender<'a> {
    pub mac: Mac,
    pub exchange: u32,
    pub wants_broadcast: bool,
    pub options: &'a Options,
}

#[derive(Debug, PartialEq)]
pub enum Answer {
    Offer(Terms),
    Grant(Terms),
    Refusal,
}

/// What a server offers or grants. It is part of a stored format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Terms {
    pub address: Ipv4Net,
    pub server: Ipv4Addr,
    pub gateway: Option<Ipv4Addr>,
    pub routes: Vec<Route>,
    pub dns: Dns,
    /// Seconds until the client should ask its server again.
    pub renew_after: u32,
    /// Seconds until it should ask any server.
    pub rebind_after: u32,
    /// Seconds until the address is no longer its own.
    pub expire_after: u32,
}

impl Question {
    /// The address that the client speaks from.
    pub fn source(self) -> Ipv4Addr {
        match self {
            Self::Discover(_) | Self::Accept { .. } => NOBODY,
            Self::Extend(address) | Self::Release { address, .. } => address,
        }
    }
}

impl Sender<'_> {
    pub fn encode(&self, question: Question) -> Vec<u8> {
        let (kind, wanted, server) = match question {
            Question::Discover(address) => (MessageType::Discover, address, None),
            Question::Accept { address, server } => (MessageType::Request, Some(address), Some(server)),
            Question::Extend(_) => (MessageType::Request, None, None),
            Question::Release { server, .. } => (MessageType::Release, None, Some(server)),
        };
        let mut message =
            v4::Message::new_with_id(self.exchange, question.source(), NOBODY, NOBODY, NOBODY, &self.mac.0);
        if self.wants_broadcast && question.source() == NOBODY {
            message.set_flags(Flags::default().set_broadcast());
        }
        let given =
            self.options.iter().filter(|(code, _)| kind != MessageType::Release || **code == super::options::CLIENT_ID);
        let given = given.map(|(code, value)| DhcpOption::Unknown(UnknownOption::new((*code).into(), value.clone())));
        let own = [
            Some(DhcpOption::MessageType(kind)),
            wanted.map(DhcpOption::RequestedIpAddress),
            server.map(DhcpOption::ServerIdentifier),
        ];
        message.set_opts(given.chain(own.into_iter().flatten()).collect());
        // Only an option of over 255 bytes can fail, and no server would answer the empty message that results.
        let mut bytes = message.to_vec().unwrap_or_default();
        bytes.resize(bytes.len().max(LEAST_BYTES), 0);
        bytes
    }

    /// `None` for anything but a whole and sensible reply in this exchange.
    pub fn decode(&self, bytes: &[u8]) -> Option<Answer> {
        let message = borrowed::Message::new(bytes).ok()?;
        let is_ours = message.xid() == self.exchange && message.hlen() == 6 && message.chaddr() == self.mac.0;
        if message.opcode() != Opcode::BootReply || !is_ours {
            return None;
        }
        match option(&message, OptionCode::MessageType)? {
            DhcpOption::MessageType(MessageType::Offer) => Terms::of(&message).map(Answer::Offer),
            DhcpOption::MessageType(MessageType::Ack) => Terms::of(&message).map(Answer::Grant),
            DhcpOption::MessageType(MessageType::Nak) => Some(Answer::Refusal),
            _ => None,
        }
    }
}

/// Options are decoded one by one, so that a fault in one that we do not use is of no consequence.
fn option(message: &borrowed::Message<'_>, code: OptionCode) -> Option<DhcpOption> {
    message.opts().find(|option| option.code() == code)?.into_option().ok()
}

/// The value of an option, whose code and variant have one name.
macro_rules! value {
    ($message:expr, $name:ident) => {
        if let Some(DhcpOption::$name(value)) = option($message, OptionCode::$name) { Some(value) } else { None }
    };
}

impl Terms {
    fn of(message: &borrowed::Message<'_>) -> Option<Self> {
        let address = Ipv4Net::with_netmask(message.yiaddr(), value!(message, SubnetMask)?).ok()?;
        let is_usable =
            |it: &Ipv4Addr| !(it.is_unspecified() || it.is_loopback() || it.is_multicast() || it.is_broadcast());
        if !is_usable(&address.addr()) || address.prefix_len() == 0 {
            return None;
        }
        let expire_after = value!(message, AddressLeaseTime).filter(|seconds| *seconds > 0)?;
        let rebind_after = value!(message, Rebinding).filter(|it| (1..expire_after).contains(it));
        let rebind_after = rebind_after.unwrap_or(expire_after - expire_after / 8);
        let renew_after = value!(message, Renewal).filter(|it| (1..rebind_after).contains(it));
        let gateway = value!(message, Router).unwrap_or_default().into_iter().find(is_usable);

        // RFC 3442: classless routes replace the router and the classful ones.
        let routes = value!(message, ClasslessStaticRoute).filter(|routes| !routes.is_empty()).unwrap_or_else(|| {
            let classful = value!(message, StaticRoutingTable).unwrap_or_default().into_iter();
            classful.map(|(to, via)| (class_of(to), via)).chain(gateway.map(|via| (Ipv4Net::default(), via))).collect()
        });
        let route = |(to, via): (Ipv4Net, Ipv4Addr)| Route {
            scope: via.is_unspecified().then_some(LINK_SCOPE),
            ..Route::new(to.trunc().into(), Some(via.into()))
        };
        let mut routes = Vec::from_iter(routes.into_iter().map(route));
        // Some clouds give a /32, and a router that is on the link all the same.
        if let Some(gateway) = gateway.filter(|gateway| !address.contains(gateway)) {
            routes.insert(0, route((gateway.into(), NOBODY)));
        }
        let is_name = |name: &String| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte));
        let nameservers =
            value!(message, DomainNameServer).unwrap_or_default().iter().map(Ipv4Addr::to_string).collect();
        Some(Self {
            address,
            server: value!(message, ServerIdentifier)?,
            gateway,
            routes,
            dns: Dns { nameservers, domain: value!(message, DomainName).filter(is_name), ..Dns::default() },
            renew_after: renew_after.unwrap_or(rebind_after.min(expire_after.div_ceil(2))),
            rebind_after,
            expire_after,
        })
    }
}

fn class_of(destination: Ipv4Addr) -> Ipv4Net {
    let length = match destination.octets()[0] {
        0..128 => 8,
        128..192 => 16,
        _ => 24,
    };
    Ipv4Net::new_assert(destination, length)
}
