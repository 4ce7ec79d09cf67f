//! Where a node may send a connection to a Service.

use std::collections::BTreeMap;
use std::net::IpAddr;

use address::IpFamily;
use services::{Place, choose};

use super::objects::{Endpoint, ServicePort, TrafficPolicy};
use super::{EndpointSlice, Frontend};
use crate::party::node_name;
use crate::world::Identity;
use crate::{NoAnswer, Party, Port, World};

/// One place that a connection may be sent to.
pub struct Backend {
    pub party: Party,
    pub port: Port,
    pub state: services::Endpoint,
}

impl<'a> Frontend<'a> {
    /// Those that this client may get. There is at least one.
    pub(super) fn backends(&self, world: &'a World, client: &Party) -> Result<Vec<Backend>, NoAnswer> {
        let Self { service, port, .. } = self;
        if let Some(name) = service.external_name() {
            return Err(NoAnswer(format!(
                "{service} is only a name in DNS for {name:?} (its type is ExternalName); give the address behind that"
            )));
        }
        // Nothing translates for a headless Service: DNS gives the backends' addresses, and the client picks the port.
        let service_port = if service.is_headless() { None } else { Some(self.service_port()?) };
        let family = self.family(client)?;
        let mut backends = self.listed(world, service_port, family)?;
        if service.goes_by_selector {
            backends.extend(self.selected(world, service_port, family));
        }
        if backends.is_empty() {
            let cure = if service.spec.selector.is_empty() {
                "it has no selector, so it needs an EndpointSlice that lists a port of the same name and protocol"
            } else {
                "see that its selector matches a pod, and that the pod has its targetPort"
            };
            return Err(NoAnswer(format!("{self} has no backend for {port}; {cure}")));
        }

        let node = world.node_of(client);
        let is_local = service.spec.internal_traffic_policy == Some(TrafficPolicy::Local)
            && service_port.is_some()
            && !self.is_external();
        let local_to = node.filter(|_| is_local).map(str::escape_debug);
        let place =
            local_to.map(|it| format!(" on node {it} (its internalTrafficPolicy is Local)")).unwrap_or_default();
        if service.is_headless() {
            backends.retain(|it| it.state.is_ready);
        } else {
            let zone = zone_of(world, client);
            choose(&mut backends, |it| &it.state, Place { node, zone }, is_local && node.is_some());
        }
        if backends.is_empty() {
            return Err(NoAnswer(format!(
                "{self} has no ready backend for {port}{place}, so the connection fails whatever policy says; name \
                 one of its pods to judge that"
            )));
        }
        Ok(backends)
    }

    fn service_port(&self) -> Result<&'a ServicePort, NoAnswer> {
        let Self { service, port, .. } = self;
        service.port(*port).ok_or_else(|| {
            let ports = Vec::from_iter(service.spec.ports.iter().map(|it| it.port().to_string()));
            let ports = if ports.is_empty() { "none".into() } else { ports.join(", ") };
            NoAnswer(format!(
                "{self} has no port {port}; give one of its own ports, and not a targetPort: it has {ports}"
            ))
        })
    }

    fn slices(&self) -> impl Iterator<Item = &'a EndpointSlice> {
        self.services.slices.iter().filter(|slice| slice.belongs_to(self.service))
    }

    /// That of the address, or the first of the Service's that the client has. Files may leave it open.
    fn family(&self, client: &Party) -> Result<Option<IpFamily>, NoAnswer> {
        let mut families = self.address.map_or_else(|| self.service.families(), |it| vec![IpFamily::of(it)]);
        if families.is_empty() {
            families
                .extend(IpFamily::ALL.into_iter().filter(|it| self.slices().any(|slice| slice.family() == Some(*it))));
        }
        if families.is_empty() {
            return Ok(None);
        }
        match families.into_iter().find(|family| client.in_family(*family).is_some()) {
            None => Err(NoAnswer(format!("{client} and {self} have no address family in common"))),
            family => Ok(family),
        }
    }

    /// The endpoints of its slices, ready or not.
    fn listed(
        &self,
        world: &World,
        service_port: Option<&ServicePort>,
        family: Option<IpFamily>,
    ) -> Result<Vec<Backend>, NoAnswer> {
        if let Some(refusal) = &self.services.slices_refusal {
            return Err(NoAnswer(format!(
                "cannot read the backends of {self}: {refusal}; get the right to list EndpointSlices, or name one of \
                 its pods"
            )));
        }
        let mut backends = BTreeMap::new();
        for slice in self.slices().filter(|slice| family.is_some() && slice.family() == family) {
            let Some(port) = service_port.map_or(Some(self.port), |it| slice.target_of(it)) else { continue };
            for endpoint in &slice.endpoints {
                let Some(text) = endpoint.addresses.first() else { continue };
                let Some(address) = text.parse().ok().filter(|it| Some(IpFamily::of(*it)) == family) else {
                    let slice = &slice.meta;
                    return Err(NoAnswer(format!(
                        "{text:?} in EndpointSlice {slice} is no address of its addressType"
                    )));
                };
                let party = Party::at(address, identity_of(world, slice, endpoint, address));
                let backend = Backend { party, port, state: endpoint.state.clone() };
                // An endpoint that moves between slices is in both for a while.
                if backends.get(&(address, port.number)).is_none_or(|it: &Backend| it.state.is_terminating) {
                    backends.insert((address, port.number), backend);
                }
            }
        }
        Ok(backends.into_values().collect())
    }

    /// The pods that Kubernetes would list. All count as ready, since a pod in a file has yet to start.
    fn selected(&self, world: &'a World, service_port: Option<&ServicePort>, family: Option<IpFamily>) -> Vec<Backend> {
        let mut backends = Vec::new();
        for pod in world.pods_in(&self.service.meta.namespace) {
            if pod.has_finished || !self.service.selects(pod) {
                continue;
            }
            let party = world.identity(pod).map(Party::of);
            let party = party.and_then(|party| family.map_or(Some(party.clone()), |family| party.in_family(family)));
            let port = service_port.map_or(Some(self.port), |it| it.target_on(pod));
            if let (Some(party), Some(port)) = (party, port) {
                backends.push(Backend { party, port, state: services::Endpoint::ready_on(node_name(pod)) });
            }
        }
        backends
    }
}

fn zone_of<'a>(world: &'a World, client: &Party) -> Option<&'a str> {
    let addresses = client.identity.as_ref().map_or(&client.addresses[..], |it| &it.pod.node_addresses);
    addresses.iter().flat_map(|address| world.nodes.at(*address)).find_map(|labels| labels.get(Place::ZONE_LABEL))
}

/// Packets go to whoever has the address. `targetRef` counts only for a pod that has none, as in a file.
fn identity_of(world: &World, slice: &EndpointSlice, endpoint: &Endpoint, address: IpAddr) -> Option<Identity> {
    if let Some(pod) = world.holder(address) {
        return world.identity(pod);
    }
    let target = endpoint.target_ref.as_ref()?;
    let pod = world.pod(target.namespace.as_ref().unwrap_or(&slice.meta.namespace), target.name.as_ref()?)?;
    if pod.is_policed() && pod.addresses.is_empty() { world.identity(pod) } else { None }
}
