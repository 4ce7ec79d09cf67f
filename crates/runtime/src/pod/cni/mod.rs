//! The `cni` plugin: the first usable network in a folder.

#[cfg_attr(not(all(windows, feature = "host")), path = "namespace.rs")]
#[cfg_attr(all(windows, feature = "host"), path = "windows.rs")]
mod sandbox;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use cni::{AddResult, Code, ContainerId, Error, Result};
use ipnet::IpNet;

use super::plugin::initialised;
use super::{Event, Folders, NetworkPlugin, Pod, PodStatus, Setup, capabilities, lock};
use crate::{Container, Folder, Network, Runtime};

/// A change of the configs is noticed at once. This is for a change of the programs.
const RECHECK: Duration = Duration::from_secs(5);

/// Sets pods up with CNI plugins.
pub struct Cni {
    folders: Folders,
    /// The network to use whatever the folder holds.
    fixed: Option<Arc<Network>>,
    setup: Option<Setup>,
    pod_cidrs: OnceLock<Vec<IpNet>>,
    scan: Mutex<Option<Scan>>,
}

struct Scan {
    when: Instant,
    of: Folder,
    /// The last network that was usable, or else why none has been.
    network: Result<Arc<Network>>,
}

impl Cni {
    /// Follows the folder of configs.
    pub fn new(folders: &Folders) -> Self {
        Self { folders: folders.clone(), fixed: None, setup: None, pod_cidrs: OnceLock::new(), scan: Mutex::new(None) }
    }

    /// Always uses this network.
    pub fn with_network(folders: &Folders, network: Network) -> Self {
        Self { fixed: Some(network.into()), ..Self::new(folders) }
    }

    /// The network that the next pod will get.
    pub fn network(&self) -> Result<Arc<Network>> {
        if let Some(network) = &self.fixed {
            return Ok(network.clone());
        }
        let setup = initialised(self.setup.as_ref())?;
        let mut scan = lock(&self.scan);
        let folder = Folder::read(self.folders.conf())
            .unwrap_or_else(|error| Folder { networks: Vec::new(), skipped: vec![error] });
        let is_same = scan.as_ref().is_some_and(|scan| scan.of == folder);
        if let Some(Scan { network: Ok(network), .. }) =
            scan.as_ref().filter(|it| is_same && it.when.elapsed() < RECHECK)
        {
            return Ok(network.clone());
        }
        let network = self.choose(&folder, if is_same { |_| () } else { setup.warn });
        // A folder is empty for a moment while some installers replace its file. Strict mode knows no such excuse.
        let earlier = scan.take().and_then(|scan| scan.network.ok()).filter(|_| !self.folders.is_strict);
        let network = network.or_else(|error| earlier.ok_or(error));
        scan.insert(Scan { when: Instant::now(), of: folder, network }).network.clone()
    }

    fn choose(&self, folder: &Folder, warn: fn(&dyn std::fmt::Display)) -> Result<Arc<Network>> {
        let place = self.folders.conf().display();
        if self.folders.is_strict && folder.networks.len() > 1 {
            let names: Vec<_> = folder.networks.iter().map(|network| network.name.as_str()).collect();
            let message = format!("{place} has several networks, {}, and strict mode wants one", names.join(", "));
            return Err(Error::new(Code::NOT_AVAILABLE, message));
        }
        let mut skipped = folder.skipped.clone();
        let usable = folder.networks.iter().find(|network| {
            let fault = self.runtime(network).and_then(|runtime| runtime.validate(network)).err();
            skipped.extend(fault.clone().map(|error| error.about(network.origin())));
            fault.is_none()
        });
        if let Some(network) = usable {
            skipped.iter().for_each(|error| warn(&format_args!("skipping {error}")));
            return Ok(network.clone().into());
        }
        let mut reasons: Vec<_> = skipped.iter().map(Error::to_string).collect();
        let plugin_dir = self.folders.plugin_dir.iter().map(|dir| ("--network-plugin-dir", dir));
        let siblings = self.folders.bin_dirs.iter().map(|dir| ("--cni-bin-dir", dir)).chain(plugin_dir);
        reasons.extend(Folder::mix_up(self.folders.conf(), siblings.map(|(flag, dir)| (flag, dir.as_path()))));
        let reasons = reasons.iter().map(|reason| format!("; {reason}")).collect::<String>();
        Err(Error::new(Code::NOT_AVAILABLE, format!("no usable network config in {place}{reasons}")))
    }

    /// A vendor's own folder comes last.
    fn runtime(&self, network: &Network) -> Result<Runtime> {
        let vendor = network.plugins().first().map(|plugin| Path::new("/opt").join(plugin.kind.as_str()).join("bin"));
        Ok(runtime(&self.folders, vendor, initialised(self.setup.as_ref())?))
    }

    fn ready_network(&self) -> Result<Arc<Network>> {
        let network = self.network()?;
        if network.declares("ipRanges") && self.pod_cidrs.get().is_none() {
            let message = format!("network {} takes its ranges from the node, which has no pod CIDR yet", network.name);
            return Err(Error::new(Code::NOT_AVAILABLE, message));
        }
        Ok(network)
    }
}

pub(super) fn runtime(folders: &Folders, last: Option<PathBuf>, setup: &Setup) -> Runtime {
    let runtime = Runtime::new(folders.bin_dirs.iter().cloned().chain(last));
    runtime.with_cache_dir(&folders.cache_dir).with_timeout(setup.timeout)
}

/// The pod as DEL and CHECK are told of it. A sandbox that has died has no namespace.
pub(super) fn known_container(pod: &Pod, setup: &Setup) -> Result<Container> {
    capabilities::container(pod, &*setup.host, &[])
        .or_else(|_| pod.container(setup.host.netns(&pod.id).unwrap_or_default()))
}

impl NetworkPlugin for Cni {
    fn name(&self) -> &str {
        "cni"
    }

    fn init(&mut self, setup: &Setup) -> Result<()> {
        self.setup = Some(setup.clone());
        if self.folders.is_strict { self.network().map(drop) } else { Ok(()) }
    }

    fn event(&self, Event::PodCidrs(cidrs): &Event) {
        if !cidrs.is_empty() {
            self.pod_cidrs.get_or_init(|| cidrs.iter().map(IpNet::trunc).collect());
        }
    }

    fn status(&self) -> Result<()> {
        let network = self.ready_network()?;
        self.runtime(&network)?.status(&network)
    }

    fn set_up_pod(&self, pod: &Pod) -> Result<AddResult> {
        let (setup, network) = (initialised(self.setup.as_ref())?, self.ready_network()?);
        let container = capabilities::container(pod, &*setup.host, self.pod_cidrs.get().map_or(&[], Vec::as_slice))?;
        let runtime = self.runtime(&network)?;
        sandbox::prepare(&runtime, &container)?;
        runtime.add(&network, &container)
    }

    fn set_up_container(&self, pod: &Pod, container: &ContainerId) -> Result<()> {
        sandbox::join(self, initialised(self.setup.as_ref())?, pod, container)
    }

    /// It goes by what the pod was set up with, whatever has become of the folder since.
    fn tear_down_pod(&self, pod: &Pod) -> Result<()> {
        let setup = initialised(self.setup.as_ref())?;
        let container = known_container(pod, setup)?;
        let recorded = runtime(&self.folders, None, setup).attachments_of(&container.id)?;
        let mut networks: Vec<_> = recorded.into_iter().filter_map(|it| it.network).map(Arc::new).collect();
        if networks.is_empty() {
            networks.extend(self.network());
        }
        let parted = sandbox::part(self, setup, pod);
        networks.iter().try_for_each(|network| self.runtime(network)?.del(network, &container)).and(parted)
    }

    fn pod_status(&self, pod: &Pod) -> Result<PodStatus> {
        sandbox::status(self, initialised(self.setup.as_ref())?, pod)
    }

    fn check_pod(&self, pod: &Pod) -> Result<()> {
        let setup = initialised(self.setup.as_ref())?;
        let container = known_container(pod, setup)?;
        let recorded = runtime(&self.folders, None, setup).attachments_of(&container.id)?;
        let network =
            recorded.into_iter().find_map(|it| it.network).map_or_else(|| self.network(), |it| Ok(it.into()))?;
        if network.version < cni::Verb::Check.since() {
            Ok(())
        } else {
            self.runtime(&network)?.check(&network, &container)
        }
    }

    fn collect_garbage(&self) -> Result<()> {
        let network = self.network()?;
        self.runtime(&network)?.gc_gone(&network).map(drop)
    }
}
