//! Running the expressions of nftables. Attributes private to one appear by number, in the order of `nf_tables.h`.

use std::cmp::Ordering;

use super::{MOST_JUMPS, Obstacle, Packet, extensions, padded_name};
use crate::error::{Attempt, Result};
use crate::family::{Numbered, octets};
use crate::netfilter::{self, HEADER_BYTES};
use crate::netlink::{Message, Payload};
use crate::nft::{HookPoint, Verdict, wire};
use crate::{IpFamily, Netfilter};

const TABLE_FLAGS: u16 = 2;
const TABLE_IS_DORMANT: u32 = 1;

struct BaseChain {
    family: u8,
    table: String,
    name: String,
    hook: HookPoint,
    drops_by_default: bool,
}

pub fn obstacles(netfilter: &Netfilter, packet: &Packet) -> Result<Vec<Obstacle>> {
    let parse = |message: Payload<'_>| {
        let (family, chain) = (message.u8_at(0)?, message.after(HEADER_BYTES));
        let number = chain.descend(&[wire::CHAIN_HOOK, wire::HOOK_NUMBER])?.be32()?;
        let sees_packet = family == libc::NFPROTO_INET as u8 || family == packet.family().number();
        (sees_packet && chain.get(wire::CHAIN_TYPE)?.text() == "filter").then_some(BaseChain {
            family,
            table: chain.get(1)?.text(),
            name: chain.get(wire::CHAIN_NAME)?.text(),
            hook: packet.hooks().iter().copied().find(|hook| *hook as u32 == number)?,
            drops_by_default: chain.get(wire::CHAIN_POLICY)?.be32()? == libc::NF_DROP as u32,
        })
    };
    let chains = netfilter.0.dump(netfilter::request(wire::SUBSYSTEM, wire::GET_CHAIN, 0, 0), parse);
    let chains = chains.doing(|| "list the chains of nftables".into())?;
    chains.iter().filter_map(|base| Walk { netfilter, packet, base, is_certain: true }.obstacle().transpose()).collect()
}

/// A packet's way through one base chain.
struct Walk<'a> {
    netfilter: &'a Netfilter,
    packet: &'a Packet,
    base: &'a BaseChain,
    is_certain: bool,
}

enum Fate {
    Accepted,
    DroppedIn(String),
    Returned,
}

/// What one expression does to its rule.
enum Step {
    Next,
    NoMatch,
    Decide(Verdict),
}

/// Each byte is `None` while it holds something that we could not work out.
struct Registers([Option<u8>; 80]);

impl Registers {
    /// Registers have two numberings, in units of 16 bytes and of 4.
    fn place(register: Payload<'_>) -> Option<usize> {
        register
            .be32()
            .map(|number| number as usize)
            .map(|number| if number < 8 { 16 * number } else { 4 * (number - 4) })
    }

    fn read(&self, register: Payload<'_>, length: usize) -> Option<Vec<u8>> {
        self.0.get(Self::place(register)?..)?.get(..length)?.iter().copied().collect()
    }

    fn write(&mut self, register: Payload<'_>, value: Option<Vec<u8>>) -> Option<()> {
        let bytes = self.0.get_mut(Self::place(register)?..)?;
        match value {
            Some(value) => {
                bytes.get_mut(..value.len().next_multiple_of(4))?.fill(Some(0));
                bytes.iter_mut().zip(value).for_each(|(byte, value)| *byte = Some(value));
            }
            None => bytes.fill(None),
        }
        Some(())
    }
}

impl Walk<'_> {
    fn obstacle(mut self) -> Result<Option<Obstacle>> {
        let BaseChain { family, table, name, drops_by_default, .. } = self.base;
        let flags =
            self.netfilter.0.get(self.request(wire::GET_TABLE), |it| it.after(HEADER_BYTES).get(TABLE_FLAGS)?.be32());
        if flags.is_ok_and(|flags| flags & TABLE_IS_DORMANT != 0) {
            return Ok(None);
        }
        let chain = match self.chain(name, 0)? {
            Fate::DroppedIn(chain) => Some(chain),
            Fate::Returned if *drops_by_default => None,
            Fate::Returned | Fate::Accepted => return Ok(None),
        };
        let family = Some(IpFamily::from_number(*family).map_or("inet", |family| family.pick("ip", "ip6")));
        Ok(Some(Obstacle {
            family,
            table: table.clone(),
            base_chain: name.clone(),
            chain,
            is_certain: self.is_certain,
        }))
    }

    fn chain(&mut self, name: &str, depth: usize) -> Result<Fate> {
        let mut request = self.request(wire::GET_RULE);
        request.text(wire::RULE_CHAIN, name);
        let expressions =
            |rule: Payload<'_>| rule.after(HEADER_BYTES).get(wire::RULE_EXPRESSIONS).map(|it| it.0.to_vec());
        let rules =
            self.netfilter.0.dump(request, expressions).or_missing().doing(|| format!("list nftables chain {name}"))?;
        for rule in rules.iter().flatten().filter(|_| depth < MOST_JUMPS) {
            match self.rule(Payload(rule)) {
                None => {}
                Some(Verdict::Accept) => return Ok(Fate::Accepted),
                Some(Verdict::Drop) => return Ok(Fate::DroppedIn(name.to_owned())),
                Some(Verdict::Return) => break,
                Some(Verdict::Goto(next)) => return self.chain(&next, depth + 1),
                Some(Verdict::Jump(next)) => match self.chain(&next, depth + 1)? {
                    Fate::Returned => {}
                    fate => return Ok(fate),
                },
            }
        }
        Ok(Fate::Returned)
    }

    fn rule(&mut self, expressions: Payload<'_>) -> Option<Verdict> {
        let (mut registers, mut is_understood) = (Registers([None; 80]), true);
        for (_, expression) in expressions.attributes() {
            let (name, data) = (
                expression.get(wire::EXPRESSION_NAME)?.text(),
                expression.get(wire::EXPRESSION_DATA).unwrap_or_default(),
            );
            match self.step(&name, data, &mut registers) {
                Some(Step::Next) => {}
                Some(Step::NoMatch) => return None,
                Some(Step::Decide(verdict)) => {
                    self.is_certain &= is_understood || verdict == Verdict::Drop;
                    return is_understood.then_some(verdict);
                }
                None => {
                    // A map may hold any verdict.
                    self.is_certain &= !(name == "queue" || name == "lookup" && data.get(3).is_some());
                    is_understood = false;
                }
            }
        }
        None
    }

    /// `None` if the expression, or what it reads, is unknown.
    fn step(&self, name: &str, data: Payload<'_>, registers: &mut Registers) -> Option<Step> {
        let (number, constant) =
            (|kind| data.get(kind)?.be32(), |kind| Some(data.descend(&[kind, wire::DATA_VALUE])?.0));
        let test = |holds| Some(if holds { Step::Next } else { Step::NoMatch });
        let (target, value) = match name {
            "counter" | "log" | "limit" | "notrack" | "objref" | "dynset" | "last" | "flow_offload" => {
                return Some(Step::Next);
            }
            // With no destination register they set something, which we take to be of no consequence.
            "meta" | "ct" | "payload" | "exthdr" if data.get(1).is_none() => return Some(Step::Next),
            "reject" => return Some(Step::Decide(Verdict::Drop)),
            "target" if data.get(1)?.text() == "REJECT" => return Some(Step::Decide(Verdict::Drop)),
            "target" => return Some(Step::Next),
            "match" => {
                return test(extensions::holds(&data.get(1)?.text(), number(2)? as u8, data.get(3)?, self.packet)?);
            }
            "immediate" if number(1)? == 0 => {
                return Some(Verdict::parse(data.get(2)?).map_or(Step::Next, Step::Decide));
            }
            "cmp" => {
                let operators = [
                    Ordering::is_eq,
                    Ordering::is_ne,
                    Ordering::is_lt,
                    Ordering::is_le,
                    Ordering::is_gt,
                    Ordering::is_ge,
                ];
                let operator = operators.get(number(2)? as usize).copied()?;
                return test(operator(registers.read(data.get(1)?, constant(3)?.len())?.as_slice().cmp(constant(3)?)));
            }
            "range" => {
                let value = registers.read(data.get(1)?, constant(3)?.len())?;
                return test((constant(3)?..=constant(4)?).contains(&value.as_slice()) == (number(2)? == 0));
            }
            "lookup" => return self.look_up(data, registers),
            "immediate" => (1, constant(2).map(<[u8]>::to_vec)),
            "meta" => (1, self.meta(number(2)?)),
            "ct" => (1, self.flow(number(2)?)),
            "payload" => (
                1,
                self.header(number(2)?)
                    .and_then(|it| Some(it.get(number(3)? as usize..)?.get(..number(4)? as usize)?.to_vec())),
            ),
            "fib" => (1, self.route(number(2)?, number(3)?)),
            "bitwise" => {
                let masked = registers.read(data.get(1)?, number(3)? as usize).zip(constant(4).zip(constant(5)));
                (
                    2,
                    masked.map(|(value, (mask, xor))| {
                        value.iter().zip(mask).zip(xor).map(|((it, mask), xor)| it & mask ^ xor).collect()
                    }),
                )
            }
            _ => return None,
        };
        registers.write(data.get(target)?, value).map(|()| Step::Next)
    }

    /// The kernel is asked, so sets of every kind work alike.
    fn look_up(&self, data: Payload<'_>, registers: &mut Registers) -> Option<Step> {
        let (set, is_inverted) = (data.get(1)?.text(), data.get(5).and_then(Payload::be32) == Some(1));
        let mut request = self.request(wire::GET_SET);
        request.text(wire::SET_NAME, &set);
        let length =
            self.netfilter.0.get(request, |it| it.after(HEADER_BYTES).get(wire::SET_KEY_LENGTH)?.be32()).ok()?;
        let (key, mut request) = (registers.read(data.get(2)?, length as usize)?, self.request(wire::GET_ELEMENTS));
        request.text(wire::ELEMENTS_SET, &set).nest(wire::ELEMENTS_LIST, |list| {
            list.nest(wire::LIST_ITEM, |item| wire::put_value(item, wire::ELEMENT_KEY, &key));
        });
        let path = [wire::ELEMENTS_LIST, wire::LIST_ITEM, wire::ELEMENT_DATA];
        let found = self
            .netfilter
            .0
            .get(request, |it| Some(it.after(HEADER_BYTES).descend(&path).unwrap_or_default().0.to_vec()));
        match (found.or_missing().ok()?, data.get(3)) {
            (found, _) if found.is_some() == is_inverted => Some(Step::NoMatch),
            (Some(mapped), Some(register)) => match Verdict::parse(Payload(&mapped)) {
                Some(verdict) => Some(Step::Decide(verdict)),
                None => registers
                    .write(register, Payload(&mapped).get(wire::DATA_VALUE).map(|it| it.0.to_vec()))
                    .map(|()| Step::Next),
            },
            _ => Some(Step::Next),
        }
    }

    fn meta(&self, key: u32) -> Option<Vec<u8>> {
        let (family, links) = (self.packet.family(), self.packet.links(self.base.hook));
        Some(match key.cast_signed() {
            libc::NFT_META_PROTOCOL => (family.pick(libc::ETH_P_IP, libc::ETH_P_IPV6) as u16).to_be_bytes().into(),
            libc::NFT_META_MARK => self.packet.mark.to_ne_bytes().into(),
            libc::NFT_META_PKTTYPE => vec![0; 4],
            key @ (libc::NFT_META_IIF | libc::NFT_META_OIF) => {
                links[usize::from(key == libc::NFT_META_OIF)].map_or(0, |link| link.index).to_ne_bytes().into()
            }
            key @ (libc::NFT_META_IIFNAME | libc::NFT_META_OIFNAME) => {
                padded_name(links[usize::from(key == libc::NFT_META_OIFNAME)])
            }
            libc::NFT_META_NFPROTO => vec![family.number()],
            libc::NFT_META_L4PROTO => vec![self.packet.protocol.number()],
            _ => return None,
        })
    }

    fn flow(&self, key: u32) -> Option<Vec<u8>> {
        let (new, untracked): (u32, u32) = (1 << 3, 1 << 6);
        match key.cast_signed() {
            libc::NFT_CT_STATE => Some(if self.packet.is_tracked { new } else { untracked }.to_ne_bytes().into()),
            libc::NFT_CT_DIRECTION | libc::NFT_CT_STATUS | libc::NFT_CT_MARK => Some(vec![0; 4]),
            _ => None,
        }
    }

    /// Every address is taken to have a route.
    fn route(&self, result: u32, flags: u32) -> Option<Vec<u8>> {
        let is_local = if flags & 1 != 0 { self.packet.input.is_none() } else { self.packet.output.is_none() };
        let address_type = if is_local { libc::RTN_LOCAL } else { libc::RTN_UNICAST };
        [(1, 1), (3, address_type.into())]
            .into_iter()
            .find(|it| it.0 == result)
            .map(|(_, it): (u32, u32)| it.to_ne_bytes().into())
    }

    fn header(&self, base: u32) -> Option<Vec<u8>> {
        let Packet { protocol, source, destination, .. } = self.packet;
        let (ipv4, ipv6) =
            ([0x45, 0, 0, 60, 0, 0, 0, 0, 64, protocol.number(), 0, 0], [0x60, 0, 0, 0, 0, 20, protocol.number(), 64]);
        let syn = [0, 0, 0, 0, 0, 0, 0, 0, 0x50, 0x02, 0, 0, 0, 0, 0, 0];
        match base.cast_signed() {
            libc::NFT_PAYLOAD_NETWORK_HEADER => Some(
                [self.packet.family().pick(&ipv4[..], &ipv6), &octets(source.ip()), &octets(destination.ip())].concat(),
            ),
            libc::NFT_PAYLOAD_TRANSPORT_HEADER => {
                Some([&source.port().to_be_bytes()[..], &destination.port().to_be_bytes(), &syn].concat())
            }
            _ => None,
        }
    }

    fn request(&self, kind: u8) -> Message {
        let mut request = netfilter::request(wire::SUBSYSTEM, kind, 0, self.base.family);
        request.text(1, &self.base.table);
        request
    }
}
