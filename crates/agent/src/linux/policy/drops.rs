//! What policy has denied on this node. The kernel keeps the notes itself, so no packet is copied to anyone.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::Instant;

use host::agent_client::Request;
use host::state::Store;
use kernel::nft::Value;
use kernel::{Netfilter, Protocol};
use policy::plan::Compiler;
use policy::{Direction, Port, Reason, Tier};
use serde::{Deserialize, Serialize};

use super::TABLE;
use super::frame::{DENIAL_MEMORY, REMEMBERED_DENIALS, Treatment};
use crate::Result;

/// The agent judges them on its loop.
const EXPLAINED_AT_ONCE: usize = 32;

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
    /// Whether it was only reported, and passed.
    pub audit: bool,
    /// The client's pod, as `NAMESPACE/NAME`.
    pub from_pod: Option<String>,
    /// The server's.
    pub to_pod: Option<String>,
    /// What has denied it.
    #[serde(flatten)]
    pub cause: Cause,
}

/// What denies a flow, by the policies as they are when it is reported. Nothing is known without the agent.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Cause {
    /// The tier.
    pub tier: Option<Tier>,
    /// The cluster policy, or the NetworkPolicies that isolate the pod.
    pub policy: Option<String>,
    /// The rule of a cluster policy, by its place in the spec.
    pub rule: Option<String>,
}

/// Whether it is of ingress, the client and server, and the port as `80/tcp`.
type Question = (bool, [IpAddr; 2], Option<String>);

/// The agent's answer to [`Request::Explain`].
pub(super) fn explain(questions: &str, compiler: &Compiler) -> String {
    let cause = |(is_ingress, ends, port): Question| {
        // No rule can name the port 0.
        let port = port.and_then(|it| it.parse().ok()).unwrap_or(Port { protocol: policy::Protocol::Sctp, number: 0 });
        let decision = compiler.decide(Direction::BOTH[usize::from(is_ingress)], ends, port);
        let (policy, rule) = match decision.reason {
            _ if decision.is_allowed => return Cause::default(),
            Reason::ClusterRule { policy, rule, .. } => (Some(policy), Some(rule)),
            Reason::UnknownPod { policy } | Reason::LinkLocal { policy } => (Some(policy), None),
            Reason::NoRule { isolated_by, .. } => (Some(isolated_by.join(", ")), None),
            _ => (None, None),
        };
        Cause { tier: decision.tier, policy, rule }
    };
    let questions: Vec<Question> = serde_json::from_str(questions).unwrap_or_default();
    serde_json::json!(Vec::from_iter(questions.into_iter().map(cause))).to_string()
}

/// Reports each denied flow at most once in ten seconds.
#[derive(Debug)]
pub struct Follower {
    store: Store,
    netfilter: Netfilter,
    reported: HashMap<Denial, Instant>,
    is_full: bool,
}

impl Follower {
    /// Follows the calling thread's network namespace.
    pub fn open(store: Store) -> Result<Self> {
        Ok(Self { store, netfilter: Netfilter::open()?, reported: HashMap::new(), is_full: false })
    }

    /// Whether any pod of the node is isolated.
    pub fn is_policed(&self) -> Result<bool> {
        Ok(self.netfilter.has_table(TABLE)?)
    }

    /// Whether the kernel had no room for more notes at the last poll.
    pub fn is_full(&self) -> bool {
        self.is_full
    }

    /// The flows of the last ten seconds that have not been reported.
    pub fn poll(&mut self) -> Result<Vec<Denial>> {
        self.reported.retain(|_, when| when.elapsed() < DENIAL_MEMORY);
        let mut denials = Vec::new();
        self.is_full = false;
        for (treatment, direction) in Treatment::all() {
            for (_, set) in treatment.notes(direction) {
                let notes = self.netfilter.elements(TABLE, &set)?;
                self.is_full |= notes.len() >= REMEMBERED_DENIALS as usize;
                denials.extend(notes.iter().filter_map(|it| denial(treatment, direction, &it.key)));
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
            denials.chunks_mut(EXPLAINED_AT_ONCE).for_each(|some| self.add_causes(some));
        }
        Ok(denials)
    }

    fn add_causes(&self, denials: &mut [Denial]) {
        let question = |it: &Denial| -> Question {
            let port = it.port.zip(it.protocol).map(|(port, protocol)| format!("{port}/{protocol}"));
            (it.direction == Direction::Ingress, [it.from, it.to], port)
        };
        let questions = serde_json::json!(Vec::from_iter(denials.iter().map(question))).to_string();
        let answer = self.store.ask_agent(&Request::Explain(questions)).unwrap_or_default();
        let causes: Vec<Cause> = serde_json::from_str(&answer).unwrap_or_default();
        denials.iter_mut().zip(causes).for_each(|(denial, cause)| denial.cause = cause);
    }

    /// The agent knows every pod. Without it, the records know this node's.
    fn names(&self, addresses: Vec<IpAddr>) -> Result<HashMap<IpAddr, String>> {
        let answer = self.store.ask_agent(&Request::Identify(addresses)).ok();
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

fn denial(treatment: Treatment, direction: Direction, key: &[Value]) -> Option<Denial> {
    let [Value::Address(from), Value::Address(to), rest @ ..] = key else { return None };
    let (protocol, port) = if let [Value::Protocol(protocol), Value::Port(port)] = rest {
        (Some(*protocol), Some(*port))
    } else {
        (None, None)
    };
    let audit = treatment == Treatment::Audited;
    Some(Denial {
        direction,
        from: *from,
        to: *to,
        protocol,
        port,
        audit,
        from_pod: None,
        to_pod: None,
        cause: Cause::default(),
    })
}

/// How many packets have been denied since the table was made.
pub(crate) fn count(netfilter: &Netfilter, direction: Direction) -> kernel::Result<u64> {
    let mut packets = 0;
    for treatment in [Treatment::Dropped, Treatment::Audited] {
        packets += netfilter
            .rules(TABLE, Some(&treatment.chain(direction)))?
            .iter()
            .filter_map(|rule| rule.packets)
            .sum::<u64>();
    }
    Ok(packets)
}
