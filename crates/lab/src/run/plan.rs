//! Deciding, before anything changes, which network a run uses and what its plugins are told.

use std::path::{Path, PathBuf};

use cni::json::member;
use kernel::IpFamily;
use runtime::{Folder, Network};
use serde_json::{Map, Value, json};

use super::built_in::BuiltIn;
use super::{NetworkOptions, Options, Warn};
use crate::{Error, Result};

const CONF_DIR: &str = "/etc/cni/net.d";
const BIN_DIR: &str = "/opt/cni/bin";

pub(super) struct Plan {
    pub network: Choice,
    pub capabilities: Map<String, Value>,
    pub plugin_path: Vec<PathBuf>,
    /// Whether the running program supplies any plugin that `plugin_path` lacks.
    pub stands_in: bool,
}

pub(super) enum Choice {
    Configured(Network),
    BuiltIn(BuiltIn),
}

impl Plan {
    pub fn new(options: &Options, warn: Warn) -> Result<Self> {
        let Options { sandbox, ports, network: flags } = options;
        check_pod_cidrs(flags)?;
        let configured = match &flags.conf_dir {
            Some(folder) => first_network(folder, warn)?.or_else(|| {
                warn(&format_args!("{} holds no network configuration; using the built-in network", folder.display()));
                None
            }),
            // The machine's own plugins may talk to its daemons, which no sandbox could take back.
            None if *sandbox => None,
            None => first_network(CONF_DIR.as_ref(), warn)?,
        };

        let mut capabilities = Map::new();
        if !ports.is_empty() {
            capabilities.insert("portMappings".into(), json!(ports));
        }
        let Some(network) = configured else {
            let network = Choice::BuiltIn(BuiltIn::new(flags));
            return Ok(Self { network, capabilities, plugin_path: flags.bin_dirs.clone(), stands_in: true });
        };

        refuse_idle_flags(options, &network)?;
        if !flags.pod_cidrs.is_empty() {
            let sets = flags.pod_cidrs.iter().map(|subnet| json!([{"subnet": subnet}]));
            capabilities.insert("ipRanges".into(), sets.collect());
        }
        let stands_in = flags.bin_dirs.is_empty();
        let plugin_path = if stands_in { vec![BIN_DIR.into()] } else { flags.bin_dirs.clone() };
        Ok(Self { network: Choice::Configured(network), capabilities, plugin_path, stands_in })
    }

    /// The folders that the configuration tells plugins to keep state in.
    pub fn state_folders(&self) -> Vec<PathBuf> {
        let Choice::Configured(network) = &self.network else { return Vec::new() };
        let data_dir = |object| member(object, "dataDir")?.as_str().filter(|path| !path.is_empty()).map(PathBuf::from);
        let of_plugin = |plugin| {
            let leases = member(plugin, "ipam").and_then(data_dir).map(|parent| parent.join(&*network.name));
            data_dir(plugin).into_iter().chain(leases)
        };
        network.plugins().iter().map(|plugin| plugin.document()).flat_map(of_plugin).collect()
    }
}

/// If there are files and none is usable, the built-in network is not what the user wants.
fn first_network(path: &Path, warn: Warn) -> Result<Option<Network>> {
    let Folder { networks, mut skipped, .. } = Folder::read(path)?;
    let fatal = if networks.is_empty() { skipped.pop() } else { None };
    for error in skipped {
        warn(&format_args!("skipping {error}"));
    }
    fatal.map_or(Ok(networks.into_iter().next()), |error| Err(error.into()))
}

fn check_pod_cidrs(flags: &NetworkOptions) -> Result<()> {
    for (position, cidr) in flags.pod_cidrs.iter().enumerate() {
        let family = IpFamily::of(cidr.addr());
        let problem = if *cidr != cidr.trunc() {
            format!("has host bits set; write {}", cidr.trunc())
        } else if cidr.prefix_len() + 2 > cidr.max_prefix_len() {
            format!("has no room for a gateway and a pod; use a /{} or wider", cidr.max_prefix_len() - 2)
        } else if flags.pod_cidrs[..position].iter().any(|earlier| IpFamily::of(earlier.addr()) == family) {
            format!("is a second {family} range; give at most one of each family")
        } else {
            continue;
        };
        return Err(Error::Usage(format!("--pod-cidr {cidr} {problem}")));
    }
    Ok(())
}

fn refuse_idle_flags(Options { ports, network: flags, .. }: &Options, network: &Network) -> Result<()> {
    let lacks = |capability| !network.declares(capability);
    let (flag, cure) = if !ports.is_empty() && lacks("portMappings") {
        ("--publish", r#"add {"type": "portmap", "capabilities": {"portMappings": true}} to its plugins"#)
    } else if !flags.pod_cidrs.is_empty() && lacks("ipRanges") {
        ("--pod-cidr", r#"add "capabilities": {"ipRanges": true} to its first plugin"#)
    } else if flags.mtu.is_some() {
        ("--network-plugin-mtu", r#"set "mtu" in its file instead"#)
    } else if flags.hairpin_mode.is_some() {
        ("--hairpin-mode", r#"set "hairpinMode" or "promiscMode" in its file instead"#)
    } else {
        return Ok(());
    };
    Err(Error::Usage(format!("{flag} would have no effect on the configured network {}; {cure}", network.name)))
}
