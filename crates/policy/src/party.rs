//! The two ends of a connection.

use std::fmt;
use std::net::IpAddr;

use address::IpFamily;

use crate::domain::Domains;
use crate::world::Identity;
use crate::{Pod, World, host_name};

/// Why a question has no answer.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NoAnswer(pub(crate) String);

/// A pod, or an address that is none's. A pod on the host's network is only its node's addresses.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Party {
    name: String,
    pub(crate) identity: Option<Identity>,
    pub(crate) addresses: Vec<IpAddr>,
    /// Whether a Service leads to it.
    pub(crate) is_backend: bool,
    domain: Option<String>,
}

impl fmt::Display for Party {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.name)
    }
}

/// A party in one connection. A pod in a file has no address.
#[derive(Clone, Copy, Default)]
pub struct End<'a> {
    pub identity: Option<&'a Identity>,
    pub address: Option<IpAddr>,
    pub is_backend: bool,
    pub name: LookedUp<'a>,
}

/// The name by which a client has found a server's address.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum LookedUp<'a> {
    #[default]
    Nothing,
    Name(&'a str),
    /// Whichever a rule asks for.
    Anything,
}

impl LookedUp<'_> {
    pub fn is_in(self, domains: &Domains) -> bool {
        match self {
            Self::Nothing => false,
            Self::Name(name) => domains.contains(name),
            Self::Anything => true,
        }
    }
}

impl<'a> End<'a> {
    pub fn pod(self) -> Option<&'a Pod> {
        self.identity.map(|identity| &*identity.pod)
    }
}

impl Party {
    /// Its addresses.
    pub fn addresses(&self) -> &[IpAddr] {
        &self.addresses
    }

    /// Whether it is a pod with a network of its own.
    pub fn is_pod(&self) -> bool {
        self.identity.is_some()
    }

    pub(crate) fn of(identity: Identity) -> Self {
        let (name, pod) = (identity.pod.meta.to_string(), &identity.pod);
        match pod.is_on_host_network {
            true => Self { name, addresses: pod.node_addresses.to_vec(), ..Self::default() },
            false => Self { name, addresses: pod.addresses.to_vec(), identity: Some(identity), ..Self::default() },
        }
    }

    /// An address, and the pod that has it.
    pub(crate) fn at(address: IpAddr, identity: Option<Identity>) -> Self {
        let name = identity.as_ref().map_or_else(|| address.to_string(), |it| format!("{} ({address})", it.pod.meta));
        Self { name, identity, addresses: vec![address], ..Self::default() }
    }

    /// Only a rule for any peer is sure to match it.
    pub(crate) fn unknown_node() -> Self {
        Self { name: "a node".into(), ..Self::default() }
    }

    /// The same with one family alone, unless it has addresses and none of them is of that.
    pub(crate) fn in_family(&self, family: IpFamily) -> Option<Self> {
        let addresses = Vec::from_iter(self.addresses.iter().copied().filter(|it| IpFamily::of(*it) == family));
        (self.addresses.is_empty() || !addresses.is_empty()).then(|| Self { addresses, ..self.clone() })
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
        Ok([self.end(from), server.end(to)])
    }

    fn end(&self, address: Option<IpAddr>) -> End<'_> {
        let name = self.domain.as_deref().map_or(LookedUp::Nothing, LookedUp::Name);
        End { identity: self.identity.as_ref(), address, is_backend: self.is_backend, name }
    }

    /// The same, for a client that has its address from looking up this name.
    pub fn looked_up_as(self, name: &str) -> Result<Self, NoAnswer> {
        let domain = host_name(name).ok_or_else(|| NoAnswer(format!("{name:?} is not a domain name")))?;
        Ok(Self { domain: Some(domain), ..self })
    }
}

/// `None` until the pod is scheduled.
pub fn node_name(pod: &Pod) -> Option<&str> {
    Some(pod.node.as_str()).filter(|name| !name.is_empty())
}

impl World {
    /// Finds `NAMESPACE/POD`, or what has an address.
    pub fn party(&self, text: &str) -> Result<Party, NoAnswer> {
        if let Ok(address) = text.parse() {
            return Ok(Party::at(address, self.holder(address).and_then(|pod| self.identity(pod))));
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

    /// Any pod of the node that has this address. A world knows of nodes only through their pods.
    pub(crate) fn pod_on_node_at(&self, address: IpAddr) -> Option<&Pod> {
        self.pods().map(|pod| &**pod).find(|pod| pod.node_addresses.contains(&address))
    }

    /// The name of the node that a party is on, or is.
    pub fn node_of<'a>(&'a self, party: &'a Party) -> Option<&'a str> {
        match &party.identity {
            Some(identity) => node_name(&identity.pod),
            None => node_name(self.pod_on_node_at(*party.addresses.first()?)?),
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
