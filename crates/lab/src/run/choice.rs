//! Deciding, before anything changes, which network a run uses.

use std::path::{Path, PathBuf};

use cni::json::member;
use runtime::{Folder, Network};

use super::Options;
use super::built_in::BuiltIn;
use crate::{Error, NetworkOptions, Result, Warn};

pub(super) enum Choice {
    Configured(Network),
    BuiltIn(BuiltIn),
    /// The network plugin that the flags name finds its own.
    Selected,
}

impl Choice {
    pub fn new(options: &Options, warn: Warn) -> Result<Self> {
        let flags = &options.network;
        flags.check()?;
        if flags.plugin_name() != "cni" {
            return Ok(Self::Selected);
        }
        let (folder, insists) = (flags.folders().conf().to_owned(), flags.plugin.is_some() || flags.is_strict);
        let is_given = flags.conf_dir.is_some() || flags.plugin_dir.is_some();
        // The machine's own plugins may talk to its daemons, which no sandbox could take back.
        if options.sandbox && !is_given {
            return match insists {
                true => Err(Error::Usage("a sandbox never uses this machine's network; add --cni-conf-dir".into())),
                false => Ok(Self::BuiltIn(BuiltIn::new(flags))),
            };
        }
        match first_network(&folder, warn)? {
            Some(network) => refuse_idle_flags(options, &network).map(|()| Self::Configured(network)),
            None if insists => Ok(Self::Selected),
            None => {
                let siblings = flags.bin_dirs.iter().map(|dir| ("--cni-bin-dir", dir.as_path()));
                if let Some(mix_up) = Folder::mix_up(&folder, siblings) {
                    return Err(Error::Obstacle(format!("{} holds no network; {mix_up}", folder.display())));
                }
                if is_given {
                    warn(&format_args!(
                        "{} holds no network configuration; using the built-in network",
                        folder.display()
                    ));
                }
                Ok(Self::BuiltIn(BuiltIn::new(flags)))
            }
        }
    }

    /// The folders that the flags and the configuration name for keeping state.
    pub fn state_folders(&self, flags: &NetworkOptions) -> Vec<PathBuf> {
        let cache = flags.cache_dir.iter().flat_map(std::path::absolute);
        let Self::Configured(network) = self else { return cache.collect() };
        let data_dir = |object| member(object, "dataDir")?.as_str().filter(|path| !path.is_empty()).map(PathBuf::from);
        let of_plugin = |plugin| {
            let leases = member(plugin, "ipam").and_then(data_dir).map(|parent| parent.join(&*network.name));
            data_dir(plugin).into_iter().chain(leases)
        };
        network.plugins().iter().map(|plugin| plugin.document()).flat_map(of_plugin).chain(cache).collect()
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
    } else if !flags.non_masquerade_cidrs.is_empty() {
        ("--non-masquerade-cidr", r#"it is for kubenet; see "ipMasq" in the file"#)
    } else {
        return Ok(());
    };
    Err(Error::Usage(format!("{flag} would have no effect on the configured network {}; {cure}", network.name)))
}
