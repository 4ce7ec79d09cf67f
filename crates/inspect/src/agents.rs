//! The one way to the agents: a command in their pods, through the API server and under the caller's rights.

use std::collections::BTreeMap;
use std::time::Duration;

use cluster::{Api, Collection, Execution, Meta, Output, Right};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::protocol::{Question, VERSION};
use crate::{Error, Result, printable};

const BINDING: &str = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/podwire";
const USUAL_NAMESPACE: &str = "kube-system";
const SELECTOR: &str = "app.kubernetes.io/name=podwire,app.kubernetes.io/component=agent";
const CONTAINER: &str = "agent";
/// Far above the status of a node with 5,000 peers.
const LONGEST_ANSWER: usize = 32 << 20;

/// The agents of a cluster's Linux nodes.
pub struct Agents {
    api: Api,
    /// That of their pods.
    pub namespace: String,
    pods: BTreeMap<String, AgentPod>,
}

/// An agent's pod.
#[derive(Deserialize)]
pub struct AgentPod {
    metadata: Meta,
    spec: Spec,
    #[serde(default)]
    status: Status,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    #[serde(default)]
    node_name: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    phase: String,
    container_statuses: Vec<Value>,
}

/// Why a node gives no answer.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Silence {
    /// Its agent does not run, for this reason.
    #[error("no agent runs there: {0}")]
    NoAgent(String),
    /// Its agent does not know the question.
    #[error("its agent is of another release, and does not know this question")]
    OtherRelease,
    /// The command could not be started, or has failed.
    #[error("its agent does not answer: {0}")]
    NoAnswer(String),
}

/// A command that has ended.
pub struct Finished {
    /// Its exit status.
    pub status: u8,
    /// Its standard output.
    pub output: Vec<u8>,
    /// Its standard error.
    pub errors: String,
}

/// Anyone can label a pod, so only those count that are in the namespace to which the agents' rights are bound.
pub async fn namespace_of_agents(api: &Api) -> cluster::Result<String> {
    match api.get::<Value>(BINDING).await {
        Ok(binding) => Ok(binding["subjects"][0]["namespace"].as_str().unwrap_or(USUAL_NAMESPACE).into()),
        Err(error) if error.is_not_found() || error.is_forbidden() => Ok(USUAL_NAMESPACE.into()),
        Err(error) => Err(error),
    }
}

impl AgentPod {
    /// Its name.
    pub fn name(&self) -> &str {
        &self.metadata.name
    }

    /// Why it does not run, if it does not.
    pub fn obstacle(&self) -> Option<String> {
        let container = self.status.container_statuses.iter().find(|it| it["name"] == CONTAINER);
        let state = container.map_or(&Value::Null, |it| &it["state"]);
        let reason = state["waiting"]["reason"].as_str().or(state["terminated"]["reason"].as_str());
        state["running"].is_null().then(|| printable(&format!("its pod is {}", reason.unwrap_or(&self.status.phase))))
    }
}

impl Agents {
    /// Finds the agent of one node, or of all. It fails unless the caller may ask them, and has these rights too.
    pub async fn find(api: &Api, node: Option<&str>, mut rights: Vec<Right>) -> Result<Self> {
        let namespace = namespace_of_agents(api).await?;
        let own = [("list", "pods"), ("get", "pods/exec"), ("create", "pods/exec")];
        rights.extend(own.map(|(verb, resource)| Right { verb, resource, namespace: Some(namespace.clone()) }));
        let missing = Vec::from_iter(api.missing(rights).await?.iter().map(Right::to_string));
        if !missing.is_empty() {
            return Err(Error::Fault(format!(
                "you lack these rights: {}; the roles in podwire's deploy/inspector-role.yaml have them",
                missing.join(", ")
            )));
        }
        let pods = Collection::new(api, "/api/v1/pods").in_namespace(&namespace).with_labels(SELECTOR.into());
        let pods = pods.select(node.map(|name| format!("spec.nodeName={name}")).unwrap_or_default());
        let mut pods: Vec<AgentPod> = pods.list().await?;
        // Of an old pod and a new one, that which runs comes last, and stays.
        pods.sort_by_key(|pod| (pod.obstacle().is_none(), pod.metadata.deletion_timestamp.is_none()));
        let pods = pods.into_iter().map(|pod| (pod.spec.node_name.clone(), pod)).collect();
        Ok(Self { api: api.clone(), namespace, pods })
    }

    /// A node's agent, if it runs.
    pub fn on(&self, node: &str) -> Result<&AgentPod, Silence> {
        let pod = self.pods.get(node);
        let pod = pod.ok_or_else(|| Silence::NoAgent(format!("it has no pod of {}/podwire", self.namespace)))?;
        pod.obstacle().map_or(Ok(pod), |obstacle| Err(Silence::NoAgent(obstacle)))
    }

    /// Starts `podwire` on a node.
    pub async fn start(&self, node: &str, arguments: &[&str]) -> Result<Execution, Silence> {
        let command = [&["podwire"], arguments].concat();
        Ok(self.api.exec(&self.namespace, self.on(node)?.name(), CONTAINER, &command).await?)
    }

    /// Runs it to its end.
    pub async fn run(&self, node: &str, arguments: &[&str], patience: Duration) -> Result<Finished, Silence> {
        let run = async {
            let (mut execution, mut output) = (self.start(node, arguments).await?, Vec::new());
            while output.len() < LONGEST_ANSWER {
                match execution.next().await? {
                    Output::Data(bytes) => output.extend(bytes),
                    Output::Exit(status) => return Ok(Finished { status, output, errors: execution.take_errors() }),
                }
            }
            Err(Silence::NoAnswer("its answer has no end".into()))
        };
        timeout(patience, run).await.map_err(|_| Silence::late(patience))?
    }

    pub(crate) async fn ask<T: DeserializeOwned>(
        &self,
        node: &str,
        question: &Question,
        patience: Duration,
    ) -> Result<T, Silence> {
        let finished = self.run(node, &["answer", VERSION, &json!(question).to_string()], patience).await?;
        serde_json::from_slice(&finished.output).map_err(|_| Silence::of_exit(finished.status, &finished.errors))
    }
}

impl Silence {
    pub(crate) fn late(patience: Duration) -> Self {
        Self::NoAnswer(format!("nothing came within {patience:?}"))
    }

    /// The status 2 is for wrong usage.
    pub(crate) fn of_exit(status: u8, errors: &str) -> Self {
        match status {
            2 => Self::OtherRelease,
            _ => Self::NoAnswer(printable(&format!("it ended with status {status} ({errors})"))),
        }
    }

    /// What to do about it.
    pub fn cure(&self) -> &'static str {
        match self {
            Self::NoAgent(_) => {
                "see `kubectl describe` of the node's podwire pod, or of the DaemonSet if there is none"
            }
            Self::OtherRelease => "upgrade podwire on the node, or use the command of the node's release",
            Self::NoAnswer(_) => "see whether the node runs, and whether `kubectl exec` works for its pods",
        }
    }
}

impl From<cluster::Error> for Silence {
    fn from(error: cluster::Error) -> Self {
        Self::NoAnswer(printable(&error.to_string()))
    }
}
