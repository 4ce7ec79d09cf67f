//! A run's pod, from set-up to tear-down.

use cni::{AddResult, ContainerId};
use runtime::Runtime;

use super::Options;
use super::built_in::Bridges;
use super::choice::Choice;
use crate::layer::Source;
use crate::pod::Pod;
use crate::{Layer, NetworkOptions, Result, Warn};

const NAME: &str = "run";

pub(super) struct Attachment {
    pub pod: Pod,
    pub result: AddResult,
    layer: Layer,
    is_built_in: bool,
}

impl Attachment {
    /// On failure there is nothing to tear down.
    pub fn set_up(choice: &Choice, options: &Options, warn: Warn) -> Result<Self> {
        let (pod, flags) = (Pod::create(NAME)?, &options.network);
        let attach = |source| {
            let layer = Layer::start_with(source, flags, &pod.container.netns, &options.ports, warn)?;
            let result = layer.set_up_pod(&named(&pod.container.id.container_id))?;
            Ok::<_, crate::Error>((layer, result))
        };
        clear_killed_runs(flags, warn)
            .unwrap_or_else(|error| warn(&format_args!("an earlier run was killed: {error}")));
        let (layer, result) = match choice {
            Choice::Selected => attach(Source::Folder)?,
            Choice::Configured(network) => attach(Source::Configured(network.clone()))?,
            Choice::BuiltIn(built_in) => {
                let bridges = Bridges::lock()?;
                // The bridge of a run that was killed would still claim its subnet.
                bridges.remove_idle()?;
                attach(Source::BuiltIn(built_in.network(&bridges)?)).inspect_err(|_| drop(bridges.remove_idle()))?
            }
        };
        Ok(Self { pod, result, layer, is_built_in: matches!(choice, Choice::BuiltIn(_)) })
    }

    pub fn tear_down(self) -> Result<()> {
        self.layer.tear_down_pod(&named(&self.pod.container.id.container_id))?;
        if self.is_built_in { Bridges::lock()?.remove_idle() } else { Ok(()) }
    }
}

fn named(id: &ContainerId) -> runtime::pod::Pod {
    runtime::pod::Pod::new("default", id.as_str(), id.clone())
}

/// Nobody else would ever send their DEL.
fn clear_killed_runs(flags: &NetworkOptions, warn: Warn) -> Result<()> {
    let folders = flags.folders();
    let flags = NetworkOptions { plugin: None, is_strict: false, ..flags.clone() };
    for run in Runtime::new(folders.bin_dirs).with_cache_dir(folders.cache_dir).attachments(&Pod::id_prefix(NAME))? {
        if let Some(network) = run.network.clone()
            && run.is_gone()?
        {
            let is_ours = network.plugins().iter().all(|plugin| plugin.kind.as_str() == "podwire");
            let source = if is_ours { Source::BuiltIn(network) } else { Source::Configured(network) };
            let layer = Layer::start_with(source, &flags, "", &[], warn)?;
            layer.tear_down_pod(&named(&run.container.id.container_id))?;
        }
    }
    Ok(())
}
