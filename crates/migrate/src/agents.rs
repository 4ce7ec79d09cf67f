//! podwire's DaemonSet: installing it, giving it flags, and asking its pods.

use std::time::Duration;

use cluster::{Api, Patch};
use deploy::objects;
use inspect::{Agents, Finding, namespace_of_agents};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::pod::Pod;
use crate::{Error, Result, items, text};

const DOCTOR_PATIENCE: Duration = Duration::from_secs(60);
const SELECTOR: &str = "app.kubernetes.io/name=podwire,app.kubernetes.io/component=agent";
const CONTAINER: &str = "agent";

async fn daemon_set(api: &Api, name: &str) -> Result<String> {
    Ok(format!("/apis/apps/v1/namespaces/{}/daemonsets/{name}", namespace_of_agents(api).await?))
}

/// The arguments of the agents of a DaemonSet, if it exists.
pub async fn arguments(api: &Api, name: &str) -> Result<Option<Vec<String>>> {
    match api.get::<Value>(&daemon_set(api, name).await?).await {
        Err(error) if error.is_not_found() => Ok(None),
        found => Ok(Some(arguments_in(&found?["spec"]["template"]["spec"]))),
    }
}

fn arguments_in(pod_spec: &Value) -> Vec<String> {
    let agent = items(&pod_spec["containers"]).iter().filter(|container| container["name"] == CONTAINER);
    agent.flat_map(|container| items(&container["args"])).map(|word| text(word).into()).collect()
}

pub async fn set_arguments(api: &Api, arguments: &[String]) -> Result<()> {
    let patch = json!({"spec": {"template": {"spec": {"containers": [{"name": CONTAINER, "args": arguments}]}}}});
    Ok(api.patch(&daemon_set(api, "podwire").await?, &Patch::Strategic(patch)).await?)
}

/// Applies the output of `podwire manifest`.
pub async fn install(api: &Api, manifest: &str) -> Result<()> {
    objects::apply(api, &objects::parse(manifest)?).await
}

/// The agent's pod on a node, once it runs with the DaemonSet's arguments. Otherwise says why not.
pub async fn running_on(api: &Api, node: &str) -> Result<Pod> {
    let namespace = namespace_of_agents(api).await?;
    let Some(pod) = Pod::on_node(api, node, &namespace, SELECTOR).await?.pop() else {
        return Err(Error::Fault(format!("it has no pod of the DaemonSet {namespace}/podwire")));
    };
    if !pod.is_running() {
        let cure = "see `kubectl describe`, and whether the node has podwire's image";
        return Err(Error::Fault(format!("pod {} does not run ({}); {cure}", pod.full_name(), pod.obstacle())));
    }
    if Some(arguments_in(&pod.0["spec"])) != arguments(api, "podwire").await? {
        return Err(Error::Fault(format!("pod {} has other flags than its DaemonSet; delete it", pod.full_name())));
    }
    Ok(pod)
}

/// Runs `podwire doctor` on a node, which sends real packets to other nodes' ranges.
pub async fn examine(api: &Api, node: &str, cluster_ranges: &[&str]) -> Result<Vec<Finding>> {
    #[derive(Deserialize)]
    struct Report {
        findings: Vec<Finding>,
    }
    let (pod, ranges) = (running_on(api, node).await?, format!("--cluster-cidr={}", cluster_ranges.join(",")));
    let failure = |cause: &str| Error::Fault(format!("`podwire doctor` fails in pod {}: {cause}", pod.full_name()));
    let agents = Agents::find(api, Some(node), Vec::new()).await.map_err(|error| failure(&error.to_string()))?;
    let finished = agents.run(node, &["doctor", "--output=json", "--peers=16", &ranges], DOCTOR_PATIENCE).await;
    let finished = finished.map_err(|silence| failure(&silence.to_string()))?;
    Ok(serde_json::from_slice::<Report>(&finished.output).map_err(|_| failure(&finished.errors))?.findings)
}
