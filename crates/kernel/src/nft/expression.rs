//! Compiles statements to the kernel's expressions. Registers are allocated here and nowhere else.
//!
//! Attributes private to one expression appear by number, in the order of `nf_tables.h`.

use ipnet::IpNet;

use super::rule::netmask;
use super::{Family, Field, Rule, Statement, Test, Type, Verdict, wire};
use crate::IpFamily;
use crate::conntrack::label_bits;
use crate::family::Numbered;
use crate::family::octets;
use crate::netlink::{Message, Payload};

const VERDICT_REGISTER: u32 = 0;
/// No value outlives its statement, so each statement starts here.
const FIRST_REGISTER: u32 = register_at(0);

const LINK_HEADER: u32 = 0;
const NETWORK_HEADER: u32 = 1;
const TRANSPORT_HEADER: u32 = 2;
const META_PROTOCOL: u32 = 1;
const META_MARK: u32 = 3;
const META_IIF: u32 = 4;
const META_IIFNAME: u32 = 6;
const META_OIFNAME: u32 = 7;
const META_NFPROTO: u32 = 15;
const META_L4PROTO: u32 = 16;
const META_PKTTYPE: u32 = 19;
const CT_STATE: u32 = 0;
const CT_DIRECTION: u32 = 1;
const CT_STATUS: u32 = 2;
const CT_PROTO_SRC: u32 = 11;
const CT_PROTO_DST: u32 = 12;
const CT_LABELS: u32 = 13;
const CT_SRC_IP: u32 = 19;
const CT_DST_IP: u32 = 20;
const CT_SRC_IP6: u32 = 21;
const CT_DST_IP6: u32 = 22;
const CT_ORIGINAL: u8 = 0;
const CT_REPLY: u8 = 1;
const QUEUE_BYPASS: u16 = 1;
/// The types of ICMPv6 from the first of MLD to the last, with neighbour discovery between them.
const FIRST_DISCOVERY: u8 = 130;
const LAST_DISCOVERY: u8 = 143;
const TCP_FLAGS_OFFSET: u32 = 13;
const TCP_SYN: u8 = 0x02;
const TCP_ACK: u8 = 0x10;
const IPS_DST_NAT: u32 = 1 << 5;
const FIB_OUTPUT_LINK: u32 = 1;
const FIB_ADDRESS_TYPE: u32 = 3;
const FIB_OF_SOURCE: u32 = 1;
const FIB_THROUGH_INPUT: u32 = 1 << 3;
const FIB_OF_DESTINATION: u32 = 1 << 1;
const NAT_SOURCE: u32 = 0;
const TCP_OPTION: u32 = 1;
const TCP_OPTION_MSS: u8 = 2;
const NAT_DESTINATION: u32 = 1;
const NAT_FULLY_RANDOM: u32 = 1 << 4;
const NUMGEN_RANDOM: u32 = 1;
const DYNSET_UPDATE: u32 = 1;
const REJECT_WITH_RESET: u32 = 1;
const REJECT_WITH_ICMP: u32 = 2;
const PORT_UNREACHABLE: u8 = 1;
/// Where the identifier is, counting from the UDP header.
const VXLAN_ID_OFFSET: u32 = 12;

#[derive(Clone, Copy)]
enum Sense {
    Holds = 0,
    Fails = 1,
}

/// Appends a rule's expressions to `list`.
pub(super) fn compile(rule: &Rule, table: Family, list: &mut Message) {
    let family = if let Family::Ip(family) = table { Some(family) } else { None };
    let mut compiler = Compiler { list, table, family };
    rule.statements.iter().for_each(|statement| compiler.statement(statement));
}

struct Compiler<'a> {
    list: &'a mut Message,
    table: Family,
    /// The family that every packet has at this point of the rule.
    family: Option<IpFamily>,
}

impl Compiler<'_> {
    fn statement(&mut self, statement: &Statement) {
        match statement {
            Statement::If(test) => self.test(test, Sense::Holds),
            Statement::Unless(test) => self.test(test, Sense::Fails),
            Statement::IfDestinationTranslated => self.flow_bits(CT_STATUS, IPS_DST_NAT, Sense::Fails),
            Statement::UnlessDestinationTranslated => self.flow_bits(CT_STATUS, IPS_DST_NAT, Sense::Holds),
            Statement::IfState(state) => self.flow_bits(CT_STATE, *state as u32, Sense::Fails),
            Statement::Remember(fields, set) => {
                self.load(fields);
                self.emit("dynset", |add| add.text(1, set).be32(3, 0).be32(4, FIRST_REGISTER));
            }
            Statement::Renew { map, key, to, seconds } => {
                self.load(&[&key[..], to].concat());
                let data_register = register_at(key.iter().map(|field| words(field.value_type())).sum());
                self.emit("dynset", |update| {
                    update.text(1, map).be32(3, DYNSET_UPDATE).be32(4, FIRST_REGISTER).be32(5, data_register);
                    update.bytes(6, &(u64::from(*seconds) * 1000).to_be_bytes())
                });
            }
            Statement::IfIptablesSeesDnat => self.emit("match", |extension| {
                extension.text(wire::MATCH_NAME, "conntrack").be32(2, 3).bytes(wire::MATCH_INFO, &conntrack_dnat())
            }),
            Statement::IfIptablesSeesMark(bits) => self.emit("match", |extension| {
                let value_and_mask = [*bits, *bits, 0, 0].map(u32::to_ne_bytes);
                extension
                    .text(wire::MATCH_NAME, "mark")
                    .be32(2, 1)
                    .bytes(wire::MATCH_INFO, value_and_mask.as_flattened())
            }),
            Statement::Mark(bits) => self.change_mark(*bits, *bits),
            Statement::Unmark(bits) => self.change_mark(*bits, 0),
            Statement::Label(label) => {
                self.constant(&label_bits(*label));
                self.emit("ct", |ct| ct.be32(2, CT_LABELS).be32(4, FIRST_REGISTER));
            }
            Statement::UseTimeouts(name) => self.emit("objref", |it| it.be32(1, wire::OBJECT_TIMEOUTS).text(2, name)),
            Statement::Untrack => self.emit("notrack", |untrack| untrack),
            Statement::Queue(number) => {
                self.emit("queue", |queue| queue.bytes(1, &number.to_be_bytes()).bytes(3, &QUEUE_BYPASS.to_be_bytes()))
            }
            Statement::IptablesQueue(number) => self.emit("target", |target| {
                let first_count_and_flags = [*number, 1, QUEUE_BYPASS, 0].map(u16::to_ne_bytes);
                target
                    .text(wire::MATCH_NAME, "NFQUEUE")
                    .be32(2, 3)
                    .bytes(wire::MATCH_INFO, first_count_and_flags.as_flattened())
            }),
            Statement::Count => self.emit("counter", |counter| counter),
            Statement::DnatByMap(family, fields, map) => {
                self.require(*family);
                self.look_up(fields, map, |lookup| lookup.be32(3, FIRST_REGISTER));
                let port_register = register_at(words(Type::Address(*family)));
                self.emit("nat", |nat| {
                    nat.be32(1, NAT_DESTINATION).be32(2, family.number().into());
                    nat.be32(3, FIRST_REGISTER).be32(5, port_register)
                });
            }
            Statement::VerdictByMap(fields, map) => {
                self.look_up(fields, map, |lookup| lookup.be32(3, VERDICT_REGISTER))
            }
            Statement::KeepSource(family) => self.keep(NAT_SOURCE, Field::Source, *family),
            Statement::KeepDestination(family) => self.keep(NAT_DESTINATION, Field::Destination, *family),
            Statement::LimitSegmentSize(size) => {
                self.constant(&size.to_be_bytes());
                self.emit("exthdr", |option| {
                    option.u8(2, TCP_OPTION_MSS).be32(3, 2).be32(4, 2).be32(6, TCP_OPTION).be32(7, FIRST_REGISTER)
                });
            }
            Statement::Masquerade => self.emit("masq", |masquerade| masquerade),
            Statement::MasqueradeRandomly => self.emit("masq", |masquerade| masquerade.be32(1, NAT_FULLY_RANDOM)),
            Statement::Reset => self.emit("reject", |reject| reject.be32(1, REJECT_WITH_RESET)),
            Statement::Reject => self.emit("reject", |reject| reject.be32(1, REJECT_WITH_ICMP).u8(2, PORT_UNREACHABLE)),
            Statement::Verdict(verdict) => self.emit("immediate", |immediate| {
                immediate.be32(wire::IMMEDIATE_REGISTER, VERDICT_REGISTER);
                immediate.nest(wire::IMMEDIATE_DATA, |data| verdict.encode(data))
            }),
        }
    }

    fn test(&mut self, test: &Test, sense: Sense) {
        match test {
            Test::Equals(field, value) => {
                self.load(&[*field]);
                self.compare(&value.to_bytes(), sense);
            }
            Test::SourceIn(net) => self.subnet(Field::Source, *net, sense),
            Test::DestinationIn(net) => self.subnet(Field::Destination, *net, sense),
            Test::FromHost => {
                self.meta(FIRST_REGISTER, META_IIF);
                self.compare(&[0; 4], sense);
            }
            Test::Reply => {
                self.flow(CT_DIRECTION);
                self.compare(&[CT_REPLY], sense);
            }
            Test::OpensTcp => {
                self.payload(FIRST_REGISTER, TRANSPORT_HEADER, TCP_FLAGS_OFFSET, 1);
                self.mask(&[TCP_SYN | TCP_ACK]);
                self.compare(&[TCP_SYN], sense);
            }
            Test::PortIn(field, first, last) => {
                self.load(&[*field]);
                self.range(&first.to_be_bytes(), &last.to_be_bytes(), sense);
            }
            Test::NeighbourDiscovery => {
                self.load(&[Field::Protocol]);
                self.compare(&[libc::IPPROTO_ICMPV6 as u8], Sense::Holds);
                self.payload(FIRST_REGISTER, TRANSPORT_HEADER, 0, 1);
                self.range(&[FIRST_DISCOVERY], &[LAST_DISCOVERY], sense);
            }
            Test::InputLinkPrefix(prefix) => {
                self.load(&[Field::InputLink]);
                self.compare(prefix.as_bytes(), sense);
            }
            Test::OutputLinkPrefix(prefix) => {
                self.load(&[Field::OutputLink]);
                self.compare(prefix.as_bytes(), sense);
            }
            Test::FrameForHost => {
                self.meta(FIRST_REGISTER, META_PKTTYPE);
                self.compare(&[libc::PACKET_HOST], sense);
            }
            Test::ForeignSource => {
                let question = FIB_OF_SOURCE | FIB_THROUGH_INPUT;
                self.emit("fib", |fib| fib.be32(1, FIRST_REGISTER).be32(2, FIB_OUTPUT_LINK).be32(3, question));
                self.compare(&[0; 4], sense);
            }
            Test::Marked(bits) => {
                self.meta(FIRST_REGISTER, META_MARK);
                self.mask(&bits.to_ne_bytes());
                self.compare(&bits.to_ne_bytes(), sense);
            }
            Test::VxlanId(id) => {
                self.payload(FIRST_REGISTER, TRANSPORT_HEADER, VXLAN_ID_OFFSET, 3);
                self.compare(&id.to_be_bytes()[1..], sense);
            }
            Test::Member(fields, set) => self.look_up(fields, set, |lookup| lookup.be32(5, sense as u32)),
            Test::LocalDestination => {
                self.emit("fib", |fib| {
                    fib.be32(1, FIRST_REGISTER).be32(2, FIB_ADDRESS_TYPE).be32(3, FIB_OF_DESTINATION)
                });
                self.compare(&u32::from(libc::RTN_LOCAL).to_ne_bytes(), sense);
            }
        }
    }

    fn keep(&mut self, kind: u32, field: fn(IpFamily) -> Field, family: IpFamily) {
        self.load(&[field(family)]);
        self.emit("nat", |nat| nat.be32(1, kind).be32(2, family.number().into()).be32(3, FIRST_REGISTER));
    }

    fn change_mark(&mut self, bits: u32, to: u32) {
        self.meta(FIRST_REGISTER, META_MARK);
        self.mask_and_flip(FIRST_REGISTER, &(!bits).to_ne_bytes(), &to.to_ne_bytes());
        self.emit("meta", |meta| meta.be32(2, META_MARK).be32(3, FIRST_REGISTER));
    }

    /// Compares those bits with 0.
    fn flow_bits(&mut self, key: u32, bits: u32, sense: Sense) {
        self.flow(key);
        self.mask(&bits.to_ne_bytes());
        self.compare(&[0; 4], sense);
    }

    fn subnet(&mut self, field: fn(IpFamily) -> Field, net: IpNet, sense: Sense) {
        self.load(&[field(IpFamily::of(net.addr()))]);
        if net.prefix_len() < net.max_prefix_len() {
            self.mask(&octets(net.netmask()));
        }
        self.compare(&octets(net.network()), sense);
    }

    /// Loads fields side by side, as the key of a set has them.
    fn load(&mut self, fields: &[Field]) {
        for field in fields {
            if let Type::Address(family) = field.value_type() {
                self.require(family);
            }
        }
        let mut word = 0;
        for field in fields {
            let (register, size) = (register_at(word), field.value_type().size() as u32);
            match *field {
                Field::Source(family) => self.payload(register, NETWORK_HEADER, family.pick(12, 8), size),
                Field::SourceSubnet(family, length) => {
                    self.payload(register, NETWORK_HEADER, family.pick(12, 8), size);
                    self.mask_and_flip(register, &octets(netmask(family, length)), &vec![0; size as usize]);
                }
                Field::Random { first, count } => {
                    self.emit("numgen", |it| it.be32(1, register).be32(2, count).be32(3, NUMGEN_RANDOM).be32(4, first))
                }
                Field::Destination(family) => self.payload(register, NETWORK_HEADER, family.pick(16, 24), size),
                Field::DestinationPort => self.payload(register, TRANSPORT_HEADER, 2, size),
                Field::SourceMac => self.payload(register, LINK_HEADER, 6, size),
                Field::Protocol => self.meta(register, META_L4PROTO),
                Field::InputLink => self.meta(register, META_IIFNAME),
                Field::OutputLink => self.meta(register, META_OIFNAME),
                Field::SourcePort => self.payload(register, TRANSPORT_HEADER, 0, size),
                Field::OriginalDestinationPort => self.tuple(register, CT_PROTO_DST, CT_ORIGINAL),
                Field::Client(family) => self.tuple(register, family.pick(CT_SRC_IP, CT_SRC_IP6), CT_ORIGINAL),
                Field::Server(family) => self.tuple(register, family.pick(CT_SRC_IP, CT_SRC_IP6), CT_REPLY),
                Field::Called(family) => self.tuple(register, family.pick(CT_DST_IP, CT_DST_IP6), CT_ORIGINAL),
                Field::ServerPort => self.tuple(register, CT_PROTO_SRC, CT_REPLY),
            }
            word += words(field.value_type());
        }
    }

    /// An offset into a header means nothing until the family is known.
    fn require(&mut self, family: IpFamily) {
        if self.family.replace(family) == Some(family) {
            return;
        }
        if self.table == Family::Bridge {
            self.meta(FIRST_REGISTER, META_PROTOCOL);
            self.compare(&(family.pick(libc::ETH_P_IP, libc::ETH_P_IPV6) as u16).to_be_bytes(), Sense::Holds);
        } else {
            self.meta(FIRST_REGISTER, META_NFPROTO);
            self.compare(&[family.number()], Sense::Holds);
        }
    }

    fn payload(&mut self, register: u32, header: u32, offset: u32, size: u32) {
        self.emit("payload", |payload| payload.be32(1, register).be32(2, header).be32(3, offset).be32(4, size));
    }

    fn constant(&mut self, value: &[u8]) {
        self.emit("immediate", |immediate| {
            wire::put_value(immediate.be32(wire::IMMEDIATE_REGISTER, FIRST_REGISTER), wire::IMMEDIATE_DATA, value);
            immediate
        });
    }

    fn flow(&mut self, key: u32) {
        self.emit("ct", |ct| ct.be32(1, FIRST_REGISTER).be32(2, key));
    }

    fn tuple(&mut self, register: u32, key: u32, direction: u8) {
        self.emit("ct", |ct| ct.be32(1, register).be32(2, key).u8(3, direction));
    }

    fn meta(&mut self, register: u32, key: u32) {
        self.emit("meta", |meta| meta.be32(1, register).be32(2, key));
    }

    fn mask(&mut self, mask: &[u8]) {
        self.mask_and_flip(FIRST_REGISTER, mask, &vec![0; mask.len()]);
    }

    fn mask_and_flip(&mut self, register: u32, mask: &[u8], flip: &[u8]) {
        self.emit("bitwise", |bitwise| {
            bitwise.be32(1, register).be32(2, register).be32(3, mask.len() as u32);
            wire::put_value(bitwise, 4, mask);
            wire::put_value(bitwise, 5, flip);
            bitwise
        });
    }

    fn compare(&mut self, value: &[u8], sense: Sense) {
        self.emit("cmp", |cmp| {
            wire::put_value(cmp.be32(1, FIRST_REGISTER).be32(2, sense as u32), 3, value);
            cmp
        });
    }

    fn range(&mut self, first: &[u8], last: &[u8], sense: Sense) {
        self.emit("range", |range| {
            wire::put_value(range.be32(1, FIRST_REGISTER).be32(2, sense as u32), 3, first);
            wire::put_value(range, 4, last);
            range
        });
    }

    fn look_up(&mut self, fields: &[Field], set: &str, finish: impl FnOnce(&mut Message) -> &mut Message) {
        self.load(fields);
        self.emit("lookup", |lookup| finish(lookup.text(1, set).be32(2, FIRST_REGISTER)));
    }

    fn emit(&mut self, name: &str, fill: impl FnOnce(&mut Message) -> &mut Message) {
        self.list.nest(wire::LIST_ITEM, |expression| {
            expression.text(wire::EXPRESSION_NAME, name).nest(wire::EXPRESSION_DATA, |data| {
                fill(data);
            });
        });
    }
}

/// The `struct xt_conntrack_mtinfo3` of `-m conntrack --ctstate DNAT`.
fn conntrack_dnat() -> [u8; 168] {
    const MATCH_FLAGS_STATE: (usize, u16) = (146, 1);
    const STATE_MASK_DNAT: (usize, u16) = (150, 1 << 7);
    let mut info = [0; 168];
    for (offset, value) in [MATCH_FLAGS_STATE, STATE_MASK_DNAT] {
        info[offset..offset + 2].copy_from_slice(&value.to_ne_bytes());
    }
    info
}

/// The register that starts this many 4-byte words in. Every fourth has two numbers, and this is the one that the
/// kernel lists, so that a stored rule can be compared with a compiled one.
const fn register_at(word: u32) -> u32 {
    if word.is_multiple_of(4) { 1 + word / 4 } else { 8 + word }
}

fn words(value: Type) -> u32 {
    value.size().div_ceil(4) as u32
}

impl Verdict {
    pub(super) fn encode(&self, data: &mut Message) {
        let (code, chain) = match self {
            Self::Accept => (libc::NF_ACCEPT, None),
            Self::Drop => (libc::NF_DROP, None),
            Self::Return => (libc::NFT_RETURN, None),
            Self::Jump(chain) => (libc::NFT_JUMP, Some(chain)),
            Self::Goto(chain) => (libc::NFT_GOTO, Some(chain)),
        };
        data.nest(wire::DATA_VERDICT, |verdict| {
            verdict.be32(wire::VERDICT_CODE, code.cast_unsigned());
            if let Some(chain) = chain {
                verdict.text(wire::VERDICT_CHAIN, chain);
            }
        });
    }

    pub(crate) fn parse(data: Payload<'_>) -> Option<Self> {
        let verdict = data.get(wire::DATA_VERDICT)?;
        let chain = verdict.get(wire::VERDICT_CHAIN).map(Payload::text);
        match verdict.get(wire::VERDICT_CODE)?.be32()?.cast_signed() {
            libc::NF_ACCEPT => Some(Self::Accept),
            libc::NF_DROP => Some(Self::Drop),
            libc::NFT_RETURN => Some(Self::Return),
            libc::NFT_JUMP => chain.map(Self::Jump),
            libc::NFT_GOTO => chain.map(Self::Goto),
            _ => None,
        }
    }
}
