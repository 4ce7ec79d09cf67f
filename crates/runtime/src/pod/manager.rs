//! Calling the selected plugin: one operation at a time for each pod, and each one counted.

use std::collections::HashSet;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Instant;

use cni::{AddResult, Code, ContainerId, Result};

use super::{Event, Host, Metrics, NetworkPlugin, Operation, Pod, PodStatus, lock};
use crate::chain::followed_by;

/// The selected plugin. Operations on different pods run in parallel.
pub struct Manager {
    plugin: Box<dyn NetworkPlugin>,
    host: Arc<dyn Host>,
    /// The namespaces and names of the pods that have an operation under way.
    busy: Mutex<HashSet<(String, String)>>,
    freed: Condvar,
    metrics: Mutex<Metrics>,
}

impl Manager {
    pub(super) fn new(plugin: Box<dyn NetworkPlugin>, host: Arc<dyn Host>) -> Self {
        Self { plugin, host, busy: Mutex::default(), freed: Condvar::new(), metrics: Mutex::default() }
    }

    /// The plugin's name.
    pub fn name(&self) -> &str {
        self.plugin.name()
    }

    /// Passes on news about the node.
    pub fn event(&self, event: &Event) {
        self.plugin.event(event);
    }

    /// Fails, with the reason, while pods cannot be set up. A CRI runtime reports that as `NetworkPluginNotReady`.
    pub fn status(&self) -> Result<()> {
        self.plugin.status()
    }

    /// Gives a pod its network. After a failure there is nothing to undo, unless the error says that undoing failed.
    pub fn set_up_pod(&self, pod: &Pod) -> Result<AddResult> {
        self.operate(Operation::SetUpPod, pod, || {
            self.plugin.set_up_pod(pod).map_err(|error| match error.code {
                // These are refusals, and the pod may be a live one that is being set up twice.
                Code::CONFLICT | Code::NOT_AVAILABLE | Code::INVALID_CONFIG if self.has_network(pod) => error,
                _ => followed_by(error, self.plugin.tear_down_pod(pod).err()),
            })
        })
    }

    /// Gives the pod's network to one of its containers, which has just started. A failure leaves the pod as it was.
    pub fn set_up_container(&self, pod: &Pod, container: &ContainerId) -> Result<()> {
        let _turn = self.take_turn(pod);
        self.plugin.set_up_container(pod, container)
    }

    /// Undoes a set-up. It can be repeated, and works after the sandbox has died.
    pub fn tear_down_pod(&self, pod: &Pod) -> Result<()> {
        self.operate(Operation::TearDownPod, pod, || self.plugin.tear_down_pod(pod))
    }

    /// The pod's addresses. If the plugin has no answer, those that the host knows are used.
    pub fn pod_status(&self, pod: &Pod) -> Result<PodStatus> {
        match self.operate(Operation::PodStatus, pod, || self.plugin.pod_status(pod)) {
            Ok(status) if !status.ips.is_empty() => Ok(status),
            none => self
                .host
                .addresses(&pod.id)
                .ok()
                .filter(|ips| !ips.is_empty())
                .map_or(none, |ips| Ok(PodStatus { ips })),
        }
    }

    /// Fails if a pod's network is no longer as it was set up.
    pub fn check_pod(&self, pod: &Pod) -> Result<()> {
        let _turn = self.take_turn(pod);
        self.plugin.check_pod(pod)
    }

    /// Frees what pods that have provably gone still hold.
    pub fn collect_garbage(&self) -> Result<()> {
        self.plugin.collect_garbage()
    }

    /// The operations so far.
    pub fn metrics(&self) -> Metrics {
        lock(&self.metrics).clone()
    }

    fn has_network(&self, pod: &Pod) -> bool {
        self.plugin.pod_status(pod).is_ok_and(|status| !status.ips.is_empty())
    }

    fn operate<T>(&self, operation: Operation, pod: &Pod, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let start = Instant::now();
        let turn = self.take_turn(pod);
        let outcome = work();
        drop(turn);
        lock(&self.metrics).record(operation, start.elapsed(), outcome.is_ok());
        outcome
    }

    fn take_turn(&self, pod: &Pod) -> Turn<'_> {
        let key = (pod.namespace.clone(), pod.name.clone());
        let waited = self.freed.wait_while(lock(&self.busy), |busy| busy.contains(&key));
        waited.unwrap_or_else(PoisonError::into_inner).insert(key.clone());
        Turn { manager: self, key }
    }
}

struct Turn<'a> {
    manager: &'a Manager,
    key: (String, String),
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        lock(&self.manager.busy).remove(&self.key);
        self.manager.freed.notify_all();
    }
}
