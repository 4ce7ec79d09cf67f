//! Tracked flows. The kernel decides a flow's address translation once, at its first packet.

use std::net::{IpAddr, SocketAddr};

use crate::error::{Attempt, Result};
use crate::family::Numbered;
use crate::netfilter::{self, Netfilter};
use crate::netlink::{Message, Payload, flag};
use crate::{IpFamily, Protocol};

const SUBSYSTEM: u8 = 1;
const IPCTNL_MSG_CT_NEW: u8 = 0;
const IPCTNL_MSG_CT_GET: u8 = 1;
const IPCTNL_MSG_CT_DELETE: u8 = 2;
const CTA_TUPLE_ORIG: u16 = 1;
const CTA_TUPLE_REPLY: u16 = 2;
const CTA_STATUS: u16 = 3;
const CTA_PROTOINFO: u16 = 4;
const CTA_HELP: u16 = 5;
const CTA_NAT_SRC: u16 = 6;
const CTA_TIMEOUT: u16 = 7;
const CTA_MARK: u16 = 8;
const CTA_ID: u16 = 12;
const CTA_NAT_DST: u16 = 13;
const CTA_ZONE: u16 = 18;
const CTA_LABELS: u16 = 22;
const CTA_LABELS_MASK: u16 = 23;
const CTA_FILTER: u16 = 25;
const CTA_TUPLE_IP: u16 = 1;
const CTA_TUPLE_PROTO: u16 = 2;
const CTA_IP_V4_SRC: u16 = 1;
const CTA_IP_V4_DST: u16 = 2;
const CTA_IP_V6_SRC: u16 = 3;
const CTA_IP_V6_DST: u16 = 4;
const CTA_PROTO_NUM: u16 = 1;
const CTA_PROTO_SRC_PORT: u16 = 2;
const CTA_PROTO_DST_PORT: u16 = 3;
const CTA_FILTER_ORIG_FLAGS: u16 = 1;
const FILTER_BY_PROTOCOL: u32 = 1 << 3;
const FILTER_BY_DESTINATION_PORT: u32 = 1 << 5;
const CTA_PROTOINFO_TCP: u16 = 1;
const CTA_PROTOINFO_TCP_STATE: u16 = 1;
const CTA_PROTOINFO_TCP_FLAGS: [u16; 2] = [4, 5];
const CTA_NAT_V4_MINIP: u16 = 1;
const CTA_NAT_PROTO: u16 = 3;
const CTA_NAT_V6_MINIP: u16 = 4;
const CTA_PROTONAT_PORT_MIN: u16 = 1;
const TCP_ESTABLISHED: u8 = 3;
/// The window's scale was agreed before the new entry, which must therefore not check sequence numbers.
const TCP_SACK_AND_LIBERAL: u8 = 0x02 | TCP_LIBERAL;
const TCP_LIBERAL: u8 = 0x08;
const TCP_UNACKNOWLEDGED_AND_MAXACK: u8 = 0x10 | 0x20;
const IPS_SEEN_REPLY: u32 = 1 << 1;
const IPS_ASSURED: u32 = 1 << 2;
const IPS_CONFIRMED: u32 = 1 << 3;
const IPS_SRC_NAT: u32 = 1 << 4;
const IPS_SEQ_ADJUST: u32 = 1 << 6;

/// A tracked flow.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Flow {
    /// Its number in the IP header.
    pub protocol: u8,
    /// Who started it.
    pub client: IpAddr,
    /// Where the client sends. The port is 0 in a protocol that has none.
    pub destination: SocketAddr,
    /// Where that really goes, after any translation.
    pub server: SocketAddr,
    client_port: u16,
    /// The client as the server sees it.
    translated_client: SocketAddr,
    status: u32,
    seconds_left: u32,
    mark: u32,
    labels: u128,
    has_helper: bool,
    tcp_state: Option<u8>,
    tuple: Vec<u8>,
    id: Option<[u8; 4]>,
    zone: Option<[u8; 2]>,
}

impl Flow {
    pub(crate) fn parse(message: Payload<'_>, family: IpFamily) -> Option<Self> {
        let endpoint = |tuple: Payload<'_>, address: u16, port: u16| {
            let port =
                tuple.descend(&[CTA_TUPLE_PROTO, port]).and_then(|it| it.array_at(0)).map_or(0, u16::from_be_bytes);
            Some(SocketAddr::new(tuple.descend(&[CTA_TUPLE_IP, address])?.address()?, port))
        };
        let attributes = message.after(netfilter::HEADER_BYTES);
        let (original, reply) = (attributes.get(CTA_TUPLE_ORIG)?, attributes.get(CTA_TUPLE_REPLY)?);
        let (source, destination) = family.pick((CTA_IP_V4_SRC, CTA_IP_V4_DST), (CTA_IP_V6_SRC, CTA_IP_V6_DST));
        let client = endpoint(original, source, CTA_PROTO_SRC_PORT)?;
        let number = |kind| attributes.get(kind).and_then(Payload::be32).unwrap_or(0);
        let tcp_state = attributes.descend(&[CTA_PROTOINFO, CTA_PROTOINFO_TCP, CTA_PROTOINFO_TCP_STATE]);
        Some(Self {
            protocol: original.descend(&[CTA_TUPLE_PROTO, CTA_PROTO_NUM])?.array_at(0).map(u8::from_be_bytes)?,
            client: client.ip(),
            destination: endpoint(original, destination, CTA_PROTO_DST_PORT)?,
            server: endpoint(reply, source, CTA_PROTO_SRC_PORT)?,
            client_port: client.port(),
            translated_client: endpoint(reply, destination, CTA_PROTO_DST_PORT)?,
            status: number(CTA_STATUS),
            seconds_left: number(CTA_TIMEOUT),
            mark: number(CTA_MARK),
            has_helper: attributes.get(CTA_HELP).is_some(),
            labels: attributes.get(CTA_LABELS).and_then(|labels| labels.array_at(0)).map_or(0, u128::from_le_bytes),
            tcp_state: tcp_state.and_then(|state| state.u8_at(0)),
            tuple: original.0.to_vec(),
            id: attributes.get(CTA_ID).and_then(|id| id.array_at(0)),
            zone: attributes.get(CTA_ZONE).and_then(|zone| zone.array_at(0)),
        })
    }

    /// The client, with its port.
    pub fn client_socket(&self) -> SocketAddr {
        SocketAddr::new(self.client, self.client_port)
    }

    /// Whether any packet has come back.
    pub fn is_answered(&self) -> bool {
        self.status & IPS_SEEN_REPLY != 0
    }

    /// Whether it is of TCP and has been set up and not closed, or is of another protocol.
    pub fn is_open(&self) -> bool {
        self.tcp_state.is_none_or(|state| state == TCP_ESTABLISHED)
    }

    /// Whether the kernel reads or changes more of its packets than their addresses and ports, as for FTP.
    pub fn is_inspected(&self) -> bool {
        self.has_helper || self.status & IPS_SEQ_ADJUST != 0
    }

    /// The source and destination with which a packet of either direction leaves.
    pub fn translate(&self, from: SocketAddr, to: SocketAddr) -> (SocketAddr, SocketAddr) {
        if (from, to) == (self.client_socket(), self.destination) {
            (self.translated_client, self.server)
        } else {
            (self.destination, self.client_socket())
        }
    }

    /// Whether a rule has given it this label.
    pub fn has_label(&self, label: u8) -> bool {
        self.labels & 1 << label != 0
    }

    /// Whether its source is translated, and it is an open connection of TCP or UDP that [`Netfilter::pin_flow`] takes.
    pub fn can_be_pinned(&self) -> bool {
        let is_open = self.protocol == Protocol::Udp as u8 || self.tcp_state == Some(TCP_ESTABLISHED);
        is_open && self.status & IPS_SRC_NAT != 0 && self.zone.is_none()
    }

    fn removal(&self) -> Message {
        let mut request = self.request(IPCTNL_MSG_CT_DELETE, 0);
        if let Some(id) = self.id {
            request.bytes(CTA_ID, &id);
        }
        if let Some(zone) = self.zone {
            request.bytes(CTA_ZONE, &zone);
        }
        request
    }

    fn creation(&self) -> Message {
        let family = IpFamily::of(self.client);
        let mut request = self.request(IPCTNL_MSG_CT_NEW, flag::CREATE | flag::EXCLUSIVE);
        // The translations turn this into what the server sends.
        put_tuple(&mut request, CTA_TUPLE_REPLY, self.protocol, self.destination, self.client_socket());
        for (kind, to) in [(CTA_NAT_DST, self.server), (CTA_NAT_SRC, self.translated_client)] {
            request.nest(kind, |nat| {
                nat.address(family.pick(CTA_NAT_V4_MINIP, CTA_NAT_V6_MINIP), to.ip());
                nat.nest(CTA_NAT_PROTO, |ports| _ = ports.bytes(CTA_PROTONAT_PORT_MIN, &to.port().to_be_bytes()));
            });
        }
        request.be32(CTA_STATUS, self.status & (IPS_SEEN_REPLY | IPS_ASSURED | IPS_CONFIRMED));
        request.be32(CTA_TIMEOUT, self.seconds_left).be32(CTA_MARK, self.mark);
        if let Some(state) = self.tcp_state {
            put_tcp(&mut request, Some(state), TCP_SACK_AND_LIBERAL, TCP_SACK_AND_LIBERAL);
        }
        request
    }

    fn request(&self, kind: u8, flags: u16) -> Message {
        let mut request = netfilter::request(SUBSYSTEM, kind, flags, IpFamily::of(self.client).number());
        request.nest(CTA_TUPLE_ORIG, |tuple| _ = tuple.raw(&self.tuple));
        request
    }
}

fn put_tuple(request: &mut Message, kind: u16, protocol: u8, from: SocketAddr, to: SocketAddr) {
    let family = IpFamily::of(from.ip());
    request.nest(kind, |tuple| {
        tuple.nest(CTA_TUPLE_IP, |ends| {
            ends.address(family.pick(CTA_IP_V4_SRC, CTA_IP_V6_SRC), from.ip());
            ends.address(family.pick(CTA_IP_V4_DST, CTA_IP_V6_DST), to.ip());
        });
        tuple.nest(CTA_TUPLE_PROTO, |ends| {
            ends.u8(CTA_PROTO_NUM, protocol).bytes(CTA_PROTO_SRC_PORT, &from.port().to_be_bytes());
            ends.bytes(CTA_PROTO_DST_PORT, &to.port().to_be_bytes());
        });
    });
}

/// Sets those of both sides' flags that are in `mask`.
fn put_tcp(request: &mut Message, state: Option<u8>, flags: u8, mask: u8) {
    request.nest(CTA_PROTOINFO, |info| {
        info.nest(CTA_PROTOINFO_TCP, |tcp| {
            state.iter().for_each(|state| _ = tcp.u8(CTA_PROTOINFO_TCP_STATE, *state));
            CTA_PROTOINFO_TCP_FLAGS.iter().for_each(|side| _ = tcp.bytes(*side, &[flags, mask]));
        });
    });
}

pub(crate) fn label_bits(label: u8) -> [u8; 16] {
    (1_u128 << label).to_le_bytes()
}

impl Netfilter {
    /// The flow that takes packets which arrive with these ends, in the zone 0.
    pub fn flow(&self, protocol: Protocol, from: SocketAddr, to: SocketAddr) -> Result<Option<Flow>> {
        let family = IpFamily::of(from.ip());
        let mut request = netfilter::request(SUBSYSTEM, IPCTNL_MSG_CT_GET, 0, family.number());
        put_tuple(&mut request, CTA_TUPLE_ORIG, protocol.number(), from, to);
        let found = self.0.get(request, |message| Flow::parse(message, family)).or_missing();
        found.doing(|| format!("read the tracked flow from {from} to {to}"))
    }

    /// Stops checking a connection's sequence numbers, and returns whether it is still tracked.
    pub fn make_liberal(&self, flow: &Flow) -> Result<bool> {
        let mut request = flow.request(IPCTNL_MSG_CT_NEW, 0);
        put_tcp(&mut request, None, TCP_LIBERAL, TCP_LIBERAL);
        Ok(self.0.execute(request).or_missing().doing(|| format!("change a flow to {}", flow.destination))?.is_some())
    }

    /// Has a flow end within so many seconds, unless it has another packet.
    pub fn shorten_flow(&self, flow: &Flow, seconds: u32) -> Result<()> {
        let mut request = flow.request(IPCTNL_MSG_CT_NEW, 0);
        request.be32(CTA_TIMEOUT, seconds.min(flow.seconds_left));
        self.0.execute(request).or_missing().map(drop).doing(|| format!("change a flow to {}", flow.destination))
    }

    /// Takes a label off a connection of TCP, and has it forget what it took for the last acknowledged and
    /// unacknowledged data. One that is open gets `seconds` to live.
    pub fn forget_acknowledgements(&self, flow: &Flow, label: u8, seconds: u32) -> Result<()> {
        let mut request = flow.request(IPCTNL_MSG_CT_NEW, 0);
        if flow.tcp_state == Some(TCP_ESTABLISHED) {
            request.be32(CTA_TIMEOUT, seconds);
        }
        put_tcp(&mut request, None, 0, TCP_UNACKNOWLEDGED_AND_MAXACK);
        request.bytes(CTA_LABELS, &[0; 16]).bytes(CTA_LABELS_MASK, &label_bits(label));
        self.0.execute(request).or_missing().map(drop).doing(|| format!("change a flow to {}", flow.destination))
    }

    /// The flows of one family, and of one protocol or all, that `is_wanted` picks.
    pub fn flows(
        &self,
        family: IpFamily,
        protocol: Option<Protocol>,
        is_wanted: impl FnMut(&Flow) -> bool,
    ) -> Result<Vec<Flow>> {
        self.flows_to(family, protocol.map(|protocol| (protocol, None)), is_wanted)
    }

    /// The same for one destination port too, as the client calls it. The kernel sends no others.
    pub fn flows_to(
        &self,
        family: IpFamily,
        transport: Option<(Protocol, Option<u16>)>,
        mut is_wanted: impl FnMut(&Flow) -> bool,
    ) -> Result<Vec<Flow>> {
        let mut request = netfilter::request(SUBSYSTEM, IPCTNL_MSG_CT_GET, 0, family.number());
        if let Some((protocol, port)) = transport {
            request.nest(CTA_FILTER, |filter| {
                filter.u32(CTA_FILTER_ORIG_FLAGS, FILTER_BY_PROTOCOL | port.map_or(0, |_| FILTER_BY_DESTINATION_PORT));
            });
            request.nest(CTA_TUPLE_ORIG, |tuple| {
                tuple.nest(CTA_TUPLE_PROTO, |transport| {
                    transport.u8(CTA_PROTO_NUM, protocol as u8);
                    port.iter().for_each(|port| _ = transport.bytes(CTA_PROTO_DST_PORT, &port.to_be_bytes()));
                });
            });
        }
        let flows = self.0.dump(request, |message| Flow::parse(message, family).filter(&mut is_wanted));
        flows.doing(|| "list the tracked flows (module nf_conntrack_netlink)".into())
    }

    /// Forgets a flow, if it is still tracked, so that its next packet meets the rules afresh.
    pub fn forget_flow(&self, flow: &Flow) -> Result<()> {
        let removal = self.0.execute(flow.removal()).or_missing();
        removal.map(drop).doing(|| format!("forget a flow to {}", flow.destination))
    }

    /// Replaces a flow's entry by one with the same translations, if it is still tracked.
    ///
    /// The kernel ends a masqueraded flow when its route moves to another link, and the new entry is tied to none. A
    /// packet that comes between the two is taken for the start of another flow.
    pub fn pin_flow(&self, flow: &Flow) -> Result<()> {
        let (action, creation) = (|| format!("keep a flow to {}", flow.destination), flow.creation());
        match self.0.execute(flow.removal()).or_missing().doing(action)? {
            Some(()) => self.0.execute(creation).or_existing().doing(action),
            None => Ok(()),
        }
    }
}
