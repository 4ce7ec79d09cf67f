//! Looking at the links of the host and of pods.

use std::net::IpAddr;
use std::path::Path;
use std::process::{Command, Stdio};

use cni::{Code, Error, Result};
use kernel::sysctl::Sysctl;
use kernel::{IpFamily, LinkChange, LinkId, Namespace, Rtnl};

use super::refused;

/// `None` if there is no network namespace at the path.
fn enter(netns: &str) -> Result<Option<Rtnl>> {
    match Namespace::open(netns) {
        Err(error) if error.is_not_found() => Ok(None),
        opened => opened.and_then(|it| it.map(|it| it.enter(Rtnl::open)?).transpose()).map_err(refused),
    }
}

fn enter_existing(netns: &str) -> Result<Rtnl> {
    enter(netns)?.ok_or_else(|| Error::new(Code::INVALID_NETNS, format!("there is no network namespace at {netns:?}")))
}

/// `None` if there is no network namespace at the path.
pub fn netns_has_link(netns: &str, link: &str) -> Result<Option<bool>> {
    enter(netns)?.map(|rtnl| Ok(rtnl.link(link).map_err(refused)?.is_some())).transpose()
}

pub fn host_has_veth(name: &str) -> Result<bool> {
    Ok(Rtnl::open().and_then(|rtnl| rtnl.link(name)).map_err(refused)?.is_some_and(|link| link.kind == "veth"))
}

/// The main global address of each family on a pod's link, IPv4 first.
pub fn pod_addresses(netns: &str, link: &str) -> Result<Vec<IpAddr>> {
    let rtnl = enter_existing(netns)?;
    let Some(link) = rtnl.link(link).map_err(refused)? else { return Ok(Vec::new()) };
    let all = rtnl.addresses(&link.id, None).map_err(refused)?;
    let main = |family| {
        let mut usable =
            all.iter().filter(|it| IpFamily::of(it.net.addr()) == family && it.is_global() && !it.is_duplicate());
        // The kernel lists IPv4 addresses oldest first, and IPv6 ones newest first.
        let is_main = |it: &&kernel::Address| !it.is_auxiliary();
        if family == IpFamily::V4 { usable.find(is_main) } else { usable.rfind(is_main) }
    };
    Ok(IpFamily::ALL.into_iter().filter_map(main).map(|address| address.net.addr()).collect())
}

pub fn raise_loopback(netns: &str) -> Result<()> {
    enter_existing(netns)?.change_link(&LinkId::loopback(), LinkChange::UP).map_err(refused)
}

/// Those of the links that are up and could lead somewhere. `bridge` and its ports only echo an earlier choice.
pub fn uplink_mtus(bridge: &str) -> Result<Vec<u32>> {
    let links = Rtnl::open().and_then(|rtnl| rtnl.links()).map_err(refused)?;
    let bridge = links.iter().find(|link| link.id.name == bridge).map(|link| link.id.index);
    let is_for_pods = |link: &kernel::Link| {
        link.kind == "ifb" || bridge.is_some_and(|bridge| link.id.index == bridge || link.master == Some(bridge))
    };
    let uplinks =
        links.iter().filter(|it| it.is_up() && !it.is_loopback() && !it.is_point_to_point() && !is_for_pods(it));
    Ok(uplinks.map(|link| link.mtu).collect())
}

/// Has frames that cross a bridge pass the IP hooks, without which a Service fails between pods on one bridge.
pub fn filter_bridged_traffic() -> Result<()> {
    if !Path::new("/proc/sys/net/bridge").exists() {
        // Nothing else makes the kernel load it. If this fails, so does the next step, which says why.
        let _ = Command::new("modprobe").arg("br_netfilter").stdout(Stdio::null()).stderr(Stdio::null()).status();
    }
    let explain =
        |cause| Error::new(Code::KERNEL, format!("{cause}; without br_netfilter, Services fail within a bridge"));
    Sysctl::bridge_filtering(IpFamily::V4).set(1).map_err(explain)?;
    Sysctl::bridge_filtering(IpFamily::V6).set_if_possible(1).map_err(explain)
}
