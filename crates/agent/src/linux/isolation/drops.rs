//! What policy has denied on this node. The kernel keeps the notes itself, so no packet is copied to anyone.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::Instant;

use kernel::nft::Value;
use kernel::{Netfilter, Protocol};
use policy::Direction;
use serde::Serialize;
use store::{Question, Store};

use super::ruleset::{self, DENIAL_MEMORY, TABLE};
use crate::Result;

/// A flow that a pod's profile has denied.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Denial {
    /// Whose profile: the client's for egress, and the server's for ingress.
    pub direction: Direction,
    /// The client.
    pub from: IpAddr,
    /// The server.
    pub to: IpAddr,
    /// `None` for one that has no ports, such as ICMP.
    pub protocol: Option<Protocol>,
    /// The server's port.
    pub port: Option<u16>,
    /// The client's pod, as `NAMESPACE/NAME`.
    pub from_pod: Option<String>,
    /// The server's.
    pub to_pod: Option<String>,
}

/// Reports each denied flow at most once in ten seconds.
#[derive(Debug)]
pub struct Follower {
    store: Store,
    netfilter: Netfilter,
    reported: HashMap<Denial, Instant>,
}

impl Follower {
    /// Follows the calling thread's network namespace.
    pub fn open(store: Store) -> Result<Self> {
        Ok(Self { store, netfilter: Netfilter::open()?, reported: HashMap::new() })
    }

    /// Whether any pod of the node is isolated.
    pub fn is_policed(&self) -> Result<bool> {
        Ok(self.netfilter.has_table(TABLE)?)
    }

    /// The flows of the last ten seconds that have not been reported.
    pub fn poll(&mut self) -> Result<Vec<Denial>> {
        self.reported.retain(|_, when| when.elapsed() < DENIAL_MEMORY);
        let mut denials = Vec::new();
        for direction in Direction::BOTH {
            for (_, set) in ruleset::denials(direction) {
                denials
                    .extend(self.netfilter.elements(TABLE, &set)?.iter().filter_map(|it| denial(direction, &it.key)));
            }
        }
        denials.retain(|denial| !self.reported.contains_key(denial));
        denials.sort();
        self.reported.extend(denials.iter().map(|denial| (denial.clone(), Instant::now())));
        if !denials.is_empty() {
            let names = self.names(denials.iter().flat_map(|denial| [denial.from, denial.to]).collect())?;
            denials
                .iter_mut()
                .for_each(|it| (it.from_pod, it.to_pod) = (names.get(&it.from).cloned(), names.get(&it.to).cloned()));
        }
        Ok(denials)
    }

    /// The agent knows every pod. Without it, the records know this node's.
    fn names(&self, addresses: Vec<IpAddr>) -> Result<HashMap<IpAddr, String>> {
        let answer = self.store.ask_agent(&Question::Identify(addresses)).ok();
        if let Some(names) = answer.and_then(|text| serde_json::from_str(&text).ok()) {
            return Ok(names);
        }
        let mut names = HashMap::new();
        for (pod, addresses) in
            self.store.records()?.into_iter().filter_map(|record| Some((record.pod?, record.addresses)))
        {
            let name = format!("{}/{}", pod.namespace.escape_debug(), pod.name.escape_debug());
            names.extend(addresses.iter().map(|net| (net.addr(), name.clone())));
        }
        Ok(names)
    }
}

fn denial(direction: Direction, key: &[Value]) -> Option<Denial> {
    let [Value::Address(from), Value::Address(to), rest @ ..] = key else { return None };
    let (protocol, port) = if let [Value::Protocol(protocol), Value::Port(port)] = rest {
        (Some(*protocol), Some(*port))
    } else {
        (None, None)
    };
    Some(Denial { direction, from: *from, to: *to, protocol, port, from_pod: None, to_pod: None })
}

/// How many packets have been denied since the table was made.
pub(crate) fn count(netfilter: &Netfilter, direction: Direction) -> kernel::Result<u64> {
    Ok(netfilter.rules(TABLE, Some(&ruleset::denied(direction)))?.iter().filter_map(|rule| rule.packets).sum())
}
