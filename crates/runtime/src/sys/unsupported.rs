//! A system that we have no implementation for. Nothing here invents an answer.

use std::fs::{DirBuilder, File};
use std::io;
use std::path::Path;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use cni::{AttachmentId, Result};

use super::Ended;
use super::linux_only::unsupported;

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

pub fn private_folder() -> Result<DirBuilder> {
    unsupported("the cache of attachments")
}

pub fn try_take(_: &Path) -> io::Result<Option<File>> {
    Err(io::ErrorKind::Unsupported.into())
}

pub fn folder_lock(_: &Path) -> io::Result<File> {
    Err(io::ErrorKind::Unsupported.into())
}

pub fn netns_has_link(_: &str, _: &str) -> Result<Option<bool>> {
    unsupported("looking into a network namespace")
}

pub fn host_has_veth(_: &str) -> Result<bool> {
    unsupported("looking at the host's links")
}

pub fn connect_locally(_: &Path, _: Duration) -> io::Result<File> {
    Err(io::ErrorKind::Unsupported.into())
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use cni::Code;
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
