//! The flags that choose a network, named as the kubelet's were.

use std::path::PathBuf;

use clap::Args;
use ipnet::IpNet;
use lab::run::{HairpinMode, NetworkOptions};

#[derive(Debug, Args)]
#[command(next_help_heading = "Network")]
pub struct NetworkFlags {
    /// Use the first network configured in this folder, or the built-in one if there is none [default: /etc/cni/net.d;
    /// with --sandbox, no folder]
    #[arg(long, value_name = "DIR")]
    cni_conf_dir: Option<PathBuf>,

    /// Folders of plugins, separated by commas [default: /opt/cni/bin, then podwire's own]
    #[arg(long, value_name = "DIR", value_delimiter = ',')]
    cni_bin_dir: Vec<PathBuf>,

    /// The pods' range, or one of each family separated by a comma [default: a /24 that the host has no route to]
    #[arg(long, value_name = "CIDR", value_delimiter = ',', value_parser = cidr)]
    pod_cidr: Vec<IpNet>,

    /// The MTU of the built-in network; 0 takes that of the host's default route, up to 1500 [default: 0]
    #[arg(long, value_name = "BYTES")]
    network_plugin_mtu: Option<u16>,

    /// How a pod of the built-in network reaches its own published ports: hairpin-veth, promiscuous-bridge or none
    /// [default: hairpin-veth]
    #[arg(long, value_name = "MODE")]
    hairpin_mode: Option<HairpinMode>,
}

impl From<NetworkFlags> for NetworkOptions {
    fn from(flags: NetworkFlags) -> Self {
        Self {
            conf_dir: flags.cni_conf_dir,
            bin_dirs: flags.cni_bin_dir,
            pod_cidrs: flags.pod_cidr,
            mtu: flags.network_plugin_mtu.filter(|&mtu| mtu != 0).map(u32::from),
            hairpin_mode: flags.hairpin_mode,
        }
    }
}

fn cidr(text: &str) -> Result<IpNet, &'static str> {
    text.trim().parse().map_err(|_| "write a CIDR like 10.1.0.0/24 or fd00::/64")
}
