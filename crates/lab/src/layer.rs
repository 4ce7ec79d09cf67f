//! The network plugin that the flags choose, started for one pod.

use std::ops::Deref;
use std::sync::Arc;

use runtime::Network;
use runtime::pod::{Cni, Event, FixedHost, Manager, Registry, Setup};

use crate::own_plugins::OwnPlugins;
use crate::{NetworkOptions, PublishedPort, Result, Warn};

/// An initialised network plugin. It dereferences to its [`Manager`].
pub struct Layer {
    manager: Manager,
    _own_plugins: Option<OwnPlugins>,
}

/// Where the `cni` plugin gets its network.
pub(crate) enum Source {
    Folder,
    Configured(Network),
    /// It is made of podwire's plugins, so they stand in whatever the flags say.
    BuiltIn(Network),
}

impl Layer {
    /// Unless folders of plugins are given, the running program supplies any of podwire's that is not installed.
    pub fn start(flags: &NetworkOptions, netns: &str, ports: &[PublishedPort], warn: Warn) -> Result<Self> {
        flags.check()?;
        Self::start_with(Source::Folder, flags, netns, ports, warn)
    }

    pub(crate) fn start_with(
        source: Source,
        flags: &NetworkOptions,
        netns: &str,
        ports: &[PublishedPort],
        warn: Warn,
    ) -> Result<Self> {
        let (name, mut folders) = (flags.plugin_name(), flags.folders());
        let is_ours = name == "kubenet" || matches!(source, Source::BuiltIn(_));
        if is_ours {
            // One that is installed may be of another release.
            folders.bin_dirs.clone_from(&flags.bin_dirs);
        }
        let own_plugins = (is_ours || name == "cni" && flags.bin_dirs.is_empty()).then(OwnPlugins::link).transpose()?;
        folders.bin_dirs.extend(own_plugins.iter().map(|own| own.path().to_owned()));

        let mut setup =
            Setup::new(Arc::new(FixedHost { netns: netns.into(), ports: ports.iter().map(|it| it.0).collect() }));
        (setup.hairpin_mode, setup.mtu, setup.warn) = (flags.hairpin_mode.unwrap_or_default(), flags.mtu, warn);
        setup.timeout = flags.timeout.unwrap_or(setup.timeout);
        if !flags.non_masquerade_cidrs.is_empty() {
            setup.non_masquerade_cidrs.clone_from(&flags.non_masquerade_cidrs);
        }
        let registry = match source {
            Source::Configured(network) | Source::BuiltIn(network) if !flags.is_strict => {
                let mut registry = Registry::default();
                registry.register(Cni::with_network(&folders, network));
                registry
            }
            _ => Registry::probe(&folders),
        };
        let manager = registry.select(name, &setup)?;
        manager.event(&Event::PodCidrs(flags.pod_cidrs.clone()));
        Ok(Self { manager, _own_plugins: own_plugins })
    }
}

impl Deref for Layer {
    type Target = Manager;

    fn deref(&self) -> &Manager {
        &self.manager
    }
}
