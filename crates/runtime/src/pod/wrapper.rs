//! Adding to a plugin.

use cni::{AddResult, ContainerId, Result};

use super::{Event, NetworkPlugin, Pod, PodStatus, Setup};

/// Steps to take around another plugin's. Each does nothing unless it is given a body.
///
/// ```
/// use podwire_runtime::cni::{AddResult, Result};
/// use podwire_runtime::pod::{Cni, Folders, Pod, Registry, Wrapped, Wrapper};
///
/// struct Audit;
///
/// impl Wrapper for Audit {
///     fn after_set_up(&self, pod: &Pod, result: &mut AddResult) -> Result<()> {
///         println!("{} has {:?}", pod.name, result.ips);
///         Ok(())
///     }
/// }
///
/// let folders = Folders::default();
/// let mut registry = Registry::probe(&folders);
/// registry.register(Wrapped::new("example.com/audited", Cni::new(&folders), Audit));
/// assert!(registry.names().any(|name| name == "example.com/audited"));
/// ```
pub trait Wrapper: Send + Sync {
    /// After the plugin's init has succeeded. This is where to keep the host.
    fn after_init(&mut self, _: &Setup) -> Result<()> {
        Ok(())
    }

    /// After the plugin has heard an event.
    fn after_event(&self, _: &Event) {}

    /// A further condition for readiness.
    fn status(&self) -> Result<()> {
        Ok(())
    }

    /// After a pod has been set up. If this fails, the manager tears the pod down.
    fn after_set_up(&self, _: &Pod, _: &mut AddResult) -> Result<()> {
        Ok(())
    }

    /// Before a pod is torn down, which happens even if this fails.
    fn before_tear_down(&self, _: &Pod) -> Result<()> {
        Ok(())
    }
}

/// A plugin with a [`Wrapper`] around it, under a name of its own.
pub struct Wrapped<P, W> {
    name: String,
    plugin: P,
    wrapper: W,
}

impl<P: NetworkPlugin, W: Wrapper> Wrapped<P, W> {
    /// Wraps `plugin`.
    pub fn new(name: impl Into<String>, plugin: P, wrapper: W) -> Self {
        Self { name: name.into(), plugin, wrapper }
    }
}

impl<P: NetworkPlugin, W: Wrapper> NetworkPlugin for Wrapped<P, W> {
    fn name(&self) -> &str {
        &self.name
    }

    fn init(&mut self, setup: &Setup) -> Result<()> {
        self.plugin.init(setup).and_then(|()| self.wrapper.after_init(setup))
    }

    fn event(&self, event: &Event) {
        self.plugin.event(event);
        self.wrapper.after_event(event);
    }

    fn status(&self) -> Result<()> {
        self.plugin.status().and_then(|()| self.wrapper.status())
    }

    fn set_up_pod(&self, pod: &Pod) -> Result<AddResult> {
        let mut result = self.plugin.set_up_pod(pod)?;
        self.wrapper.after_set_up(pod, &mut result).map(|()| result)
    }

    fn set_up_container(&self, pod: &Pod, container: &ContainerId) -> Result<()> {
        self.plugin.set_up_container(pod, container)
    }

    fn tear_down_pod(&self, pod: &Pod) -> Result<()> {
        self.wrapper.before_tear_down(pod).and(self.plugin.tear_down_pod(pod))
    }

    fn pod_status(&self, pod: &Pod) -> Result<PodStatus> {
        self.plugin.pod_status(pod)
    }

    fn check_pod(&self, pod: &Pod) -> Result<()> {
        self.plugin.check_pod(pod)
    }

    fn collect_garbage(&self) -> Result<()> {
        self.plugin.collect_garbage()
    }
}
