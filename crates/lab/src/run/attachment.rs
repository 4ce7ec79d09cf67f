//! A run's pod, from ADD to DEL.

use cni::AddResult;
use runtime::{Network, Runtime};

use super::built_in::Bridges;
use super::plan::{Choice, Plan};
use crate::Result;
use crate::own_plugins::OwnPlugins;
use crate::pod::Pod;

pub(super) struct Attachment {
    pub pod: Pod,
    pub result: AddResult,
    network: Network,
    is_built_in: bool,
    runtime: Runtime,
    _own_plugins: Option<OwnPlugins>,
}

impl Attachment {
    /// On failure there is nothing to tear down.
    pub fn set_up(plan: &Plan) -> Result<Self> {
        let own_plugins = plan.stands_in.then(OwnPlugins::link).transpose()?;
        let installed = plan.plugin_path.iter().map(|folder| folder.as_path());
        let runtime = Runtime::new(installed.chain(own_plugins.as_ref().map(OwnPlugins::path)));
        let mut pod = Pod::create("run")?;
        pod.container.capabilities.clone_from(&plan.capabilities);

        let (network, result) = match &plan.network {
            Choice::Configured(network) => (network.clone(), runtime.add(network, &pod.container)?),
            Choice::BuiltIn(built_in) => {
                let bridges = Bridges::lock()?;
                // The bridge of a run that was killed would still claim its subnet.
                bridges.remove_idle()?;
                let network = built_in.network(&bridges)?;
                let result = runtime.add(&network, &pod.container).inspect_err(|_| drop(bridges.remove_idle()))?;
                (network, result)
            }
        };
        let is_built_in = matches!(plan.network, Choice::BuiltIn(_));
        Ok(Self { pod, result, network, is_built_in, runtime, _own_plugins: own_plugins })
    }

    pub fn tear_down(self) -> Result<()> {
        self.runtime.del(&self.network, &self.pod.container, Some(&self.result))?;
        if self.is_built_in { Bridges::lock()?.remove_idle() } else { Ok(()) }
    }
}
