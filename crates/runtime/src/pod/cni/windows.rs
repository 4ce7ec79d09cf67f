//! Pods on Windows. There is no loopback to raise and no namespace to look into, so status is a repeated ADD.
//!
//! With Docker each container needs an ADD of its own. As a rule that attaches it to the sandbox's endpoint, and goes
//! with the sandbox. With [`Setup::container_network`] it makes another endpoint, which is recorded like a sandbox's.

use cni::{AttachmentId, Code, ContainerId, Error, Result};

use super::{Cni, runtime};
use crate::pod::{Pod, PodStatus, Setup, capabilities};
use crate::{Container, Network, Runtime, chain, sys};

pub fn prepare(_: &Runtime, _: &Container) -> Result<()> {
    Ok(())
}

pub fn join(cni: &Cni, setup: &Setup, pod: &Pod, id: &ContainerId) -> Result<()> {
    let not_set_up =
        || Error::new(Code::UNKNOWN_CONTAINER, format!("sandbox {} has no network; set it up first", pod.id));
    let (network, sandbox) = recorded(cni, setup, pod, &pod.id)?.ok_or_else(not_set_up)?;
    // containerd's containers start in the sandbox's namespace.
    if sys::is_namespace(&sandbox.netns) {
        return Ok(());
    }
    let mut container = capabilities::container(pod, &*setup.host, &[])?;
    container.id.container_id = id.clone();
    container.capabilities.extend(sandbox.capabilities.get("ipRanges").map(|it| ("ipRanges".into(), it.clone())));
    container.netns = setup.container_network.clone().unwrap_or_else(|| format!("container:{}", pod.id));
    if setup.container_network.is_none() || recorded(cni, setup, pod, id)?.is_some() {
        return cni.runtime(&network)?.add_unrecorded(&network, &container).map(drop);
    }
    // The sandbox's endpoint holds the host ports.
    container.capabilities.remove("portMappings");
    cni.runtime(&network)?.add(&network, &container).map(drop)
}

/// Undoes what [`join`] has recorded, even for containers that the caller no longer lists.
pub fn part(cni: &Cni, setup: &Setup, pod: &Pod) -> Result<()> {
    let is_member =
        |it: &Container| it.id.container_id != pod.id && it.args.get("K8S_POD_INFRA_CONTAINER_ID") == Some(&pod.id);
    let members = runtime(&cni.folders, None, setup).attachments("")?.into_iter().filter(|it| is_member(&it.container));
    let members = members.filter_map(|it| Some((it.network?, it.container)));
    chain::all(members.map(|(network, container)| cni.runtime(&network)?.del(&network, &container)))
}

pub fn status(cni: &Cni, setup: &Setup, pod: &Pod) -> Result<PodStatus> {
    for id in pod.containers.iter().filter(|id| setup.container_network.is_some() && **id != pod.id) {
        let from_plugin = ask_again(cni, setup, pod, id).ok().filter(|status| !status.ips.is_empty());
        let ips = from_plugin.map_or_else(|| setup.host.addresses(id).unwrap_or_default(), |status| status.ips);
        if !ips.is_empty() {
            return Ok(PodStatus { ips });
        }
    }
    ask_again(cni, setup, pod, &pod.id)
}

/// Only an ADD that is on record is repeated: after a teardown, it would make the endpoint anew.
fn ask_again(cni: &Cni, setup: &Setup, pod: &Pod, id: &ContainerId) -> Result<PodStatus> {
    let Some((network, container)) = recorded(cni, setup, pod, id)? else { return Ok(PodStatus::default()) };
    let result = cni.runtime(&network)?.add_unrecorded(&network, &container)?;
    let mut ips: Vec<_> = result.ips.iter().map(|ip| ip.address.addr()).collect();
    ips.sort_by_key(std::net::IpAddr::is_ipv6);
    Ok(PodStatus { ips })
}

fn recorded(cni: &Cni, setup: &Setup, pod: &Pod, id: &ContainerId) -> Result<Option<(Network, Container)>> {
    let id = AttachmentId { container_id: id.clone(), ..pod.container(String::new())?.id };
    let mut finished =
        runtime(&cni.folders, None, setup).attachments_of(&id)?.into_iter().filter(|it| it.result.is_some());
    Ok(finished.find_map(|it| Some((it.network?, it.container))))
}
