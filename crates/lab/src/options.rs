//! What the user may ask of a pod's network.

use std::num::NonZeroU16;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use ipnet::IpNet;
use kernel::IpFamily;
use runtime::pod::{Folders, HairpinMode, PortMapping};

use crate::{Error, Result};

/// The network flags. Each is empty unless it was given, so that one which cannot take effect can be refused.
#[derive(Clone, Debug, Default)]
pub struct NetworkOptions {
    /// `--network-plugin`.
    pub plugin: Option<String>,
    /// `--network-plugin-dir`.
    pub plugin_dir: Option<PathBuf>,
    /// `--cni-conf-dir`.
    pub conf_dir: Option<PathBuf>,
    /// `--cni-bin-dir`.
    pub bin_dirs: Vec<PathBuf>,
    /// `--cni-cache-dir`.
    pub cache_dir: Option<PathBuf>,
    /// `--cni-strict`.
    pub is_strict: bool,
    /// `--pod-cidr`.
    pub pod_cidrs: Vec<IpNet>,
    /// `--non-masquerade-cidr`.
    pub non_masquerade_cidrs: Vec<IpNet>,
    /// `--network-plugin-mtu`.
    pub mtu: Option<u32>,
    /// `--hairpin-mode`.
    pub hairpin_mode: Option<HairpinMode>,
    /// `--network-plugin-timeout`.
    pub timeout: Option<Duration>,
}

impl NetworkOptions {
    pub(crate) fn plugin_name(&self) -> &str {
        self.plugin.as_deref().unwrap_or("cni")
    }

    pub(crate) fn folders(&self) -> Folders {
        let mut folders = Folders::default();
        (folders.plugin_dir, folders.conf_dir) = (self.plugin_dir.clone(), self.conf_dir.clone());
        if !self.bin_dirs.is_empty() {
            folders.bin_dirs.clone_from(&self.bin_dirs);
        }
        folders.cache_dir = self.cache_dir.clone().unwrap_or(folders.cache_dir);
        folders.is_strict = self.is_strict;
        folders
    }

    /// Where a plugin of any kind may be.
    pub(crate) fn program_folders(&self) -> Vec<PathBuf> {
        self.folders().bin_dirs.into_iter().chain(self.plugin_dir.clone()).collect()
    }

    pub(crate) fn check(&self) -> Result<()> {
        for (position, cidr) in self.pod_cidrs.iter().enumerate() {
            let family = IpFamily::of(cidr.addr());
            let problem = if *cidr != cidr.trunc() {
                format!("has host bits set; write {}", cidr.trunc())
            } else if cidr.prefix_len() + 2 > cidr.max_prefix_len() {
                format!("has no room for a gateway and a pod; use a /{} or wider", cidr.max_prefix_len() - 2)
            } else if self.pod_cidrs[..position].iter().any(|earlier| IpFamily::of(earlier.addr()) == family) {
                format!("is a second {family} range; give at most one of each family")
            } else {
                continue;
            };
            return Err(Error::Usage(format!("--pod-cidr {cidr} {problem}")));
        }
        Ok(())
    }
}

/// `HOST:POD[/PROTOCOL]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PublishedPort(pub(crate) PortMapping);

impl FromStr for PublishedPort {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let (ports, protocol) = text.split_once('/').unwrap_or((text, "tcp"));
            let (host, pod) = ports.split_once(':')?;
            let port = |text: &str| text.parse().ok().map(NonZeroU16::get);
            let (host_port, container_port, protocol) = (port(host)?, port(pod)?, protocol.parse().ok()?);
            Some(Self(PortMapping { host_port, container_port, protocol, host_ip: None }))
        };
        parse().ok_or("write two ports from 1 to 65535, as in 8080:80, and add /udp or /sctp unless it is TCP")
    }
}
