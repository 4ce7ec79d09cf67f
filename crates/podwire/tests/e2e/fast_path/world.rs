//! Two nodes. The first has the client and a server, and the second another server. Each server has a Service.

use std::net::SocketAddr;

use serde_json::Value;
use testkit::cluster::retry;
use testkit::{Netns, text};

use crate::agent::hosts::pair::{BOTH, NAMES, Pair, Pod};
use crate::services::objects::{Service, TARGET_PORT, endpoint};

pub struct World {
    pub client: Pod,
    /// By node.
    pub servers: [Pod; 2],
    pub nodes: [Netns; 2],
    pub pair: Pair,
}

impl World {
    pub fn up(flags: &str) -> Self {
        let pair = Pair::bare(false);
        let servers = pair.join(BOTH.map(|side| pair.host(side).addresses()), flags);
        let (client, nodes) = (pair.try_pod(0).unwrap(), BOTH.map(|side| pair.host(side).netns()));
        for side in BOTH {
            let service = Service::new(side as u8 + 1, [endpoint(&servers[side].addresses, Some(NAMES[side]))]);
            [service.object.clone()].iter().chain(&service.slices()).for_each(|object| pair.create(object));
        }
        Self { client, servers, nodes, pair }
    }

    /// Starts both agents anew, and waits until they have done all that there is to do.
    pub fn restart(&self, flags: &str) {
        BOTH.into_iter().for_each(|side| self.pair.start(side, flags));
        BOTH.into_iter().for_each(|side| _ = self.pair.with_agent(side, |agent| agent.await_log("ready for pods")));
        let links = if flags.contains("--backend=direct") { [3, 2] } else { [4, 3] };
        for side in BOTH {
            let wanted = if flags.contains("--fast-path=off") { 0 } else { links[side] };
            self.await_status(side, |status| status["links"] == wanted);
        }
    }

    pub fn address(&self, side: usize, family: usize) -> SocketAddr {
        (self.servers[side].addresses[family], TARGET_PORT).into()
    }

    pub fn service(&self, side: usize, family: usize) -> SocketAddr {
        Service::new(side as u8 + 1, []).cluster_ip(family)
    }

    pub fn link_of(&self, side: usize, pod: &Pod) -> String {
        text(&self.nodes[side].json(&format!("ip -j route get {}", pod.addresses[0]))[0]["dev"]).into()
    }

    #[track_caller]
    pub fn await_status(&self, side: usize, is_right: impl Fn(&Value) -> bool) -> Value {
        retry("the fast path's status is right", || {
            let status = self.pair.report(side, "status")["fastPath"].take();
            if is_right(&status) { Ok(status) } else { Err(status.to_string()) }
        })
    }

    /// The seconds that the first node's entry for a connection has left, if it has one.
    pub fn seconds_left(&self, client: SocketAddr) -> Option<u64> {
        let family = if client.is_ipv4() { "ipv4" } else { "ipv6" };
        let entry = self.nodes[0].run(&format!("conntrack -L -f {family} -p tcp --sport {}", client.port()));
        entry.split_whitespace().nth(2).map(|seconds| seconds.parse().unwrap())
    }
}
