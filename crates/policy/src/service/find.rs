//! Which Service a connection is to.

use std::fmt;
use std::net::IpAddr;

use super::{Service, Services};
use crate::{NoAnswer, Party, Port, World};

const AS_IT_IS: &str = "give --no-services to judge the address as it is";

/// A Service, and the address and port at which a client calls it.
#[derive(Clone, Copy, Debug)]
pub struct Frontend<'a> {
    pub(super) services: &'a Services,
    pub(super) service: &'a Service,
    /// `None` if it is called by name.
    pub(super) address: Option<IpAddr>,
    pub(super) port: Port,
}

impl Frontend<'_> {
    /// The address that a client calls to get a backend with this one. A headless Service has none.
    pub fn address_for(&self, backend: IpAddr) -> Option<IpAddr> {
        self.address.or(self.service.cluster_ips().find(|it| it.is_ipv4() == backend.is_ipv4()))
    }

    /// Why a client's connection surely gets no backend, if that is so.
    pub fn dead_end(&self, world: &World, client: &Party) -> Option<NoAnswer> {
        let is_known = self.service.external_name().is_none() && self.services.slices_refusal.is_none();
        self.backends(world, client).err().filter(|_| is_known)
    }

    /// Whether the address is an external one, or a load balancer's.
    pub(super) fn is_external(&self) -> bool {
        self.address.is_some_and(|address| !self.service.has_cluster_ip(address))
    }
}

impl fmt::Display for Frontend<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.address {
            Some(address) => write!(f, "{} ({address})", self.service),
            None => write!(f, "{}", self.service),
        }
    }
}

/// The namespace and name in `svc/NAMESPACE/NAME`. With one slash it would be a pod of the namespace `svc`.
pub fn service_name(text: &str) -> Option<(&str, &str)> {
    text.strip_prefix("svc/").or(text.strip_prefix("service/"))?.split_once('/')
}

impl Services {
    /// The Service that `svc/NAMESPACE/NAME` or an address stands for. `None` if it is surely no Service.
    pub fn find(&self, world: &World, text: &str, port: Port) -> Result<Option<Frontend<'_>>, NoAnswer> {
        let address = text.parse().ok();
        let service = match (service_name(text), address) {
            (Some((namespace, name)), _) => Some(self.named(namespace, name)?),
            (None, Some(address)) => self.at(world, address, port)?,
            (None, None) => None,
        };
        Ok(service.map(|service| Frontend { services: self, service, address, port }))
    }

    fn named(&self, namespace: &str, name: &str) -> Result<&Service, NoAnswer> {
        let namesakes = || self.services.iter().filter(|it| *it.meta.name == *name);
        if let Some(service) = namesakes().find(|it| *it.meta.namespace == namespace) {
            return Ok(service);
        }
        let wanted = format!("{namespace}/{name}");
        Err(NoAnswer(match (&self.services_refusal, namesakes().next()) {
            (Some(refusal), _) => {
                format!(
                    "cannot read Service {wanted:?}: {refusal}; get the right to list Services, or name one of its pods"
                )
            }
            (None, Some(other)) => format!("there is no Service {wanted:?}; did you mean {other}?"),
            (None, None) => format!("there is no Service {wanted:?}"),
        }))
    }

    fn at(&self, world: &World, address: IpAddr, port: Port) -> Result<Option<&Service>, NoAnswer> {
        if let Some(service) = self.services.iter().find(|it| it.has_cluster_ip(address)) {
            return Ok(Some(service));
        }
        if let Some(refusal) = &self.services_refusal
            && world.holder(address).is_none()
        {
            return Err(NoAnswer(format!(
                "cannot tell whether {address} is a Service's: {refusal}; get the right to list Services, or {AS_IT_IS}"
            )));
        }
        // Services may share an external address, and its other ports are not theirs.
        let mut claimants = self.services.iter().filter(|it| it.has_external_ip(address) && it.port(port).is_some());
        match (claimants.next(), claimants.next()) {
            (Some(one), Some(other)) => Err(NoAnswer(format!(
                "both {one} and {other} have {address} on {port}, and either may get the connection; name one of them"
            ))),
            (Some(service), None) if service.is_proxied_at(address) => Err(NoAnswer(format!(
                "{address} is a load balancer that makes connections of its own to {service} (ipMode is Proxy); \
                 for the way to it, {AS_IT_IS}"
            ))),
            (Some(service), None) => Ok(Some(service)),
            (None, _) => match self.services.iter().find(|it| it.has_node_port(port)) {
                Some(service) if world.pod_on_node_at(address).is_some() => Err(NoAnswer(format!(
                    "{port} of node {address} is a node port of {service}, and those are not followed; name the \
                     Service with its own port, or {AS_IT_IS}"
                ))),
                _ => Ok(None),
            },
        }
    }
}
