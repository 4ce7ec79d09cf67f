//! Calling a network's plugins in turn.

use std::path::PathBuf;

use cni::{AddResult, Error, Invocation, Result, Verb, Version, find_plugin};

use crate::{Container, Network, PluginConfig};

/// Calls plugins. They inherit this process's environment, namespaces and standard error.
#[derive(Clone, Debug)]
pub struct Runtime {
    path: Vec<PathBuf>,
}

impl Runtime {
    /// A runtime that looks for each plugin in these folders, in order.
    pub fn new(path: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        Self { path: path.into_iter().map(Into::into).collect() }
    }

    /// Attaches a container: each plugin is given the result of the one before, and the last result is returned.
    ///
    /// If a plugin fails, the whole chain is sent DEL, so the caller has nothing to undo. Should that fail too, the
    /// error's `details` say how.
    pub fn add(&self, network: &Network, container: &Container) -> Result<AddResult> {
        // A plugin that is missing could not take part in the rollback either.
        for plugin in network.plugins() {
            find_plugin(&plugin.kind, &self.path).map_err(|error| error.about(format!("network {}", network.name)))?;
        }
        let mut result = None;
        for plugin in network.plugins() {
            let call = Call { verb: Verb::Add, network, plugin, container, previous: result.as_ref() };
            match call.make(&self.path, Invocation::run_for_result) {
                Ok(next) => result = Some(next),
                Err(error) => return Err(followed_by(error, self.del(network, container, result.as_ref()).err())),
            }
        }
        Ok(result.unwrap_or_default())
    }

    /// Detaches a container, last plugin first. `result` is what ADD returned, if that is still known.
    ///
    /// A plugin that fails does not keep the others from releasing what they hold. The error is the first failure,
    /// with any later ones in its `details`.
    pub fn del(&self, network: &Network, container: &Container, result: Option<&AddResult>) -> Result<()> {
        let previous = result.filter(|_| network.version >= Version::V0_4_0);
        let mut failures = network.plugins().iter().rev().filter_map(|plugin| {
            Call { verb: Verb::Del, network, plugin, container, previous }.make(&self.path, Invocation::run).err()
        });
        failures.next().map_or(Ok(()), |first| Err(followed_by(first, failures)))
    }
}

struct Call<'a> {
    verb: Verb,
    network: &'a Network,
    plugin: &'a PluginConfig,
    container: &'a Container,
    previous: Option<&'a AddResult>,
}

impl Call<'_> {
    fn make<T>(&self, path: &[PathBuf], run: fn(Invocation, &[u8]) -> Result<T>) -> Result<T> {
        let Self { verb, network, plugin, container, previous } = *self;
        let attempt = || {
            let previous = previous.map(|result| result.to_json(network.version)).transpose()?;
            let input = network.input(plugin, &container.capabilities, previous);
            let invocation = Invocation::new(&find_plugin(&plugin.kind, path)?, verb, path)?;
            let invocation = invocation.attachment(&container.id, &container.netns).args(&container.args);
            run(in_own_process_group(invocation), input.to_string().as_bytes())
        };
        attempt().map_err(|error| error.about(format!("{verb} by plugin {} of network {}", plugin.kind, network.name)))
    }
}

/// Ctrl-C goes to a whole process group, and should not cut short the very DEL that it leads to.
#[cfg(unix)]
fn in_own_process_group(mut invocation: Invocation) -> Invocation {
    std::os::unix::process::CommandExt::process_group(invocation.command(), 0);
    invocation
}

#[cfg(not(unix))]
fn in_own_process_group(invocation: Invocation) -> Invocation {
    invocation
}

fn followed_by(mut first: Error, later: impl IntoIterator<Item = Error>) -> Error {
    for error in later {
        let separator = if first.details.is_empty() { "" } else { "; " };
        first.details += &format!("{separator}then {error}");
    }
    first
}
