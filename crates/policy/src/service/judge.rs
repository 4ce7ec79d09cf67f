//! Judging a connection to a Service, backend by backend.

use std::collections::BTreeSet;
use std::net::IpAddr;

use serde::Serialize;

use super::Frontend;
use super::backends::Backend;
use super::objects::TrafficPolicy;
use crate::{Cluster, Explanation, NoAnswer, Party, Port, Reason};

/// The fate of a connection to a Service.
#[derive(Clone, Debug, Serialize)]
pub struct ServiceExplanation {
    /// The Service, as `NAMESPACE/NAME`.
    pub service: String,
    /// Whether clients call its backends themselves, on the port that they choose.
    #[serde(rename = "headless")]
    pub is_headless: bool,
    /// That of the backend that fares worst, since any of them may get the connection.
    #[serde(flatten)]
    pub worst: Explanation,
    /// Whether some backends are allowed and others denied.
    #[serde(rename = "mixed")]
    pub is_mixed: bool,
    /// Each that the client may get, the worst first.
    pub backends: Vec<BackendExplanation>,
}

/// The fate of the connections that one backend gets.
#[derive(Clone, Debug, Serialize)]
pub struct BackendExplanation {
    /// The pod, or the address.
    pub to: String,
    /// The same, to judge or to call.
    #[serde(skip)]
    pub party: Party,
    /// Its own port.
    #[serde(serialize_with = "as_text")]
    pub port: Port,
    /// Whether it is used only because none is ready.
    #[serde(rename = "terminating")]
    pub is_terminating: bool,
    /// The node's address that the backend sees in place of the client's.
    #[serde(rename = "masqueradedAs", skip_serializing_if = "Option::is_none")]
    pub masqueraded_as: Option<IpAddr>,
    /// The verdict.
    #[serde(flatten)]
    pub explanation: Explanation,
}

fn as_text<S: serde::Serializer>(port: &Port, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(port)
}

impl Cluster {
    /// Judges a new connection to a Service.
    pub fn explain_service(&self, client: &Party, frontend: &Frontend<'_>) -> Result<ServiceExplanation, NoAnswer> {
        let is_masqueraded = self.is_masqueraded(client, frontend);
        let mut backends = Vec::new();
        for mut backend in frontend.backends(&self.world, client)? {
            backend.party.is_backend = !frontend.service.is_headless();
            let mut judged = BackendExplanation {
                to: backend.party.to_string(),
                party: backend.party.clone(),
                port: backend.port,
                is_terminating: !backend.state.is_ready,
                masqueraded_as: None,
                explanation: self.explain(client, &backend.party, backend.port)?,
            };
            if is_masqueraded {
                self.masquerade(client, frontend, &backend, &mut judged)?;
            }
            backends.push(judged);
        }
        backends.sort_by_key(|it| (it.explanation.is_allowed, it.explanation.passes));
        let worst = backends[0].explanation.clone();
        Ok(ServiceExplanation {
            service: frontend.service.meta.to_string(),
            is_headless: frontend.service.is_headless(),
            is_mixed: backends.iter().any(|it| it.explanation.is_allowed != worst.is_allowed),
            worst,
            backends,
        })
    }

    /// Whether kube-proxy gives the connection the address of the node that translates it, which is not the client's.
    fn is_masqueraded(&self, client: &Party, frontend: &Frontend<'_>) -> bool {
        let is_node = client.identity.is_none()
            && client.addresses.first().is_none_or(|address| self.world.pod_on_node_at(*address).is_some());
        if is_node || frontend.service.is_headless() {
            return false;
        }
        if frontend.is_external() {
            return frontend.service.spec.external_traffic_policy != Some(TrafficPolicy::Local);
        }
        client.identity.is_none() && !client.addresses.iter().any(|address| self.world.space.contains(*address))
    }

    /// Judges the ingress again as a backend on another node sees it. On the same node, policy comes before masquerade.
    fn masquerade(
        &self,
        client: &Party,
        frontend: &Frontend<'_>,
        backend: &Backend,
        judged: &mut BackendExplanation,
    ) -> Result<(), NoAnswer> {
        let Some(server) = &backend.party.identity else { return Ok(()) };
        if judged.explanation.ingress.reason == Reason::Flat || client.identity.as_ref() == Some(server) {
            return Ok(());
        }
        let wanted = backend.party.addresses.first().copied().or(frontend.address);
        let in_family = |address: &IpAddr| wanted.is_none_or(|wanted| wanted.is_ipv4() == address.is_ipv4());
        let ingress_from = |source: &Party| self.explain(source, &backend.party, backend.port).map(|it| it.ingress);
        let servers_node = &server.pod.node_addresses;

        let clients_node =
            client.identity.as_ref().and_then(|it| it.pod.node_addresses.iter().copied().find(in_family));
        if let Some(address) = clients_node
            && !servers_node.is_empty()
        {
            if !servers_node.contains(&address) {
                let egress = judged.explanation.egress.clone();
                judged.explanation = Explanation::new(egress, ingress_from(&Party::at(address, None))?);
                judged.masqueraded_as = Some(address);
            }
            return Ok(());
        }

        // Any node may be the one, so there is an answer only if it makes no difference.
        if !judged.explanation.egress.is_allowed {
            return Ok(());
        }
        let nodes = self.world.pods().flat_map(|pod| pod.node_addresses.iter().copied());
        let others = BTreeSet::from_iter(nodes.filter(|address| in_family(address) && !servers_node.contains(address)));
        let mut sources = Vec::from_iter(others.into_iter().map(|address| Party::at(address, None)));
        if sources.is_empty() {
            sources.push(Party::unknown_node());
        }
        for source in &sources {
            if ingress_from(source)?.is_allowed != judged.explanation.ingress.is_allowed {
                return Err(NoAnswer(format!(
                    "the verdict depends on the node that takes the connection to {frontend}, since {} sees {client} on \
                     its own node and that node's address from any other; name that pod, with each of those as the client",
                    backend.party
                )));
            }
        }
        Ok(())
    }
}
