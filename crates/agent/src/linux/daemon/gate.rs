//! Keeping off a node on which another pod network is at work.

use std::path::PathBuf;
use std::time::Duration;

use cluster::{Api, Meta, backoff};
use kernel::{Netfilter, Rtnl};
use serde::Deserialize;
use tokio::sync::mpsc;
use tokio::time::sleep;
use tracing::{info, warn};

use crate::node::{NODES, Versioned};
use crate::system::host::foreign;
use crate::{Error, Node, Result};

const RECHECK: Duration = Duration::from_secs(2);

/// The Node as the gate last read it, and why we must keep off it.
pub struct Refusal {
    pub own: Option<Node>,
    pub error: Error,
}

pub struct Gate {
    pub api: Api,
    pub node_name: String,
    pub conf: PathBuf,
    pub clears_leftovers: bool,
}

#[derive(Deserialize)]
struct Pods {
    items: Vec<Pod>,
}

#[derive(Deserialize)]
struct Pod {
    metadata: Meta,
    spec: Spec,
}

#[derive(Deserialize)]
struct Spec {
    #[serde(default, rename = "hostNetwork")]
    host_network: bool,
}

impl Gate {
    /// Yields a refusal for as long as there is cause, and ends when the node is ours to set up.
    pub fn watch(self) -> mpsc::Receiver<Refusal> {
        let (refusals, receiver) = mpsc::channel(1);
        tokio::spawn(async move {
            for failures in 1.. {
                match self.look().await {
                    Ok(None) => return,
                    Ok(Some(refusal)) => match refusals.send(refusal).await {
                        Ok(()) => sleep(RECHECK).await,
                        Err(_) => return,
                    },
                    Err(error) => {
                        warn!(%error, "cannot read this node and its pods; trying again");
                        sleep(backoff(failures)).await;
                    }
                }
            }
        });
        receiver
    }

    async fn look(&self) -> cluster::Result<Option<Refusal>> {
        let own = match self.api.get::<Versioned>(&format!("{NODES}/{}", self.node_name)).await {
            Err(error) if error.is_not_found() => None,
            outcome => Some(outcome?.node),
        };
        // Version 0 lets the server answer from its index of pods by node.
        let selector = format!("spec.nodeName={},status.phase!=Succeeded,status.phase!=Failed", self.node_name);
        let query = form_urlencoded::Serializer::new(String::new())
            .extend_pairs([("fieldSelector", selector.as_str()), ("resourceVersion", "0")])
            .finish();
        let pods = self.api.get::<Pods>(&format!("/api/v1/pods?{query}")).await?;
        Ok(self.judge(own.as_ref(), &pods.items).err().map(|error| Refusal { own, error }))
    }

    fn judge(&self, own: Option<&Node>, pods: &[Pod]) -> Result<()> {
        // Anyone can give a pod such a label, but only a trusted user can put it on the host's network.
        let pods = pods.iter().filter(|pod| pod.spec.host_network).map(|pod| &pod.metadata);
        foreign::refuse_daemons(pods.map(|it| (format!("{}/{}", it.namespace, it.name), &it.labels)))?;
        let rtnl = Rtnl::open()?;
        if self.clears_leftovers {
            let ranges = own.map(|own| own.ranges.as_slice()).unwrap_or_default();
            foreign::clear(&rtnl, &Netfilter::open()?, &self.conf, ranges)?.iter().for_each(|done| info!("{done}"));
        }
        foreign::refuse_installed(&rtnl, &self.conf)
    }
}
