//! A system that we have no implementation for. Nothing here invents an answer.

use std::fs::{DirBuilder, File, OpenOptions};
use std::io;
use std::net::IpAddr;
use std::path::Path;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use cni::{AttachmentId, Code, Error, Result};
use ipnet::IpNet;

use super::Ended;

fn unsupported<T>(what: &str) -> Result<T> {
    Err(Error::new(Code::UNSUPPORTED_SYSTEM, format!("{what} is unsupported on this system, or in this build")))
}

pub fn prepare(_: &mut Command) -> Result<()> {
    unsupported("running a plugin")
}

pub fn supervise(_: Child, _: &[u8], _: Instant) -> io::Result<Ended> {
    Err(io::ErrorKind::Unsupported.into())
}

pub fn is_being_added(_: &AttachmentId) -> Result<bool> {
    unsupported("looking for a plugin's process")
}

pub fn is_executable(_: &Path) -> Result<bool> {
    unsupported("running a plugin")
}

pub fn private_file() -> Result<OpenOptions> {
    unsupported("the cache of attachments")
}

pub fn private_folder() -> Result<DirBuilder> {
    unsupported("the cache of attachments")
}

pub fn is_at(_: &File, _: &Path) -> io::Result<bool> {
    Err(io::ErrorKind::Unsupported.into())
}

pub fn netns_has_link(_: &str, _: &str) -> Result<Option<bool>> {
    unsupported("looking into a network namespace")
}

pub fn host_has_veth(_: &str) -> Result<bool> {
    unsupported("looking at the host's links")
}

pub fn pod_addresses(_: &str, _: &str) -> Result<Vec<IpAddr>> {
    unsupported("looking into a network namespace")
}

pub fn raise_loopback(_: &str) -> Result<()> {
    unsupported("bringing a loopback interface up")
}

pub fn uplink_mtus(_: &str) -> Result<Vec<u32>> {
    unsupported("looking at the host's links")
}

pub fn filter_bridged_traffic() -> Result<()> {
    unsupported("filtering bridged traffic")
}

pub fn ensure_kubenet_rules(_: &[IpNet], _: &[IpNet], _: bool) -> Result<()> {
    unsupported("kubenet")
}

pub fn make_promiscuous(_: &str) -> Result<()> {
    unsupported("kubenet")
}

pub fn remove_idle_kubenet(_: &str) -> Result<bool> {
    unsupported("kubenet")
}

pub fn connect_locally(_: &Path, _: Duration) -> io::Result<File> {
    Err(io::ErrorKind::Unsupported.into())
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use serde_json::json;

    use super::*;
    use crate::pod::{FixedHost, Folders, Registry, Setup, addresses_in};
    use crate::{Container, Network, Runtime};

    #[test]
    fn configs_are_read_and_host_operations_say_that_they_are_unsupported() {
        let network = Network::from_plugin(&json!({"cniVersion": "1.1.0", "name": "a", "type": "ptp"})).unwrap();
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("ptp"), "").unwrap();
        let id = AttachmentId { container_id: "a".parse().unwrap(), ifname: "eth0".parse().unwrap() };
        let (runtime, container) =
            (Runtime::new([folder.path()]).with_cache_dir(folder.path()), Container::new(id, "/a"));
        let kubenet =
            Registry::probe(&Folders::default()).select("kubenet", &Setup::new(Arc::new(FixedHost::default())));
        for outcome in [
            runtime.add(&network, &container).map(drop),
            runtime.del(&network, &container),
            runtime.status(&network),
            addresses_in("/a").map(drop),
            kubenet.map(drop),
        ] {
            assert_eq!(outcome.unwrap_err().code, Code::UNSUPPORTED_SYSTEM);
        }
    }
}
