//! What the user may ask for.

use std::num::NonZeroU16;
use std::path::PathBuf;
use std::str::FromStr;

use ipnet::IpNet;
use kernel::Protocol;
use serde::Serialize;

/// Where and how to wire the pod.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Use a throwaway host instead of this machine.
    pub sandbox: bool,
    /// The host's ports that lead to the pod.
    pub ports: Vec<PublishedPort>,
    /// The network.
    pub network: NetworkOptions,
}

/// The network flags. Each is empty unless it was given, so that one which cannot take effect can be refused.
#[derive(Clone, Debug, Default)]
pub struct NetworkOptions {
    /// `--cni-conf-dir`.
    pub conf_dir: Option<PathBuf>,
    /// `--cni-bin-dir`.
    pub bin_dirs: Vec<PathBuf>,
    /// `--pod-cidr`.
    pub pod_cidrs: Vec<IpNet>,
    /// `--network-plugin-mtu`.
    pub mtu: Option<u32>,
    /// `--hairpin-mode`.
    pub hairpin_mode: Option<HairpinMode>,
}

/// How a pod's packets get back to it when it calls its own published port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum HairpinMode {
    /// By a flag on its port of the bridge.
    #[default]
    HairpinVeth,
    /// By a promiscuous bridge.
    PromiscuousBridge,
    /// Nothing is arranged.
    None,
}

impl FromStr for HairpinMode {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "hairpin-veth" => Ok(Self::HairpinVeth),
            "promiscuous-bridge" => Ok(Self::PromiscuousBridge),
            "none" => Ok(Self::None),
            _ => Err("use hairpin-veth, promiscuous-bridge or none"),
        }
    }
}

/// `HOST:POD[/PROTOCOL]`. It serializes as an item of the `portMappings` capability.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PublishedPort {
    host_port: NonZeroU16,
    container_port: NonZeroU16,
    protocol: Protocol,
}

impl FromStr for PublishedPort {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let (ports, protocol) = text.split_once('/').unwrap_or((text, "tcp"));
            let (host, pod) = ports.split_once(':')?;
            let protocol = Protocol::ALL.into_iter().find(|known| known.to_string().eq_ignore_ascii_case(protocol))?;
            Some(Self { host_port: host.parse().ok()?, container_port: pod.parse().ok()?, protocol })
        };
        parse().ok_or("write two ports from 1 to 65535, as in 8080:80, and add /udp or /sctp unless it is TCP")
    }
}
