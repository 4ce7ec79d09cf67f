//! `podwire pod`.

use anyhow::Result;
use clap::{Args, Subcommand};
use lab::{Layer, PublishedPort};
use runtime::cni::ContainerId;
use runtime::pod::PodStatus;

use super::network_flags::NetworkFlags;
use crate::commands::WrongUsage;
use crate::output;

/// Set up, tear down or ask about one pod, as a kubelet's network plugin does
#[derive(Debug, Args)]
pub struct Pod {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(Debug, Subcommand)]
enum Verb {
    /// Give a pod its network, and print its addresses
    #[command(mut_arg("netns", |netns| netns.required(true)))]
    Setup {
        /// Lead a port of the host to a port of the pod; may be repeated
        #[arg(long, short, value_name = "HOST:POD[/udp]")]
        publish: Vec<PublishedPort>,

        /// One of the pod's annotations, such as kubernetes.io/egress-bandwidth=10M; may be repeated
        #[arg(long, value_name = "KEY=VALUE", value_parser = pair)]
        annotation: Vec<(String, String)>,

        #[command(flatten)]
        sandbox: Sandbox,
    },
    /// Undo a set-up; it can be repeated, and works after the namespace has gone
    Teardown(Sandbox),
    /// Print a pod's addresses as {"ip": ..., "ips": [...]}
    #[command(mut_arg("netns", |netns| netns.required(true)))]
    Status(Sandbox),
}

#[derive(Debug, Args)]
struct Sandbox {
    /// The pod's Kubernetes namespace
    namespace: String,

    /// The pod's name
    name: String,

    /// The id of its sandbox container
    #[arg(long)]
    id: ContainerId,

    /// Its network namespace, such as /run/netns/web
    #[arg(long, value_name = "PATH")]
    netns: Option<String>,

    #[command(flatten)]
    network: NetworkFlags,
}

impl Pod {
    pub fn execute(self) -> Result<()> {
        match self.verb {
            Verb::Setup { publish, annotation, sandbox } => {
                let (layer, mut pod) = sandbox.open(&publish)?;
                pod.annotations.extend(annotation);
                let result = layer.set_up_pod(&pod)?;
                output::pod_status(&PodStatus { ips: result.ips.iter().map(|ip| ip.address.addr()).collect() })
            }
            Verb::Teardown(sandbox) => sandbox.open(&[]).and_then(|(layer, pod)| Ok(layer.tear_down_pod(&pod)?)),
            Verb::Status(sandbox) => {
                sandbox.open(&[]).and_then(|(layer, pod)| output::pod_status(&layer.pod_status(&pod)?))
            }
        }
    }
}

impl Sandbox {
    fn open(self, ports: &[PublishedPort]) -> Result<(Layer, runtime::pod::Pod)> {
        match Layer::start(&self.network.into(), &self.netns.unwrap_or_default(), ports, output::complain) {
            Err(error @ lab::Error::Usage(_)) => Err(WrongUsage::from_error(error).into()),
            layer => Ok((layer?, runtime::pod::Pod::new(self.namespace, self.name, self.id))),
        }
    }
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or("write KEY=VALUE")
}
