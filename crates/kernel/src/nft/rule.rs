//! Chains and rules, and how they print.

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;

use super::{Joined, Type, Value};
use crate::IpFamily;

/// A list of rules.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chain {
    /// Its name.
    pub name: String,
    /// Where packets enter it; `None` if only from other chains.
    pub hook: Option<Hook>,
    /// Its rules, in order.
    pub rules: Vec<Rule>,
}

/// A chain's place in a packet's path. What its rules do not decide is accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hook {
    /// What the chain may do.
    pub kind: ChainKind,
    /// Where it runs.
    pub point: HookPoint,
    /// Its turn among the chains there; lower runs first.
    pub priority: i32,
}

/// What a chain may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChainKind {
    /// Sees every packet.
    Filter,
    /// Sees the first packet of each flow, and may translate the flow.
    Nat,
}

impl ChainKind {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Filter => "filter",
            Self::Nat => "nat",
        }
    }
}

/// A point in a packet's path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HookPoint {
    /// On arrival.
    Prerouting = 0,
    /// Addressed to this host.
    Input = 1,
    /// Passing through.
    Forward = 2,
    /// Sent by this host.
    Output = 3,
    /// About to leave.
    Postrouting = 4,
}

impl HookPoint {
    pub(super) const ALL: [Self; 5] = [Self::Prerouting, Self::Input, Self::Forward, Self::Output, Self::Postrouting];
}

/// Statements that run in order, until a match fails or one gives a verdict.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    /// What the rule is for, in a few words that `nft list` will show.
    pub purpose: &'static str,
    /// What it does.
    pub statements: Vec<Statement>,
}

impl Rule {
    /// A rule from its purpose and its statements.
    pub fn new(purpose: &'static str, statements: impl IntoIterator<Item = Statement>) -> Self {
        Self { purpose, statements: statements.into_iter().collect() }
    }

    /// The comment that the rule is stored with: its purpose and a digest of its statements.
    /// Comparing comments therefore tells whether a stored rule was made from this one.
    pub fn comment(&self) -> String {
        let text = Joined(&self.statements, " ").to_string();
        let fnv1a = text.bytes().fold(0x811c_9dc5_u32, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193));
        format!("{} [{fnv1a:08x}]", self.purpose)
    }
}

/// Something known about a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    /// The source address. A rule that reads it sees only packets of that family.
    Source(IpFamily),
    /// The destination address. A rule that reads it sees only packets of that family.
    Destination(IpFamily),
    /// The transport protocol.
    Protocol,
    /// The destination port.
    DestinationPort,
    /// The flow's destination port before translation. `nft` needs the rule to match one protocol first.
    OriginalDestinationPort,
    /// The address that started the packet's flow, before any translation. This and the next two are the same in both
    /// directions, and a rule that reads one sees only packets that are tracked.
    Client(IpFamily),
    /// The address that answers the flow, after any translation.
    Server(IpFamily),
    /// Its port. `nft` needs the rule to match one protocol first.
    ServerPort,
    /// The address that the client has called, before any translation.
    Called(IpFamily),
    /// The source port.
    SourcePort,
    /// The name of the link through which the packet came; empty if this host sent it.
    InputLink,
    /// The name of the link through which the packet will leave.
    OutputLink,
    /// The Ethernet source address.
    SourceMac,
    /// The first address of the source's subnet, with a prefix of this length.
    SourceSubnet(IpFamily, u8),
    /// One of so many numbers, by chance.
    Random {
        /// The least.
        first: u32,
        /// How many there are.
        count: u32,
    },
}

impl Field {
    /// The type of the field's values.
    pub fn value_type(self) -> Type {
        match self {
            Self::Source(family)
            | Self::Destination(family)
            | Self::Client(family)
            | Self::Server(family)
            | Self::SourceSubnet(family, _)
            | Self::Called(family) => Type::Address(family),
            Self::Protocol => Type::Protocol,
            Self::DestinationPort | Self::OriginalDestinationPort | Self::ServerPort | Self::SourcePort => Type::Port,
            Self::InputLink | Self::OutputLink => Type::LinkName,
            Self::SourceMac => Type::Mac,
            Self::Random { .. } => Type::Number,
        }
    }
}

pub(super) fn netmask(family: IpFamily, length: u8) -> IpAddr {
    IpNet::new_assert(family.everything().addr(), length).netmask()
}

/// A question about a packet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Test {
    /// The field has this value.
    Equals(Field, Value),
    /// The source address is in this subnet.
    SourceIn(IpNet),
    /// The destination address is in this subnet.
    DestinationIn(IpNet),
    /// The port is one of these two, or between them. The rule must have matched a protocol.
    PortIn(Field, u16, u16),
    /// This host has sent the packet.
    FromHost,
    /// The packet goes from its flow's server to the client.
    Reply,
    /// The packet has the flag SYN and not ACK. The rule must have matched TCP.
    OpensTcp,
    /// The packet is of the discovery of neighbours or of multicast listeners. It can only be asked with [`Statement::If`].
    NeighbourDiscovery,
    /// The name of the input link starts with this.
    InputLinkPrefix(String),
    /// The name of the output link starts with this.
    OutputLinkPrefix(String),
    /// The fields, taken together, are a key of the named set.
    Member(Vec<Field>, String),
    /// The destination address is this host's own.
    LocalDestination,
    /// The frame is neither another host's nor a multicast.
    FrameForHost,
    /// No route to the source leads back through the input link.
    ForeignSource,
    /// The packet has this VXLAN network identifier. The rule must have matched UDP and a port.
    VxlanId(u32),
    /// The packet's mark has all these bits.
    Marked(u32),
}

/// What connection tracking says of a packet. Each has the kernel's bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// Its flow has had no answer.
    New = 1 << 3,
    /// Its flow has had one, or it is related to a flow.
    Answered = 1 << 1 | 1 << 2,
    /// It is an error about a flow, or opens one that a helper expects.
    Related = 1 << 2,
    /// It is invalid or untracked.
    NoFlow = 1 | 1 << 6,
}

/// One step of a rule.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Statement {
    /// Goes on only if the test holds.
    If(Test),
    /// Goes on only if the test fails.
    Unless(Test),
    /// Goes on only if the flow's destination has been translated.
    IfDestinationTranslated,
    /// Goes on only if it has not.
    UnlessDestinationTranslated,
    /// Goes on only if it has, in the only form that `iptables` can list.
    IfIptablesSeesDnat,
    /// Goes on only if the packet's mark has all these bits, in a form that every `iptables` can list.
    IfIptablesSeesMark(u32),
    /// Sets these bits of the packet's mark.
    Mark(u32),
    /// Clears these bits of the packet's mark.
    Unmark(u32),
    /// Gives the flow this one of the 128 labels.
    Label(u8),
    /// Gives a flow, at its first packet, the [timeouts](crate::Netfilter::add_tcp_timeouts) of this name.
    UseTimeouts(String),
    /// Goes on only if connection tracking says this of the packet.
    IfState(State),
    /// Adds the fields to the named set of [`SetKind::Recent`](super::SetKind::Recent), and goes on unless it is full.
    Remember(Vec<Field>, String),
    /// Adds to a map of [`SetKind::RecentMap`](super::SetKind::RecentMap), or has a key that is there stay longer.
    Renew {
        /// The map.
        map: String,
        /// The key.
        key: Vec<Field>,
        /// What a new key maps to.
        to: Vec<Field>,
        /// How long it stays.
        seconds: u32,
    },
    /// Translates the destination to the address and port that the named map gives for the fields, if it has them.
    DnatByMap(IpFamily, Vec<Field>, String),
    /// Applies the verdict that the named map gives for the fields, if it has them.
    VerdictByMap(Vec<Field>, String),
    /// Translates the source to the address of the output link.
    Masquerade,
    /// The same with a random port, so that two flows which start at once do not get the same.
    MasqueradeRandomly,
    /// Drops the packet, and answers with a reset. The rule must have matched TCP.
    Reset,
    /// Drops the packet, and answers that its port is unreachable.
    Reject,
    /// Translates the source address to itself, so that no later chain can translate it.
    KeepSource(IpFamily),
    /// The same for the destination.
    KeepDestination(IpFamily),
    /// Lowers the segment size that a TCP packet offers to this. The rule must have matched TCP.
    LimitSegmentSize(u16),
    /// Keeps the packet out of connection tracking, and so out of any translation.
    Untrack,
    /// Holds the packet for the [`Queue`](crate::Queue) with this number. If nobody has that open, it is accepted.
    Queue(u16),
    /// The same by way of iptables' target, for a kernel that has only that.
    IptablesQueue(u16),
    /// Counts the packet, for `nft list`.
    Count,
    /// Applies a verdict.
    Verdict(Verdict),
}

/// What becomes of a packet.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Verdict {
    /// It is done with this hook's chain. Another table's chain may still drop it.
    Accept,
    /// It is discarded.
    Drop,
    /// It leaves the current chain.
    Return,
    /// It visits the named chain, and comes back unless that decides.
    Jump(String),
    /// It goes on in the named chain.
    Goto(String),
}

impl fmt::Display for Hook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let point = ["prerouting", "input", "forward", "output", "postrouting"][self.point as usize];
        write!(f, "type {} hook {point} priority {};", self.kind.name(), self.priority)
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} comment {:?}", Joined(&self.statements, " "), self.comment())
    }
}

impl fmt::Display for Field {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::SourceSubnet(family, length) => {
                return write!(f, "{} & {}", Self::Source(*family), netmask(*family, *length));
            }
            Self::Random { first, count } => return write!(f, "numgen random mod {count} offset {first}"),
            Self::Source(family) => family.pick("ip saddr", "ip6 saddr"),
            Self::Destination(family) => family.pick("ip daddr", "ip6 daddr"),
            Self::Protocol => "meta l4proto",
            Self::DestinationPort => "th dport",
            Self::OriginalDestinationPort => "ct original proto-dst",
            Self::Client(family) => family.pick("ct original ip saddr", "ct original ip6 saddr"),
            Self::Server(family) => family.pick("ct reply ip saddr", "ct reply ip6 saddr"),
            Self::Called(family) => family.pick("ct original ip daddr", "ct original ip6 daddr"),
            Self::ServerPort => "ct reply proto-src",
            Self::SourcePort => "th sport",
            Self::InputLink => "iifname",
            Self::OutputLink => "oifname",
            Self::SourceMac => "ether saddr",
        })
    }
}

impl Test {
    fn print(&self, operator: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Equals(field, value) => write!(f, "{field} {operator}{value}"),
            Self::SourceIn(net) => write!(f, "{} {operator}{net}", Field::Source(IpFamily::of(net.addr()))),
            Self::DestinationIn(net) => write!(f, "{} {operator}{net}", Field::Destination(IpFamily::of(net.addr()))),
            Self::PortIn(field, first, last) => write!(f, "{field} {operator}{first}-{last}"),
            Self::FromHost => write!(f, "meta iif {operator}0"),
            Self::Reply => write!(f, "ct direction {operator}reply"),
            Self::OpensTcp => {
                write!(f, "tcp flags & (syn | ack) {}syn", if operator.is_empty() { "== " } else { operator })
            }
            Self::NeighbourDiscovery => f.write_str("icmpv6 type 130-143"),
            Self::InputLinkPrefix(prefix) => write!(f, "iifname {operator}{:?}", format!("{prefix}*")),
            Self::OutputLinkPrefix(prefix) => write!(f, "oifname {operator}{:?}", format!("{prefix}*")),
            Self::FrameForHost => write!(f, "meta pkttype {operator}host"),
            Self::ForeignSource => write!(f, "fib saddr . iif oif {operator}0"),
            Self::Marked(bits) => {
                write!(f, "meta mark & {bits:#x} {}{bits:#x}", if operator.is_empty() { "== " } else { operator })
            }
            Self::VxlanId(id) => write!(f, "@th,96,24 {operator}{id}"),
            Self::Member(fields, set) => write!(f, "{} {operator}@{set}", Joined(fields, " . ")),
            Self::LocalDestination => write!(f, "fib daddr type {operator}local"),
        }
    }
}

impl fmt::Display for Statement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::If(test) => test.print("", f),
            Self::Unless(test) => test.print("!= ", f),
            Self::IfDestinationTranslated => f.write_str("ct status dnat"),
            Self::UnlessDestinationTranslated => f.write_str("ct status & dnat == 0"),
            Self::IfIptablesSeesDnat => f.write_str("ct state dnat"),
            Self::IfIptablesSeesMark(bits) => Test::Marked(*bits).print("", f),
            Self::Mark(bits) => write!(f, "meta mark set meta mark | {bits:#x}"),
            Self::Unmark(bits) => write!(f, "meta mark set meta mark & {:#x}", !bits),
            Self::Label(label) => write!(f, "ct label set {label}"),
            Self::UseTimeouts(name) => write!(f, "ct timeout set {name:?}"),
            Self::IfState(State::New) => f.write_str("ct state new"),
            Self::IfState(State::Answered) => f.write_str("ct state established,related"),
            Self::IfState(State::Related) => f.write_str("ct state related"),
            Self::IfState(State::NoFlow) => f.write_str("ct state invalid,untracked"),
            Self::Remember(fields, set) => write!(f, "add @{set} {{ {} }}", Joined(fields, " . ")),
            Self::KeepSource(family) => write!(f, "snat {0} to {0} saddr", family.pick("ip", "ip6")),
            Self::KeepDestination(family) => write!(f, "dnat {0} to {0} daddr", family.pick("ip", "ip6")),
            Self::LimitSegmentSize(size) => write!(f, "tcp option maxseg size set {size}"),
            Self::Untrack => f.write_str("notrack"),
            Self::Queue(number) | Self::IptablesQueue(number) => write!(f, "queue num {number} bypass"),
            Self::Count => f.write_str("counter"),
            Self::DnatByMap(family, fields, map) => {
                write!(f, "dnat {} to {} map @{map}", family.pick("ip", "ip6"), Joined(fields, " . "))
            }
            Self::VerdictByMap(fields, map) => write!(f, "{} vmap @{map}", Joined(fields, " . ")),
            Self::Masquerade => f.write_str("masquerade"),
            Self::MasqueradeRandomly => f.write_str("masquerade fully-random"),
            Self::Reset => f.write_str("reject with tcp reset"),
            Self::Reject => f.write_str("reject"),
            Self::Renew { map, key, to, seconds } => {
                write!(f, "update @{map} {{ {} timeout {seconds}s : {} }}", Joined(key, " . "), Joined(to, " . "))
            }
            Self::Verdict(verdict) => verdict.fmt(f),
        }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Accept => f.write_str("accept"),
            Self::Drop => f.write_str("drop"),
            Self::Return => f.write_str("return"),
            Self::Jump(chain) => write!(f, "jump {chain}"),
            Self::Goto(chain) => write!(f, "goto {chain}"),
        }
    }
}
