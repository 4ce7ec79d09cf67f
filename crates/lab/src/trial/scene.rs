//! The hosts and pods of the trial.

use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;

use cni::AddResult;
use ipnet::IpNet;
use kernel::{AddressOptions, LinkChange, LinkKind, Mac, Namespace, NewLink, Rtnl, VethPeer};
use runtime::{Network, Runtime};
use serde_json::{Value, json};

use crate::own_plugins::OwnPlugins;
use crate::pod::Pod;
use crate::{Error, Result};

/// The address of the throwaway host.
pub const HOST: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 2));
/// The address of its one neighbour, which has no route to any pod.
pub const OUTSIDE: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));

pub(super) const UPLINK: &str = "uplink";
pub(super) const HOST_PORT: u16 = 8080;
pub(super) const WEB_PORT: u16 = 80;
/// What pod `slow` may receive, in bits a second.
pub(super) const RATE_LIMIT: u32 = 20_000_000;
const BURST_BITS: u32 = 160_000;

pub(super) struct Scene {
    pub host: Namespace,
    pub outside: Namespace,
    /// The pod with a published port.
    pub web: TrialPod,
    /// The pod with a rate limit.
    pub slow: TrialPod,
    pub wiring: Wiring,
}

pub(super) struct TrialPod {
    pod: Pod,
    result: AddResult,
}

pub(super) struct Wiring {
    pub network: Network,
    runtime: Runtime,
    _own_plugins: OwnPlugins,
}

impl Scene {
    /// Connects the calling thread's namespace to a new outside host. The pods are not attached yet.
    pub fn build(plugin_path: &[PathBuf]) -> Result<Self> {
        let outside = Namespace::create()?;
        connect(&outside)?;
        let ports = json!([{"hostPort": HOST_PORT, "containerPort": WEB_PORT, "protocol": "tcp"}]);
        let limit = json!({"ingressRate": RATE_LIMIT, "ingressBurst": BURST_BITS});
        Ok(Self {
            host: Namespace::current()?,
            outside,
            web: TrialPod::new("web", "portMappings", ports)?,
            slow: TrialPod::new("slow", "bandwidth", limit)?,
            wiring: Wiring::new(plugin_path)?,
        })
    }
}

fn connect(outside: &Namespace) -> Result<()> {
    let (near, far) = (Rtnl::open()?, outside.enter(Rtnl::open)??);
    let peer = VethPeer { name: UPLINK, mac: Mac([2, 0, 0, 0, 0, 1]), namespace: Some(outside) };
    near.create_link(&NewLink { name: UPLINK, kind: LinkKind::Veth(peer), settings: LinkChange::UP })?;
    for (rtnl, address) in [(far, OUTSIDE), (near, HOST)] {
        let link = rtnl.existing_link(UPLINK)?.id;
        rtnl.change_link(&link, LinkChange::UP)?;
        rtnl.add_address(&link, IpNet::new_assert(address, 24), AddressOptions::default())?;
    }
    Ok(())
}

impl TrialPod {
    fn new(name: &str, capability: &str, value: Value) -> Result<Self> {
        let mut pod = Pod::create(name)?;
        pod.container = pod.container.with_capability(capability, value);
        Ok(Self { pod, result: AddResult::default() })
    }

    pub fn namespace(&self) -> &Namespace {
        &self.pod.namespace
    }

    pub fn address(&self) -> Result<IpAddr> {
        let first = self.result.ips.first().ok_or_else(|| Error::Check("the plugins gave no address".into()))?;
        Ok(first.address.addr())
    }
}

impl Wiring {
    fn new(plugin_path: &[PathBuf]) -> Result<Self> {
        let network = Network::from_list(&json!({
            "cniVersion": "1.0.0",
            "name": "podwire-try",
            "plugins": [
                {
                    "type": "bridge",
                    "isDefaultGateway": true,
                    "ipMasq": true,
                    "ipam": {"type": "host-local", "subnet": "10.87.0.0/24"},
                },
                {"type": "portmap", "capabilities": {"portMappings": true}},
                {"type": "bandwidth", "capabilities": {"bandwidth": true}},
            ],
        }))?;
        let own_plugins = OwnPlugins::link()?;
        let runtime =
            if plugin_path.is_empty() { Runtime::new([own_plugins.path()]) } else { Runtime::new(plugin_path) };
        Ok(Self { network, runtime, _own_plugins: own_plugins })
    }

    pub fn add(&self, pod: &mut TrialPod) -> Result<IpAddr> {
        pod.result = self.runtime.add(&self.network, &pod.pod.container)?;
        pod.address()
    }

    pub fn del(&self, pod: &TrialPod) -> Result<()> {
        Ok(self.runtime.del(&self.network, &pod.pod.container)?)
    }
}
