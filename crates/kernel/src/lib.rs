//! Linux networking through netlink and system calls. Everything blocks, and nothing starts a program.
//!
//! [`Rtnl`] handles links, addresses, routes and queues; [`Netfilter`] handles [`nft`] and connection
//! tracking. A socket belongs to the namespace in which it was opened, so a caller enters a [`Namespace`]
//! once and from then on holds it as a plain value.
//!
//! The netlink encoding is our own because this crate runs in a fresh process for every pod: it writes
//! requests straight into one buffer and reads only the attributes that it needs.
//!
//! This crate is internal to podwire, and any release may change its interface.

#![allow(unsafe_code, reason = "the system calls that no library wraps safely live in this crate")]

mod announcer;
mod arp;
mod bootp;
pub mod bpf;
mod conntrack;
mod echo;
#[doc(hidden)]
pub mod entry;
mod error;
mod family;
pub mod features;
pub mod firewall;
mod forwarding;
#[cfg(feature = "fuzz")]
pub mod fuzz;
pub mod ipsec;
pub mod ipvs;
mod knock;
mod monitor;
mod mount;
mod namespace;
mod netfilter;
mod netlink;
mod new_flows;
pub mod nft;
mod packet;
mod ping;
pub mod process;
mod queue;
mod rtnl;
pub mod signal;
pub mod sysctl;
mod tap;
pub mod user_namespace;
mod wire;
pub mod wireguard;
pub mod xtables;

pub use announcer::Announcer;
pub use arp::ArpProbe;
pub use bootp::{BootpPort, Station};
pub use conntrack::Flow;
pub use echo::Echo;
pub use error::{Error, Result};
pub use family::{IpFamily, Mac, Protocol, random_mac};
pub use knock::Knock;
pub use monitor::{Event, Monitor};
pub use mount::{MountNamespace, PrivateMounts};
pub use namespace::{Namespace, NamespaceId};
pub use netfilter::Netfilter;
pub use new_flows::NewFlows;
pub use ping::{Ping, PingTap};
pub use queue::{Held, Place, Queue, Segment};
pub use rtnl::Rtnl;
pub use rtnl::address::{Address, AddressOptions};
pub use rtnl::bpf_filter::{Filter, Qdisc};
pub use rtnl::bridge::{PortFlags, VlanMembership};
pub use rtnl::link::{Link, LinkChange, LinkId, LinkIpv6};
pub use rtnl::local_table::LocalRoute;
pub use rtnl::main_rule::{MainRule, RuleKind};
pub use rtnl::main_table::{Hop, MainRoute};
pub use rtnl::mark_rule::MarkRule;
pub use rtnl::neighbour::Neighbour;
pub use rtnl::new_link::{LinkKind, NewLink, VethPeer};
pub use rtnl::route::{NextHop, Route};
pub use rtnl::settings::Ipv4Setting;
pub use rtnl::source_rule::SourceRule;
pub use rtnl::tc::{Bucket, Shaping};
pub use rtnl::vxlan::Vxlan;
pub use tap::Tap;
pub use wire::{Probe, Wire};
