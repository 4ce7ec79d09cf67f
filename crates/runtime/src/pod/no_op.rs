//! The plugin for a runtime that gives pods their network itself.

use cni::{AddResult, Result};

use super::{NetworkPlugin, Pod, PodStatus, Setup};
use crate::sys;

/// Does nothing for a pod. It only has the runtime's own bridge pass kube-proxy's rules.
#[derive(Clone, Copy, Debug, Default)]
pub struct NoOp;

impl NoOp {
    /// Its name. An empty one and `no-op` select it too.
    pub const NAME: &str = "kubernetes.io/no-op";
}

impl NetworkPlugin for NoOp {
    fn name(&self) -> &str {
        Self::NAME
    }

    fn init(&mut self, setup: &Setup) -> Result<()> {
        sys::filter_bridged_traffic().unwrap_or_else(|error| (setup.warn)(&error));
        Ok(())
    }

    fn set_up_pod(&self, _: &Pod) -> Result<AddResult> {
        Ok(AddResult::default())
    }

    fn tear_down_pod(&self, _: &Pod) -> Result<()> {
        Ok(())
    }

    fn pod_status(&self, _: &Pod) -> Result<PodStatus> {
        Ok(PodStatus::default())
    }
}
