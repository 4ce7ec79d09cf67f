//! Running the entries of legacy iptables.

use super::{MOST_JUMPS, Obstacle, Packet, extensions, padded_name};
use crate::family::octets;
use crate::netlink::Payload;
use crate::nft::HookPoint;
use crate::xtables::{LegacyTable, TARGET_HEADER_BYTES, VERDICT_DROP};
use crate::{IpFamily, Result};

const BUILT_IN: [&str; 5] = ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"];
const VERDICT_RETURN: i32 = -5;

pub fn obstacles(packet: &Packet) -> Result<Vec<Obstacle>> {
    let mut found = Vec::new();
    for name in ["raw", "mangle", "filter"] {
        let Some(table) = LegacyTable::read(packet.family(), name)? else { continue };
        found.extend(packet.hooks().iter().filter_map(|hook| run(&table, name, *hook, packet)));
    }
    Ok(found)
}

fn run(table: &LegacyTable, name: &str, hook: HookPoint, packet: &Packet) -> Option<Obstacle> {
    let ([start, policy], base_chain) = (table.hook(hook as usize)?, BUILT_IN[hook as usize]);
    let entry_at = |offset| Entry { bytes: table.entries().after(offset), family: packet.family() };
    let (mut at, mut chain, mut returns, mut is_certain) = (start, base_chain.to_owned(), Vec::new(), true);
    while returns.len() < MOST_JUMPS {
        let entry = entry_at(at);
        let (target, next) = (entry.target()?, at + entry.length()?);
        let verdict = match name_of(target).as_str() {
            "" => Some(target.u32_at(TARGET_HEADER_BYTES)?.cast_signed()),
            "REJECT" => Some(VERDICT_DROP),
            _ => None,
        };
        let matches = entry.matches(hook, packet);
        is_certain &= matches.is_some() || verdict.is_none_or(|verdict| verdict == VERDICT_DROP);
        match verdict.filter(|_| matches == Some(true)) {
            None => at = next,
            Some(VERDICT_DROP) => {
                let (table, chain) = (name.to_owned(), Some(chain).filter(|_| at != policy));
                return Some(Obstacle { family: None, table, base_chain: base_chain.into(), chain, is_certain });
            }
            Some(VERDICT_RETURN) => (at, chain) = returns.pop().unwrap_or((policy, String::new())),
            Some(..0) => return None,
            // This is how a rule with no target is stored.
            Some(offset) if offset as usize == next => at = next,
            Some(offset) => {
                returns.extend((!entry.is_goto()?).then_some((next, chain)));
                // The entry before a chain holds its name, as the data of an error target.
                let header = entry_at((offset as usize).checked_sub(entry.matches_offset() + 2 * TARGET_HEADER_BYTES)?);
                (at, chain) = (offset as usize, header.target()?.after(TARGET_HEADER_BYTES).text());
            }
        }
    }
    None
}

/// A `struct ipt_entry` or `struct ip6t_entry`, with its matches and its target.
struct Entry<'a> {
    bytes: Payload<'a>,
    family: IpFamily,
}

impl<'a> Entry<'a> {
    fn matches_offset(&self) -> usize {
        self.family.pick(112, 168)
    }

    fn target_offset(&self) -> Option<usize> {
        self.bytes.u16_at(self.family.pick(88, 140)).map(usize::from)
    }

    fn target(&self) -> Option<Payload<'a>> {
        Some(self.bytes.after(self.target_offset()?))
    }

    fn length(&self) -> Option<usize> {
        self.bytes.u16_at(self.family.pick(90, 142)).map(usize::from).filter(|length| *length > 0)
    }

    fn is_goto(&self) -> Option<bool> {
        Some(self.bytes.u8_at(self.family.pick(82, 131))? & self.family.pick(2, 4) != 0)
    }

    fn matches(&self, hook: HookPoint, packet: &Packet) -> Option<bool> {
        let (size, [input, output]) = (self.family.pick(4, 16), packet.links(hook));
        let (names, inverted) = (4 * size, self.bytes.u8_at(self.family.pick(83, 132))?);
        // Each is a value, its place, the place of its mask, and its bit among the inversions.
        let fields = [
            (octets(packet.source.ip()), 0, 2 * size, 0x08),
            (octets(packet.destination.ip()), size, 3 * size, 0x10),
            (padded_name(input), names, names + 32, 0x01),
            (padded_name(output), names + 16, names + 48, 0x02),
        ];
        let is_equal = |value: &[u8], at, mask| {
            value
                .iter()
                .zip(self.bytes.after(at).0)
                .zip(self.bytes.after(mask).0)
                .all(|((a, b), mask)| (a ^ b) & mask == 0)
        };
        let protocol = self.bytes.u16_at(names + 64)?;
        let wants_fragment = self.family == IpFamily::V4 && self.bytes.u8_at(82)? & 1 != 0 && inverted & 0x20 == 0;
        if wants_fragment
            || protocol != 0 && (protocol == packet.protocol as u16) == (inverted & 0x40 != 0)
            || fields.iter().any(|(value, at, mask, bit)| is_equal(value, *at, *mask) == (inverted & bit != 0))
        {
            return Some(false);
        }
        let (mut at, mut outcome) = (self.matches_offset(), Some(true));
        while at < self.target_offset()? {
            let extension = self.bytes.after(at);
            match extensions::holds(
                &name_of(extension),
                extension.u8_at(31)?,
                extension.after(TARGET_HEADER_BYTES),
                packet,
            ) {
                Some(false) => return Some(false),
                holds => outcome = outcome.and(holds),
            }
            at += usize::from(extension.u16_at(0)?).max(TARGET_HEADER_BYTES);
        }
        outcome
    }
}

fn name_of(extension: Payload<'_>) -> String {
    extension.after(2).text()
}
