//! Pods whose containers share a network namespace that can be looked into.

use cni::{ContainerId, Result, find_plugin};
use serde_json::json;

use super::Cni;
use crate::pod::{Pod, PodStatus, Setup, addresses_in};
use crate::{Container, Network, Runtime, sys};

/// Brings the loopback up. That leaves nothing on the host, and so needs neither a record nor a DEL.
pub fn prepare(runtime: &Runtime, container: &Container) -> Result<()> {
    let network = Network::from_plugin(&json!({"cniVersion": "0.2.0", "name": "cni-loopback", "type": "loopback"}))?;
    match find_plugin(&network.plugins()[0].kind, runtime.path()) {
        Ok(_) => runtime.add_unrecorded(&network, container).map(drop),
        Err(_) => sys::raise_loopback(&container.netns),
    }
}

pub fn join(_: &Cni, _: &Setup, _: &Pod, _: &ContainerId) -> Result<()> {
    Ok(())
}

pub fn part(_: &Cni, _: &Setup, _: &Pod) -> Result<()> {
    Ok(())
}

pub fn status(_: &Cni, setup: &Setup, pod: &Pod) -> Result<PodStatus> {
    addresses_in(&setup.host.netns(&pod.id)?)
}
