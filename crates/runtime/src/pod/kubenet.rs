//! `kubenet`: a bridge on the node's pod range, with no config to write.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, UdpSocket};
use std::sync::OnceLock;

use cni::{AddResult, Code, Error, Result};
use ipnet::IpNet;
use serde_json::json;

use super::cni::{known_container, runtime};
use super::plugin::initialised;
use super::{
    Event, Folders, HairpinMode, NetworkPlugin, Pod, PodStatus, PortMapping, Protocol, Setup, addresses_in,
    capabilities,
};
use crate::{Network, Runtime, sys};

const BRIDGE: &str = "cbr0";
/// For a host whose links give no usable answer.
const FALLBACK_MTU: u32 = 1460;
const SMALLEST_MTU: u32 = 576;

/// Sets pods up on the bridge `cbr0`, with podwire's all-in-one plugin. It keeps nothing about them in memory.
pub struct Kubenet {
    folders: Folders,
    setup: Option<Setup>,
    mtu: u32,
    pod_cidrs: OnceLock<Vec<IpNet>>,
}

impl Kubenet {
    /// It looks for the plugin `podwire` among the folders of programs, and then in the plugin folder.
    pub fn new(folders: &Folders) -> Self {
        Self { folders: folders.clone(), setup: None, mtu: FALLBACK_MTU, pod_cidrs: OnceLock::new() }
    }

    /// Removes `cbr0` and kubenet's own rules, unless a pod is on it. Returns whether there was anything to remove.
    pub fn remove_if_idle() -> Result<bool> {
        sys::remove_idle_kubenet(BRIDGE)
    }

    fn parts(&self) -> Result<(&Setup, Runtime, Network)> {
        let setup = initialised(self.setup.as_ref())?;
        let cidrs = self.pod_cidrs.get().map_or(&[][..], Vec::as_slice);
        let network = Network::from_plugin(&json!({
            "cniVersion": "1.1.0",
            "name": "kubenet",
            "type": "podwire",
            "bridge": BRIDGE,
            "mtu": self.mtu,
            "isDefaultGateway": true,
            // A promiscuous bridge is no longer enough: new kernels strip its copy of a frame of its translation.
            "hairpinMode": setup.hairpin_mode != HairpinMode::None,
            "capabilities": {"portMappings": true, "bandwidth": true},
            "ipam": {"type": "podwire", "ranges": Vec::from_iter(cidrs.iter().map(|subnet| [json!({"subnet": subnet})]))},
        }))?;
        Ok((setup, runtime(&self.folders, self.folders.plugin_dir.clone(), setup), network))
    }

    fn known_cidrs(&self) -> Result<&[IpNet]> {
        let waiting =
            || Error::new(Code::NOT_AVAILABLE, "kubenet has no pod CIDR yet; give the node one, or --pod-cidr");
        self.pod_cidrs.get().map(Vec::as_slice).ok_or_else(waiting)
    }
}

/// Another pod's port is the plugin's to refuse. This is about the node's own programs, which a mapping would cut off.
fn refuse_if_in_use(port: &PortMapping) -> Result<()> {
    let everywhere: [IpAddr; 2] = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
    for address in port.host_ip.as_ref().map_or(&everywhere[..], std::slice::from_ref) {
        let bound = match port.protocol {
            Protocol::Tcp => TcpListener::bind((*address, port.host_port)).map(drop),
            Protocol::Udp => UdpSocket::bind((*address, port.host_port)).map(drop),
            Protocol::Sctp => Ok(()),
        };
        if bound.is_err_and(|cause| cause.kind() == std::io::ErrorKind::AddrInUse) {
            let problem = format!("host port {} is in use by a program on the node", port.host_port);
            return Err(Error::new(Code::CONFLICT, format!("{problem}; stop that, or choose another port")));
        }
    }
    Ok(())
}

impl NetworkPlugin for Kubenet {
    fn name(&self) -> &str {
        "kubenet"
    }

    fn init(&mut self, setup: &Setup) -> Result<()> {
        self.mtu = match setup.mtu {
            Some(mtu) => mtu,
            None => {
                sys::uplink_mtus(BRIDGE)?.into_iter().min().filter(|mtu| *mtu >= SMALLEST_MTU).unwrap_or(FALLBACK_MTU)
            }
        };
        sys::filter_bridged_traffic().unwrap_or_else(|error| (setup.warn)(&error));
        self.setup = Some(setup.clone());
        Ok(())
    }

    fn event(&self, Event::PodCidrs(cidrs): &Event) {
        if !cidrs.is_empty() {
            self.pod_cidrs.get_or_init(|| cidrs.iter().map(IpNet::trunc).collect());
        }
    }

    fn status(&self) -> Result<()> {
        let (_, runtime, network) = self.known_cidrs().and_then(|_| self.parts())?;
        runtime.status(&network)
    }

    fn set_up_pod(&self, pod: &Pod) -> Result<AddResult> {
        let (setup, runtime, network) = self.known_cidrs().and_then(|_| self.parts())?;
        let container = capabilities::container(pod, &*setup.host, &[])?;
        setup.host.port_mappings(&pod.id)?.iter().filter(|port| port.host_port != 0).try_for_each(refuse_if_in_use)?;
        let is_promiscuous = setup.hairpin_mode == HairpinMode::PromiscuousBridge;
        sys::ensure_kubenet_rules(self.known_cidrs()?, &setup.non_masquerade_cidrs, is_promiscuous)?;
        let result = runtime.add(&network, &container)?;
        if is_promiscuous { sys::make_promiscuous(BRIDGE).map(|()| result) } else { Ok(result) }
    }

    fn tear_down_pod(&self, pod: &Pod) -> Result<()> {
        let (setup, runtime, network) = self.parts()?;
        runtime.del(&network, &known_container(pod, setup)?)
    }

    fn pod_status(&self, pod: &Pod) -> Result<PodStatus> {
        addresses_in(&initialised(self.setup.as_ref())?.host.netns(&pod.id)?)
    }

    fn check_pod(&self, pod: &Pod) -> Result<()> {
        let (setup, runtime, network) = self.parts()?;
        runtime.check(&network, &known_container(pod, setup)?)
    }

    fn collect_garbage(&self) -> Result<()> {
        let (_, runtime, network) = self.parts()?;
        runtime.gc_gone(&network).map(drop)
    }
}
