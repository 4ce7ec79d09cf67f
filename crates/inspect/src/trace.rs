//! `podwire trace`: one connection, through the objects that decide it and the nodes that carry it.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use cluster::{Api, Right};
use futures_util::future::join_all;
use policy::{Cluster, Decision, Explanation, Party, Passes, Port, Services, service_name};

use crate::protocol::{Leg, Outcome, Question, Stage, Step, Translation};
use crate::{Agents, Result, printable};

/// Any backend may get the connection, so this many are followed, those that policy denies first.
const MOST_BACKENDS: usize = 8;
/// With more, a node is not told which translations are right.
const MOST_LISTED: usize = 100;

/// The connection, as the user has named it.
pub struct Request<'a> {
    /// `NAMESPACE/POD`, or an address.
    pub from: &'a str,
    /// The same, or `svc/NAMESPACE/NAME`.
    pub to: &'a str,
    /// The port that the client calls.
    pub port: Port,
    /// The name that the client has looked up.
    pub domain: Option<&'a str>,
    /// How long a node may take.
    pub patience: Duration,
}

/// Where the connection may end.
struct Server {
    party: Party,
    port: Port,
    explanation: Explanation,
    /// The step that leads here from a Service.
    choice: Option<Step>,
    translation: Option<Translation>,
}

/// The steps to the server that fares worst.
pub async fn run(api: &Api, request: &Request<'_>) -> Result<Vec<Step>> {
    let agents = Agents::find(api, None, rights("list")).await?;
    let (cluster, services) = tokio::try_join!(agent::cluster_of(api, None), agent::services_of(api))?;
    let (client, servers) = match find_ends(&cluster, &services, request) {
        Ok(ends) => ends,
        Err(step) => return Ok(vec![made_printable(step)]),
    };
    let ways = join_all(servers.into_iter().map(|it| follow(&agents, &cluster, &client, it, request.patience))).await;
    let worst = ways.into_iter().min_by_key(|steps| outcome(steps)).unwrap_or_default();
    Ok(worst.into_iter().map(made_printable).collect())
}

/// How a connection with these steps fares.
pub fn outcome(steps: &[Step]) -> Outcome {
    steps.iter().map(|step| step.outcome).min().unwrap_or(Outcome::Unknown)
}

/// What it takes to judge connections.
pub(crate) fn rights(verb: &'static str) -> Vec<Right> {
    let resources = ["namespaces", "pods", "services", "networkpolicies.networking.k8s.io"];
    let only_listed = ["nodes", "endpointslices.discovery.k8s.io"].into_iter().filter(|_| verb == "list");
    resources.into_iter().chain(only_listed).map(|resource| Right::everywhere(verb, resource)).collect()
}

/// The error is the only step that there is.
fn find_ends(cluster: &Cluster, services: &Services, request: &Request<'_>) -> Result<(Party, Vec<Server>), Step> {
    let unknown = |cause: policy::NoAnswer| Step::new(Stage::LookUp, Outcome::Unknown, cause.to_string());
    let (world, port) = (&cluster.world, request.port);
    if service_name(request.from).is_some() {
        return Err(Step::new(Stage::LookUp, Outcome::Unknown, "a Service cannot be the client; name one of its pods"));
    }
    let client = world.party(request.from).map_err(unknown)?;
    let Some(frontend) = services.find(world, request.to, port).map_err(unknown)? else {
        let mut party = world.party(request.to).map_err(unknown)?;
        if let Some(name) = request.domain {
            party = party.looked_up_as(name).map_err(unknown)?;
        }
        let explanation = cluster.explain(&client, &party, port).map_err(unknown)?;
        return Ok((client, vec![Server { party, port, explanation, choice: None, translation: None }]));
    };
    if let Some(cause) = frontend.dead_end(world, &client) {
        return Err(Step::new(Stage::Service, Outcome::Fail, cause.to_string()));
    }
    let backends = cluster.explain_service(&client, &frontend).map_err(unknown)?.backends;
    let at = |it: &policy::BackendExplanation| Some(SocketAddr::new(*it.party.addresses().first()?, it.port.number));
    let (count, listed) = (backends.len(), Vec::from_iter(backends.iter().filter_map(at)));
    let others = match count {
        1 => String::new(),
        ..=MOST_BACKENDS => format!(", which fares worst of its {count} backends"),
        _ => format!(", which fares worst of the {MOST_BACKENDS} that were followed among its {count} backends"),
    };
    let server = |backend: policy::BackendExplanation| {
        let called =
            at(&backend).and_then(|it| frontend.address_for(it.ip())).map(|it| SocketAddr::new(it, port.number));
        let backends = if count <= MOST_LISTED { listed.clone() } else { Vec::new() };
        let detail = format!("{frontend} leads to {} on {}{others}", backend.party, backend.port);
        Server {
            party: backend.party,
            port: backend.port,
            explanation: backend.explanation,
            choice: Some(Step::new(Stage::Service, Outcome::Pass, detail)),
            translation: called.map(|called| Translation { called, backends }),
        }
    };
    Ok((client, backends.into_iter().take(MOST_BACKENDS).map(server).collect()))
}

async fn follow(agents: &Agents, cluster: &Cluster, client: &Party, server: Server, patience: Duration) -> Vec<Step> {
    let [first, last] = [client, &server.party].map(|party| cluster.world.node_of(party));
    let on = |node: Option<&str>, step: Step| Step { node: node.map(String::from), ..step };
    let mut near = Vec::from_iter(server.choice.clone().map(|step| on(first, step)));
    near.push(on(first, judged(Stage::EgressPolicy, &server.explanation.egress)));
    let mut far = vec![on(last, judged(Stage::IngressPolicy, &server.explanation.ingress))];

    // No packet is sent for a connection that policy drops.
    if server.explanation.passes != Passes::No {
        match (addresses(client, &server.party), first.or(last)) {
            (Some((from, to)), Some(_)) => {
                let (at, protocol) = (SocketAddr::new(to, server.port.number), server.port.protocol.into());
                let is_alone = first == last || last.is_none();
                let service = server.translation.clone();
                let leg = Leg { client: from, server: at, protocol, service, is_first: true, is_last: is_alone };
                let far_leg = Leg { service: None, is_first: false, is_last: true, ..leg.clone() };
                let (near_steps, far_steps) = tokio::join!(
                    ask(agents, first, leg, patience),
                    ask(agents, last.filter(|_| !is_alone), far_leg, patience)
                );
                near.extend(near_steps);
                far.extend(far_steps);
            }
            (None, _) => near.push(Step::new(Stage::LookUp, Outcome::Fail, "one of the pods has no address yet")),
            (_, None) => near.push(Step::new(Stage::LookUp, Outcome::Unknown, "neither end is a pod or a node")),
        }
    }
    near.sort_by_key(|step| step.stage);
    near.append(&mut far);
    // The server's node has its own route and firewall, which come before its policy.
    near.sort_by_key(|step| step.stage.max(Stage::Agent));
    near
}

/// In the first of the server's families that the client has, as policy was judged.
fn addresses(client: &Party, server: &Party) -> Option<(IpAddr, IpAddr)> {
    let source_for = |to: &IpAddr| client.addresses().iter().find(|from| from.is_ipv4() == to.is_ipv4());
    server.addresses().iter().find_map(|to| Some((*source_for(to)?, *to)))
}

fn judged(stage: Stage, decision: &Decision) -> Step {
    let verdict = if decision.is_allowed { "allowed" } else { "denied" };
    let reason = decision.to_string().replace("\n- ", ": ").replace('\n', "; ");
    let exemption = decision.exemption.map(|it| format!("; the packets pass all the same, because {it}"));
    let outcome = match decision.passes {
        Passes::Yes => Outcome::Pass,
        Passes::Unknown => Outcome::Unknown,
        Passes::No => Outcome::Fail,
    };
    Step::new(stage, outcome, format!("{verdict}: {reason}{}", exemption.unwrap_or_default()))
}

async fn ask(agents: &Agents, node: Option<&str>, leg: Leg, patience: Duration) -> Vec<Step> {
    let Some(node) = node else { return Vec::new() };
    let steps = agents.ask(node, &Question::Trace(leg), patience).await.unwrap_or_else(|silence| {
        let detail = format!("this node's routes, firewall and pods were not seen, since {silence}");
        vec![Step::new(Stage::Agent, Outcome::Unknown, detail).cured_by(silence.cure())]
    });
    steps.into_iter().map(|step: Step| Step { node: Some(node.into()), ..step }).collect()
}

fn made_printable(step: Step) -> Step {
    Step { detail: printable(&step.detail), cure: step.cure.as_deref().map(printable), ..step }
}
