//! A pod that is nothing but a network namespace.

use std::hash::{BuildHasher, RandomState};
use std::os::fd::{AsFd, AsRawFd};

use cni::AttachmentId;
use kernel::{LinkChange, LinkId, Namespace, Rtnl};
use runtime::Container;

use crate::Result;
use crate::own_plugins::own_process;

pub(crate) struct Pod {
    pub namespace: Namespace,
    pub container: Container,
}

impl Pod {
    /// A pod with only `lo`, which is up.
    pub fn create(name: &str) -> Result<Self> {
        let namespace = Namespace::create()?;
        namespace.enter(Rtnl::open)??.change_link(&LinkId::loopback(), LinkChange::UP)?;
        // Plugins reach it through our descriptor, so there is no mount that a kill could leave behind.
        let netns = format!("{}/fd/{}", own_process()?.display(), namespace.as_fd().as_raw_fd());
        let container_id = format!("{}{:016x}", Self::id_prefix(name), RandomState::new().hash_one(name)).parse()?;
        let id = AttachmentId { container_id, ifname: "eth0".parse()? };
        Ok(Self { namespace, container: Container::new(id, netns) })
    }

    /// How the container id of a pod of this name starts.
    pub fn id_prefix(name: &str) -> String {
        format!("podwire-{name}-")
    }
}
