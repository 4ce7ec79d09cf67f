//! The network for a host that has none configured: a bridge, masquerade and published ports.

use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::Ipv4Addr;

use ipnet::{IpNet, Ipv4Net};
use kernel::{IpFamily, Link, Rtnl};
use runtime::Network;
use runtime::pod::HairpinMode;
use serde_json::json;

use crate::{Error, NetworkOptions, Result, host};

const BRIDGE_PREFIX: &str = "pwrun";
/// One from each private block, since a VPN may claim a whole block.
const SUBNETS: [Ipv4Addr; 3] =
    [Ipv4Addr::new(10, 87, 0, 0), Ipv4Addr::new(172, 27, 87, 0), Ipv4Addr::new(192, 168, 187, 0)];
/// A wider route, such as each half of a VPN's default, says nothing of which addresses are in use.
const WIDEST_CLAIM: u8 = 8;
const ETHERNET_MTU: u32 = 1500;

pub(super) struct BuiltIn {
    subnets: Vec<IpNet>,
    mtu: Option<u32>,
    hairpin_mode: HairpinMode,
}

impl BuiltIn {
    pub fn new(flags: &NetworkOptions) -> Self {
        Self { subnets: flags.pod_cidrs.clone(), mtu: flags.mtu, hairpin_mode: flags.hairpin_mode.unwrap_or_default() }
    }

    /// Fits the network to the host's links and routes. It holds good for as long as `bridges` is held.
    pub fn network(&self, bridges: &Bridges) -> Result<Network> {
        let routes = bridges.host_routes()?;
        let subnets = self.choose_subnets(&routes)?;
        let uplinks = routes.iter().filter(|route| route.destination.prefix_len() < WIDEST_CLAIM);
        let default_route = |subnet: &IpNet| json!({"dst": IpFamily::of(subnet.addr()).everything()});
        Ok(Network::from_plugin(&json!({
            "cniVersion": "1.1.0",
            "name": "podwire-run",
            "type": "podwire",
            "bridge": bridge_name(&subnets),
            "isGateway": true,
            "ipMasq": true,
            "mtu": self.mtu.unwrap_or_else(|| uplinks.map(|route| route.mtu).fold(ETHERNET_MTU, u32::min)),
            "hairpinMode": self.hairpin_mode == HairpinMode::HairpinVeth,
            "promiscMode": self.hairpin_mode == HairpinMode::PromiscuousBridge,
            "capabilities": {"portMappings": true},
            "ipam": {
                "type": "host-local",
                "ranges": subnets.iter().map(|subnet| [json!({"subnet": subnet})]).collect::<Vec<_>>(),
                "routes": subnets.iter().map(default_route).collect::<Vec<_>>(),
            },
        }))?)
    }

    fn choose_subnets(&self, routes: &[HostRoute]) -> Result<Vec<IpNet>> {
        let candidates = match self.subnets[..] {
            [] => SUBNETS.map(|first| vec![Ipv4Net::new_assert(first, 24).into()]).into(),
            _ => vec![self.subnets.clone()],
        };
        let mut clashes = Vec::new();
        for subnets in candidates {
            match clash(&subnets, routes) {
                Some(clash) => clashes.push(clash),
                None => return Ok(subnets),
            }
        }
        Err(Error::Obstacle(format!("{}; choose a free range with --pod-cidr", clashes.join(", and "))))
    }
}

/// Runs with the same subnets share a bridge, and runs with others cannot disturb it.
fn bridge_name(subnets: &[IpNet]) -> String {
    let mut hasher = DefaultHasher::new();
    subnets.hash(&mut hasher);
    format!("{BRIDGE_PREFIX}{:08x}", hasher.finish() as u32)
}

fn clash(subnets: &[IpNet], routes: &[HostRoute]) -> Option<String> {
    let own_bridge = bridge_name(subnets);
    let mut claims = routes.iter().filter(|route| route.destination.prefix_len() >= WIDEST_CLAIM);
    claims.find_map(|HostRoute { destination, link, .. }| {
        let subnet = subnets.iter().find(|subnet| subnet.contains(destination) || destination.contains(*subnet))?;
        (*link != own_bridge).then(|| format!("the subnet {subnet} overlaps {destination} on link {link}"))
    })
}

/// Addresses that the host holds or has a route to.
struct HostRoute {
    destination: IpNet,
    link: String,
    mtu: u32,
}

/// The sole right to make and remove the built-in network's bridges.
pub(super) struct Bridges {
    rtnl: Rtnl,
    _lock: File,
}

impl Bridges {
    pub fn lock() -> Result<Self> {
        let path = host::run_folder()?.join("run.lock");
        let lock = File::create(&path).and_then(|file| file.lock().map(|()| file));
        Ok(Self { _lock: lock.map_err(Error::cannot(format!("lock {}", path.display())))?, rtnl: Rtnl::open()? })
    }

    /// Removes those that no pod is on, whichever run made them.
    pub fn remove_idle(&self) -> Result<()> {
        let links = self.rtnl.links()?;
        let is_idle = |bridge: &&Link| {
            bridge.kind == "bridge"
                && bridge.id.name.starts_with(BRIDGE_PREFIX)
                && !links.iter().any(|port| port.master == Some(bridge.id.index))
        };
        let idle: Vec<_> = links.iter().filter(is_idle).map(|bridge| bridge.id.clone()).collect();
        Ok(self.rtnl.delete_links(&idle)?)
    }

    fn host_routes(&self) -> Result<Vec<HostRoute>> {
        let mut all = Vec::new();
        for Link { id, mtu, .. } in self.rtnl.links()? {
            let listing = self.rtnl.routes(&id).and_then(|routes| Ok((routes, self.rtnl.addresses(&id, None)?)));
            let (routes, addresses) = match listing {
                // Other pods come and go meanwhile.
                Err(error) if error.is_not_found() => continue,
                other => other?,
            };
            let held = addresses.iter().map(|address| address.net.trunc());
            let destinations = routes.iter().map(|route| route.destination).chain(held);
            all.extend(destinations.map(|destination| HostRoute { destination, link: id.name.clone(), mtu }));
        }
        Ok(all)
    }
}
