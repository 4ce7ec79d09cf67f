//! A double of GCE on the loopback of a host with no way out. Every controller is aimed at it, for tokens too.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use testkit::cluster::{Cluster, retry};
use testkit::daemon::Daemon;
use testkit::{items, text};

use crate::controller::support::{self as controller, api_server, assert_mentions, create, podwire, ranges_of};

const DOUBLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tools/gce-double/gce-double");
pub const FROM_CLUSTER: &str =
    "--cidr-allocator-type IPAMFromCluster --cluster-cidr 10.0.0.0/16 --gce-secondary-range-name pods";

pub struct Rig {
    pub double: Daemon,
    pub cluster: Cluster,
    address: String,
}

impl Rig {
    pub fn up() -> Self {
        Self::with(api_server(), &[])
    }

    /// Its pages are short, so that every list has several.
    pub fn with(cluster: Cluster, flags: &[String]) -> Self {
        let double =
            Daemon::start(&cluster.host("control").netns(), Command::new(DOUBLE).arg("--page-size=2").args(flags));
        Self { address: double.await_log("serving on "), double, cluster }
    }

    pub fn command(&self, kubeconfig: &Path, endpoint: &str, flags: &str) -> Command {
        let common = "controller --leader-elect=false --log-level debug --cloud-provider gce";
        let mut command = podwire(kubeconfig, &format!("{common} --gce-api-endpoint {endpoint}/compute/v1/ {flags}"));
        command.env("GCE_METADATA_HOST", &self.address);
        command
    }

    pub fn start(&self, flags: &str) -> Daemon {
        self.start_with(&self.cluster.kubeconfig(), flags)
    }

    pub fn start_with(&self, kubeconfig: &Path, flags: &str) -> Daemon {
        Daemon::start(
            &self.cluster.host("control").netns(),
            &mut self.command(kubeconfig, &format!("http://{}", self.address), flags),
        )
    }

    /// Changes the double, as its `--help` describes, and returns its state.
    pub fn change(&self, change: Value) -> Value {
        let mut stream = self.cluster.host("control").netns().enter(|| TcpStream::connect(&self.address)).unwrap();
        let (body, mut response) = (change.to_string(), String::new());
        write!(stream, "POST /double HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
        stream.read_to_string(&mut response).unwrap();
        let state: Value = serde_json::from_str(response.split_once("\r\n\r\n").unwrap().1).unwrap();
        assert_eq!(state["violations"], json!([]), "a request or a reply departs from the discovery document");
        state
    }

    pub fn state(&self) -> Value {
        self.change(json!({}))
    }

    /// Each is what it strikes, what it does, and how many times.
    pub fn set_faults(&self, faults: &[(&str, &str, u32)]) {
        self.change(json!({"faults": Vec::from_iter(faults.iter().map(|(on, what, times)| json!({"on": on, "do": what, "times": times})))}));
    }

    pub fn calls(&self, start: &str) -> usize {
        items(&self.state()["calls"]).iter().filter(|call| text(call).starts_with(start)).count()
    }

    /// An alias is a range, and perhaps a space and the name of its secondary range.
    pub fn set_instance(&self, name: &str, aliases: &[&str]) {
        let alias = |text: &&str| match text.split_once(' ') {
            Some((range, source)) => json!({"ipCidrRange": range, "subnetworkRangeName": source}),
            None => json!({"ipCidrRange": text}),
        };
        self.change(json!({"instances": {name: {"aliasIpRanges": Vec::from_iter(aliases.iter().map(alias))}}}));
    }

    pub fn aliases(&self, name: &str) -> Vec<String> {
        let alias = |it: &Value| {
            format!("{} {}", text(&it["ipCidrRange"]), it["subnetworkRangeName"].as_str().unwrap_or_default())
        };
        items(&self.state()["instances"][name]["aliasIpRanges"]).iter().map(|it| alias(it).trim().to_owned()).collect()
    }

    /// An instance, and then its Node.
    pub fn join(&self, name: &str, ranges: &[&str], aliases: &[&str]) {
        self.set_instance(name, aliases);
        self.register(name, ranges, &format!("gce://shop/north-1a/{name}"));
    }

    pub fn register(&self, name: &str, ranges: &[&str], provider_id: &str) {
        let spec = json!({"podCIDR": ranges.first(), "podCIDRs": ranges, "providerID": provider_id});
        let status =
            json!({"conditions": [{"type": "NetworkUnavailable", "status": "True", "reason": "NoRouteCreated"}]});
        create(
            &self.cluster,
            [json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}, "spec": spec, "status": status})],
        );
    }

    /// A Node's ranges, and the status and reason of its `NetworkUnavailable`.
    pub fn node(&self, name: &str) -> (String, String) {
        let node = self.cluster.get(&format!("node {name}"));
        let condition = &node["status"]["conditions"][0];
        (ranges_of(&node).join(","), format!("{} {}", text(&condition["status"]), text(&condition["reason"])))
    }

    /// Waits until a Node's network is available, and returns its ranges.
    #[track_caller]
    pub fn ready(&self, name: &str) -> String {
        retry(&format!("{name} is ready"), || match self.node(name) {
            (ranges, condition) if condition == "False RouteCreated" => Ok(ranges),
            other => Err(format!("{other:?}")),
        })
    }

    /// Waits for a Warning, and checks that the Node has these ranges and is not ready.
    #[track_caller]
    pub fn assert_held_up(&self, name: &str, ranges: &str, reason: &str, words: &[&str]) {
        assert_mentions(&controller::warning(&self.cluster, name, reason), words);
        assert_eq!(self.node(name), (ranges.into(), "True NoRouteCreated".into()));
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.state();
        }
    }
}
