//! Pods and hosts that serve `www/` over HTTP, and requests that show who answered and whom they saw.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use testkit::cluster::{self, Cluster, Host};

/// The port of every server.
pub const PORT: u16 = 80;
const WWW: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/www");

/// Loads the image that [`pod`] uses, and starts a server on the host `outside`.
pub fn prepare(cluster: &Cluster) {
    let busybox = cluster::busybox_dir().display().to_string();
    cluster.image("web", [&busybox, &format!("{WWW}:/www")]);
    cluster.host("outside").run(&format!("{busybox}/bin/httpd -p {PORT} -h '{WWW}'"));
}

/// The manifest of a server pod, labelled `app=NAME`.
pub fn pod(name: &str, node: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": {"app": name}},
        "spec": {
            "nodeName": node,
            // Not zero: the object would then vanish before the kubelet has torn the sandbox down.
            "terminationGracePeriodSeconds": 1,
            "containers": [{
                "name": "web",
                "image": "web:local",
                "command": ["httpd", "-f", "-p", PORT.to_string(), "-h", "/www"],
                // The kubelet connects from the node, so a Ready pod is one that its node can reach.
                "readinessProbe": {"tcpSocket": {"port": PORT}, "periodSeconds": 1},
            }],
        },
    })
}

/// The manifest of a Service in front of the pod of the same name, in every family that the cluster has.
pub fn service(name: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": name},
        "spec": {"selector": {"app": name}, "ports": [{"port": PORT}], "ipFamilyPolicy": "PreferDualStack"},
    })
}

/// Waits until a pod is Ready, and returns its addresses.
pub fn ready(cluster: &Cluster, pod: &str) -> Vec<IpAddr> {
    cluster.kubectl(&format!("wait pod/{pod} --for condition=Ready --timeout 90s"));
    addresses(cluster, &format!("pod/{pod}"), ".status.podIPs[*].ip")
}

/// The addresses at a JSON path of an object, IPv4 first.
pub fn addresses(cluster: &Cluster, object: &str, path: &str) -> Vec<IpAddr> {
    let list = cluster.kubectl(&format!("get {object} --output jsonpath={{{path}}}"));
    let mut addresses: Vec<_> = list.split(' ').map(|address| address.parse().expect("an address")).collect();
    addresses.sort();
    addresses
}

/// A server's account of a request.
#[derive(Debug)]
pub struct Answer {
    /// The name of the pod or host that answered.
    pub server: String,
    /// The source address that it saw.
    pub client: IpAddr,
}

/// Where a request starts.
pub enum Client<'a> {
    Pod(&'a Cluster, &'a str),
    Host(Host<'a>),
}

impl Client<'_> {
    fn run(&self, script: &str) -> Result<String, String> {
        match self {
            Self::Pod(cluster, pod) => cluster.exec(pod, script),
            Self::Host(host) => host.try_run(&format!("PATH={}/bin; {script}", cluster::busybox_dir().display())),
        }
    }

    /// Makes one request.
    pub fn try_ask(&self, address: IpAddr, port: u16) -> Result<Answer, String> {
        let to = SocketAddr::new(address, port);
        let text = self.run(&format!("timeout 10 wget -qO- -Y off http://{to}/cgi-bin/who"))?;
        let (server, client) = text.split_once(' ').expect("a name and an address");
        let client: IpAddr = client.trim_matches(['[', ']']).parse().expect("an address");
        Ok(Answer { server: server.to_owned(), client: client.to_canonical() })
    }

    /// Makes one request, which must be answered.
    #[track_caller]
    pub fn ask(&self, address: IpAddr, port: u16) -> Answer {
        self.try_ask(address, port).expect("an answer")
    }

    /// Downloads at full speed for a moment. Returns the bytes received, and a time that the transfer did not exceed.
    pub fn download(&self, address: IpAddr) -> (u64, Duration) {
        let (from, start) = (SocketAddr::new(address, PORT), Instant::now());
        let count = self.run(&format!("timeout 2 wget -qO- -Y off http://{from}/cgi-bin/zeros | wc -c"));
        (count.expect("a download").trim().parse().expect("a count"), start.elapsed())
    }
}
