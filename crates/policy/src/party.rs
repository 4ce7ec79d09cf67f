//! The two ends of a connection.

use std::fmt;
use std::net::IpAddr;

use crate::world::Identity;
use crate::{Pod, World};

/// Why a question has no answer.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NoAnswer(String);

/// A pod, or an address that is none's. A pod on the host's network is only its node's addresses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Party {
    name: String,
    pub(crate) identity: Option<Identity>,
    pub(crate) addresses: Vec<IpAddr>,
}

impl fmt::Display for Party {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.name)
    }
}

/// A party in one connection. A pod in a file has no address.
#[derive(Clone, Copy)]
pub struct End<'a> {
    pub identity: Option<&'a Identity>,
    pub address: Option<IpAddr>,
}

impl<'a> End<'a> {
    pub fn pod(self) -> Option<&'a Pod> {
        self.identity.map(|identity| &*identity.pod)
    }
}

impl Party {
    pub(crate) fn of(identity: Identity) -> Self {
        let (name, pod) = (identity.pod.meta.to_string(), &identity.pod);
        match pod.is_on_host_network {
            true => Self { name, addresses: pod.node_addresses.to_vec(), identity: None },
            false => Self { name, addresses: pod.addresses.to_vec(), identity: Some(identity) },
        }
    }

    /// The client and the server, in the first of the server's families that both have.
    pub(crate) fn ends<'a>(&'a self, server: &'a Self) -> Result<[End<'a>; 2], NoAnswer> {
        let source_for = |to: &IpAddr| self.addresses.iter().copied().find(|from| from.is_ipv4() == to.is_ipv4());
        let (from, to) = match server.addresses.iter().find_map(|to| Some((source_for(to)?, *to))) {
            Some((from, to)) => (Some(from), Some(to)),
            None if self.addresses.is_empty() || server.addresses.is_empty() => {
                (self.addresses.first().copied(), server.addresses.first().copied())
            }
            None => return Err(NoAnswer(format!("{self} and {server} have no address family in common"))),
        };
        Ok([
            End { identity: self.identity.as_ref(), address: from },
            End { identity: server.identity.as_ref(), address: to },
        ])
    }
}

impl World {
    /// Finds `NAMESPACE/POD`, or what has an address.
    pub fn party(&self, text: &str) -> Result<Party, NoAnswer> {
        if let Ok(address) = text.parse() {
            let identity = self.holder(address);
            let name =
                identity.as_ref().map_or_else(|| address.to_string(), |it| format!("{} ({address})", it.pod.meta));
            return Ok(Party { name, identity, addresses: vec![address] });
        }
        let (namespace, name) = text
            .split_once('/')
            .ok_or_else(|| NoAnswer(format!("write {text:?} as NAMESPACE/POD, or as an address")))?;
        match self.pod(namespace, name).and_then(|pod| self.identity(pod)) {
            Some(identity) if identity.pod.has_finished => {
                Err(NoAnswer(format!("pod {text:?} has finished, and has no network")))
            }
            Some(identity) => Ok(Party::of(identity)),
            None => {
                let others = self.pods().filter(|pod| pod.meta.name.starts_with(name)).map(|pod| pod.meta.to_string());
                let hint = others.take(1).map(|other| format!("; did you mean {other}?")).collect::<String>();
                Err(NoAnswer(format!("there is no pod {text:?}{hint}")))
            }
        }
    }

    /// Every pod that policies can select, in the order of their names. An empty list of namespaces means all.
    pub fn parties(&self, namespaces: &[String]) -> Vec<Party> {
        let is_wanted = |pod: &Pod| namespaces.is_empty() || namespaces.iter().any(|it| *it == *pod.meta.namespace);
        self.pods()
            .filter(|pod| pod.is_policed() && is_wanted(pod))
            .filter_map(|pod| self.identity(pod))
            .map(Party::of)
            .collect()
    }
}
