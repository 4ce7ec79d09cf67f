//! The agent's side of the cache. It grants flows a place, and says which generation of them counts.

use std::cell::Cell;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use address::octets;
use ipnet::IpNet;
use kernel::bpf::Place;
use kernel::{IpFamily, Protocol, Vxlan};

use super::programs::layout::{Way, flow, scratch, settings};
use super::programs::{FamilyMaps, Maps};

/// For how long a flow is served before one of its packets must pass the kernel's rules again.
pub const LIFETIME: Duration = Duration::from_millis(800);
/// After so long without that, or without an answer, it must ask again.
pub const LONGEST_IDLE: Duration = Duration::from_secs(10);
const VXLAN_HAS_ID: u8 = 0x08;

#[derive(Debug)]
pub struct Cache {
    maps: Maps,
    generation: Cell<u32>,
    oldest_grant: Cell<u32>,
    /// The tunnel whose header the programs may put on and take off, with the index of its link.
    tunnel: Cell<Option<(u32, Vxlan)>>,
}

/// One direction of a flow that asks for a place, as its packets arrive.
pub struct Request {
    pub protocol: Protocol,
    pub from: SocketAddr,
    pub to: SocketAddr,
    /// It asks for nothing, and has just been reset.
    pub is_reset: bool,
    record: Vec<u8>,
}

impl Request {
    pub fn parse(record: Vec<u8>) -> Option<Self> {
        let whole = |family| scratch::NOW.through(scratch::KEY.whole(family));
        let family = IpFamily::ALL.into_iter().find(|family| whole(*family).size == record.len())?;
        let (ends, field) = (scratch::KEY.ends(family), |place: Place| &record[place.within(scratch::NOW)]);
        let end = |side: usize| {
            let (address, port) = (field(ends.halves()[side]), field(ends.ports.part(2 * side, 2)));
            let address = match family {
                IpFamily::V4 => IpAddr::from(<[u8; 4]>::try_from(address).ok()?),
                IpFamily::V6 => IpAddr::from(<[u8; 16]>::try_from(address).ok()?),
            };
            Some(SocketAddr::new(address, u16::from_be_bytes(port.try_into().ok()?)))
        };
        let protocol = Protocol::ALL.into_iter().find(|it| *it as u8 == field(scratch::KEY.protocol)[0])?;
        Some(Self { protocol, from: end(0)?, to: end(1)?, is_reset: field(scratch::NOW) == [0; 8], record })
    }
}

impl Cache {
    pub(super) fn new(maps: Maps) -> Self {
        let cache = Self { maps, generation: Cell::new(0), oldest_grant: Cell::new(0), tunnel: Cell::new(None) };
        cache.revoke_grants();
        cache
    }

    /// Lets a flow be learned, from packets that leave with these ends.
    pub(super) fn grant(&self, request: &Request, (from, to): (SocketAddr, SocketAddr)) -> kernel::Result<()> {
        let family = IpFamily::of(from.ip());
        let Some(maps) = self.of_family(family) else { return Ok(()) };
        let asked = |place: Place| &request.record[place.within(scratch::NOW)];
        let mut entry = vec![0; flow::whole(family).size];
        let mut put = |place: Place, bytes: &[u8]| entry[place.within(scratch::FLOW)].copy_from_slice(bytes);
        let (before, after) = (scratch::KEY.ends(family), flow::ends(family));
        let addresses = [from, to].map(|end| octets(end.ip())).concat();
        let ports = [from, to].map(|end| end.port().to_be_bytes()).concat();
        put(after.addresses, &addresses);
        put(after.ports, &ports);
        put(flow::ADDRESS_SUM, &difference(asked(before.addresses), &addresses).to_ne_bytes());
        put(flow::PORT_SUM, &difference(asked(before.ports), &ports).to_ne_bytes());
        put(flow::IS_TRANSLATED, &u16::from((from, to) != (request.from, request.to)).to_ne_bytes());
        put(flow::STAMP, &fastrand::u32(..).to_ne_bytes());
        put(flow::GENERATION, &self.generation.get().to_ne_bytes());
        put(flow::EXPIRY, asked(scratch::NOW));
        put(flow::WAY, &[Way::Granted as u8]);
        maps.flows.replace(asked(scratch::KEY.whole(family)), &entry)
    }

    /// A range that has gone may stay, since it only lets flows ask.
    pub(super) fn add_range(&self, range: IpNet) -> kernel::Result<()> {
        let key = [&u32::from(range.prefix_len()).to_ne_bytes()[..], &octets(range.network())].concat();
        self.of_family(IpFamily::of(range.addr())).map_or(Ok(()), |maps| maps.ranges.insert(&key, &[1]))
    }

    pub(super) fn set_tunnel(&self, tunnel: Option<(u32, Vxlan)>) {
        if self.tunnel.replace(tunnel) != tunnel {
            self.forget_flows();
        }
    }

    /// Has every flow ask again.
    pub(super) fn revoke_grants(&self) {
        self.oldest_grant.set(self.generation.get().checked_add(1).unwrap_or(1));
        self.forget_flows();
    }

    fn forget_flows(&self) {
        let next = self.generation.get().checked_add(1).unwrap_or(1);
        self.generation.set(next);
        self.oldest_grant.set(self.oldest_grant.get().min(next));
        self.write(next);
    }

    fn of_family(&self, family: IpFamily) -> Option<&FamilyMaps> {
        self.maps.families.iter().find(|maps| maps.family == family)
    }

    fn write(&self, generation: u32) {
        let mut value = [0; settings::WHOLE.size];
        let mut put = |place: Place, bytes: &[u8]| value[place.within(settings::WHOLE)].copy_from_slice(bytes);
        put(settings::GENERATION, &generation.to_ne_bytes());
        put(settings::OLDEST_GRANT, &self.oldest_grant.get().to_ne_bytes());
        if let Some((link, Vxlan { id, port, local: IpAddr::V4(address) })) = self.tunnel.get() {
            put(settings::TUNNEL, &link.to_ne_bytes());
            put(settings::ADDRESS, &address.octets());
            put(settings::VXLAN_HEADER, [[VXLAN_HAS_ID, 0, 0, 0], (id << 8).to_be_bytes()].as_flattened());
            put(settings::PORT, &port.to_be_bytes());
        }
        // Every flow ends within its lifetime as it is.
        self.maps.settings.insert(&[0; 4], &value).unwrap_or_else(|error| tracing::warn!(%error, "flows stay cached"));
    }
}

/// What the change of some bytes adds to an Internet checksum, as in RFC 1624. It is yet to be folded.
fn difference(before: &[u8], after: &[u8]) -> u32 {
    let words = |bytes: &[u8]| Vec::from_iter(bytes.as_chunks().0.iter().map(|word| u16::from_ne_bytes(*word)));
    words(before).into_iter().map(|word| !word).chain(words(after)).map(u32::from).sum()
}

/// The cache, if there is one, for those who change what a flow's next packet would meet.
#[derive(Clone, Debug, Default)]
pub struct Handle(pub(super) Option<Rc<Cache>>);

impl Handle {
    /// Has the next packet of every flow take the kernel's path.
    pub fn forget_flows(&self) {
        self.0.iter().for_each(|cache| cache.forget_flows());
    }

    /// Serves nothing while `change` runs, which returns whether it has changed a rule. No packet then gets past one.
    pub fn pause_for(&self, change: impl FnOnce() -> kernel::Result<bool>) -> kernel::Result<bool> {
        let Some(cache) = &self.0 else { return change() };
        cache.write(0);
        let outcome = change();
        match outcome {
            Ok(false) => cache.write(cache.generation.get()),
            _ => cache.forget_flows(),
        }
        outcome
    }

    /// How many packets have been served since the agent started.
    pub fn served(&self) -> u64 {
        self.0.as_ref().and_then(|cache| cache.maps.scratch.sum_first().ok()).unwrap_or(0)
    }
}
