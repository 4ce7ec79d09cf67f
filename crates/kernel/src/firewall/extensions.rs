//! The matches of iptables, which both kinds store as the structures of `linux/netfilter/xt_*.h`.

use super::Packet;
use crate::Protocol;
use crate::netlink::Payload;

const SYN: u8 = 2;

/// `None` if the match, or this use of it, is unknown.
pub fn holds(name: &str, revision: u8, info: Payload<'_>, packet: &Packet) -> Option<bool> {
    let ports = [packet.source.port(), packet.destination.port()];
    let in_ranges = |inverted: u8| {
        let is_in = |end: usize| Some((info.u16_at(4 * end)?..=info.u16_at(4 * end + 2)?).contains(&ports[end]));
        Some(is_in(0)? != (inverted & 1 != 0) && is_in(1)? != (inverted & 2 != 0))
    };
    Some(match (name, revision) {
        // A limit lets the first packet through.
        ("comment" | "limit" | "hashlimit" | "nfacct", _) => true,
        ("icmp" | "icmp6" | "rt" | "hl", _) => false,
        ("udp", _) => packet.protocol == Protocol::Udp && in_ranges(info.u8_at(8)?)?,
        ("tcp", _) => {
            let [_option, mask, flags, inverted] = info.array_at(8)?;
            packet.protocol == Protocol::Tcp && in_ranges(inverted)? && (SYN & mask == flags) != (inverted & 4 != 0)
        }
        ("multiport", 1) => {
            ports.into_iter().enumerate().try_fold(false, |found, (end, port)| {
                Some(found || usize::from(info.u8_at(0)?) != 1 - end && is_listed(info, port)?)
            })? != info.after(47).is_set()
        }
        ("state", _) => info.u32()? & if packet.is_tracked { 1 << 3 } else { 1 << 6 } != 0,
        ("conntrack", 2 | 3) => {
            let (tested, inverted, states) = (info.u16_at(146)?, info.u16_at(148)?, info.u16_at(150)?);
            let has_state = (states & if packet.is_tracked { 1 << 3 } else { 1 << 8 } != 0) != (inverted & 1 != 0);
            // Other tests than the state matter only if that holds.
            return (tested == 1 || tested & 1 != 0 && !has_state).then_some(has_state);
        }
        ("mark", 1) => (info.u32()? == packet.mark & info.u32_at(4)?) != info.after(8).is_set(),
        ("connmark", 1) => (info.u32()? == 0) != info.after(8).is_set(),
        ("addrtype", 1) => {
            let is_local = [packet.input.is_none(), packet.output.is_none()];
            let has_type = |end: usize| {
                let (wanted, kind) =
                    (info.u16_at(2 * end)?, if is_local[end] { libc::RTN_LOCAL } else { libc::RTN_UNICAST });
                Some(wanted == 0 || (wanted & 1 << kind != 0) != (info.u32_at(4)? & 1 << end != 0))
            };
            has_type(0)? && has_type(1)?
        }
        _ => return None,
    })
}

/// In the list of `multiport`, a flag makes a port the start of a range that the next one ends.
fn is_listed(info: Payload<'_>, port: u16) -> Option<bool> {
    (0..usize::from(info.u8_at(1)?)).try_fold(false, |found, at| {
        let end = at + usize::from(info.after(32 + at).is_set());
        Some(found || (info.u16_at(2 + 2 * at)?..=info.u16_at(2 + 2 * end)?).contains(&port))
    })
}
