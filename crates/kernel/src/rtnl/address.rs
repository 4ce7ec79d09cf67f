//! The addresses of links.

use ipnet::IpNet;
use libc::{
    IFA_ADDRESS, IFA_BROADCAST, IFA_F_DADFAILED, IFA_F_NODAD, IFA_F_NOPREFIXROUTE, IFA_F_TENTATIVE, IFA_FLAGS,
    IFA_LOCAL, RTM_DELADDR, RTM_GETADDR, RTM_NEWADDR,
};

use super::Rtnl;
use super::link::LinkId;
use crate::IpFamily;
use crate::error::{Attempt, Result};
use crate::family::Numbered;
use crate::netlink::{Message, Payload, flag};

const IFADDRMSG_BYTES: usize = 8;

/// An address as it was when read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    /// The address, with the prefix length of its subnet.
    pub net: IpNet,
    /// The index of its link.
    pub link: u32,
    flags: u32,
    scope: u8,
}

impl Address {
    /// Whether duplicate address detection has yet to clear it for use.
    pub fn is_tentative(&self) -> bool {
        self.flags & IFA_F_TENTATIVE != 0
    }

    /// Whether duplicate address detection found another holder.
    pub fn is_duplicate(&self) -> bool {
        self.flags & IFA_F_DADFAILED != 0
    }

    /// Whether it means something beyond its link.
    pub fn is_global(&self) -> bool {
        self.scope == libc::RT_SCOPE_UNIVERSE
    }

    /// Whether it is only an addition to the link's main address: secondary, temporary or deprecated.
    pub fn is_auxiliary(&self) -> bool {
        self.flags & (libc::IFA_F_SECONDARY | libc::IFA_F_DEPRECATED) != 0
    }

    pub(crate) fn parse(message: Payload<'_>) -> Option<Self> {
        let attributes = message.after(IFADDRMSG_BYTES);
        let address = attributes.get(IFA_LOCAL).or_else(|| attributes.get(IFA_ADDRESS))?.address()?;
        let net = IpNet::new(address, message.u8_at(1)?).ok()?;
        Some(Self { net, link: message.u32_at(4)?, flags: message.u8_at(2)?.into(), scope: message.u8_at(3)? })
    }
}

/// How to add an address. By default it is usable at once, and its subnet is on the link.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AddressOptions {
    /// Run IPv6 duplicate address detection, which takes a second or two.
    pub detect_duplicates: bool,
    /// Add no route for the subnet.
    pub no_subnet_route: bool,
}

impl Rtnl {
    /// The addresses of a link, in one family or both.
    pub fn addresses(&self, link: &LinkId, family: Option<IpFamily>) -> Result<Vec<Address>> {
        let request = Message::new(RTM_GETADDR, 0, &ifaddrmsg(family.map_or(0, IpFamily::number), 0, link));
        // Asked for a family that it lacks, the kernel answers with the others.
        let is_wanted = |address: &Address| family.is_none_or(|family| IpFamily::of(address.net.addr()) == family);
        let addresses = self.0.dump(request, |message| Address::parse(message).filter(is_wanted));
        addresses.doing(|| format!("list the addresses of link {link}"))
    }

    /// The addresses of every link.
    pub fn all_addresses(&self) -> Result<Vec<Address>> {
        self.0
            .dump(Message::new(RTM_GETADDR, 0, &[0; IFADDRMSG_BYTES]), Address::parse)
            .doing(|| "list addresses".into())
    }

    /// Adds an address, unless the link has it.
    pub fn add_address(&self, link: &LinkId, net: IpNet, options: AddressOptions) -> Result<()> {
        let mut request = address_request(RTM_NEWADDR, flag::CREATE | flag::EXCLUSIVE, link, net);
        let mut flags = if options.no_subnet_route { IFA_F_NOPREFIXROUTE } else { 0 };
        if net.addr().is_ipv6() && !options.detect_duplicates {
            flags |= IFA_F_NODAD;
        }
        if net.addr().is_ipv4() && net.prefix_len() < 31 {
            request.address(IFA_BROADCAST, net.broadcast());
        }
        request.u32(IFA_FLAGS, flags);
        self.0.execute(request).or_existing().doing(|| format!("add address {net} to link {link}"))
    }

    /// Removes an address, if the link has it.
    pub fn delete_address(&self, link: &LinkId, net: IpNet) -> Result<()> {
        let removal = self.0.execute(address_request(RTM_DELADDR, 0, link, net));
        removal.or_missing().map(drop).doing(|| format!("remove address {net} from link {link}"))
    }
}

fn ifaddrmsg(family: u8, prefix_len: u8, link: &LinkId) -> Vec<u8> {
    [[family, prefix_len, 0, 0], link.index.to_ne_bytes()].concat()
}

fn address_request(kind: u16, flags: u16, link: &LinkId, net: IpNet) -> Message {
    let mut request = Message::new(kind, flags, &ifaddrmsg(IpFamily::of(net.addr()).number(), net.prefix_len(), link));
    request.address(IFA_LOCAL, net.addr()).address(IFA_ADDRESS, net.addr());
    request
}
