//! Two nodes that serve Services, with two pods each, and a client outside whose way to Services is the first node.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use serde_json::{Value, json};
use testkit::cluster::retry;
use testkit::daemon::Daemon;
use testkit::{Netns, Protocol};

use super::FLAG;
use super::calls::{Outcome, Servers};
use super::objects::{PORT, RANGES, Service, TARGET_PORT, Way, endpoint};
use crate::agent::hosts::pair::{BOTH, NAMES, Pair, Pod, talk};

/// A pod or a machine. Each has a server at the target port.
pub struct Place {
    pub name: String,
    pub netns: Netns,
    pub addresses: Vec<IpAddr>,
    node: Option<&'static str>,
}

pub struct World {
    pub servers: Servers,
    /// The first node's, and then the second's.
    pub pods: [Place; 4],
    pub nodes: [Place; 2],
    pub outside: Place,
    markers: Cell<u8>,
    pub pair: Pair,
}

impl Place {
    pub fn endpoint(&self) -> Value {
        endpoint(&self.addresses, self.node)
    }

    pub fn answers(&self, family: usize, source: IpAddr) -> Outcome {
        Outcome::Answered((self.addresses[family], TARGET_PORT).into(), source)
    }
}

impl World {
    pub fn up() -> Self {
        let pair = Pair::bare(false);
        let first = pair.join(BOTH.map(|side| pair.host(side).addresses()), FLAG);
        pair.await_path("direct");
        retry("the pods talk", || talk(&first).then_some(()).ok_or_else(String::new));
        let place =
            |Pod { name, netns, addresses }, side: usize| Place { name, netns, addresses, node: Some(NAMES[side]) };
        let ([a, c], [b, d]) = (first, BOTH.map(|side| pair.try_pod(side).unwrap()));
        let pods = [place(a, 0), place(b, 0), place(c, 1), place(d, 1)];
        let machine = |name: &str, node| {
            let host = pair.cluster.host(name);
            // Every refusal is to be told, and no client is to learn a way round the node.
            host.run("sysctl -qw net.ipv4.icmp_ratemask=0 net.ipv6.icmp.ratemask=0");
            host.run("for it in /proc/sys/net/ipv?/conf/*/accept_redirects; do echo 0 >$it; done");
            Place { name: name.into(), netns: host.netns(), addresses: host.addresses(), node }
        };
        let (nodes, outside) = (NAMES.map(|name| machine(name, Some(name))), machine("outside", None));
        let router = pair.cluster.host("router").netns();
        for range in RANGES {
            router.run(&format!("ip route add {range} via {}", nodes[0].addresses[usize::from(range.contains(':'))]));
        }
        let mut servers = Servers::default();
        for place in pods.iter().chain(&nodes).chain([&outside]) {
            place.addresses.iter().for_each(|address| servers.add(&place.netns, (*address, TARGET_PORT).into()));
        }
        Self { servers, pods, nodes, outside, markers: Cell::new(200), pair }
    }

    /// On the first node.
    pub fn start_kube_proxy(&self) -> Daemon {
        self.pair.start_kube_proxy(0, "nftables")
    }

    /// Returns once the first node has all of it.
    pub fn apply<'a>(&self, services: impl IntoIterator<Item = &'a Service>) {
        self.write(services);
        self.settle();
    }

    pub fn write<'a>(&self, services: impl IntoIterator<Item = &'a Service>) {
        let services = Vec::from_iter(services);
        let objects = || services.iter().map(|it| it.object.clone());
        let all = objects().chain(services.iter().flat_map(|it| it.slices()));
        for (flag, items) in [(None, Vec::from_iter(all)), (Some("--subresource=status"), objects().collect())] {
            let args = ["apply", "--server-side", "--force-conflicts", "--filename=-"].into_iter().chain(flag);
            let list = json!({"apiVersion": "v1", "kind": "List", "items": items});
            self.pair.cluster.try_kubectl(args, &list.to_string()).unwrap();
        }
    }

    /// Watches keep their order, so a proxy that has a new Service has all that came before.
    pub fn settle(&self) {
        let marker = Service::new(self.markers.replace(self.markers.get() + 1), [self.pods[1].endpoint()]);
        self.write([&marker]);
        for family in BOTH {
            let wanted = [self.pods[1].answers(family, self.pods[0].addresses[family])];
            self.await_outcomes(&self.pods[0], Protocol::Tcp, marker.cluster_ip(family), &wanted);
        }
    }

    pub fn destination(&self, service: &Service, way: Way, family: usize) -> SocketAddr {
        match way {
            Way::NodePort => (self.nodes[0].addresses[family], service.node_port()).into(),
            _ => (service.addresses(way)[family], PORT).into(),
        }
    }

    #[track_caller]
    pub fn await_outcomes(&self, client: &Place, protocol: Protocol, to: SocketAddr, wanted: &[Outcome]) {
        retry(&format!("{protocol:?} from {} to {to} has the outcomes {wanted:?}", client.name), || {
            let found = self.servers.call(&client.netns, protocol, to);
            if found.iter().eq(BTreeSet::from_iter(wanted)) { Ok(()) } else { Err(format!("{found:?}")) }
        });
    }

    /// In TCP and UDP, and in each family, which `wanted` is given.
    #[track_caller]
    pub fn expect<const N: usize>(
        &self,
        client: &Place,
        service: &Service,
        way: Way,
        wanted: impl Fn(usize) -> [Outcome; N],
    ) {
        for (family, protocol) in BOTH.into_iter().flat_map(|it| [(it, Protocol::Tcp), (it, Protocol::Udp)]) {
            let to = self.destination(service, way, family);
            let found = self.servers.call(&client.netns, protocol, to);
            assert_eq!(found, wanted(family).into(), "{protocol:?} from {} to {to}", client.name);
        }
    }

    /// Restarts the first node's agent, and returns how many things it found to change.
    pub fn restart(&self, flags: &str) -> usize {
        self.pair.start(0, &format!("{FLAG} {flags}"));
        let line = self.pair.with_agent(0, |agent| agent.await_log("serving Services"));
        line.split(' ').find_map(|word| word.strip_prefix("changes=")).expect(&line).parse().unwrap()
    }

    #[track_caller]
    pub fn await_tables(&self, name: &str, is_there: bool) {
        retry(&format!("a table {name} is there: {is_there}"), || {
            let tables = self.pair.host(0).run("nft list tables");
            if tables.contains(name) == is_there { Ok(()) } else { Err(tables) }
        });
    }
}
