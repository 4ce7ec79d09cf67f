//! The questions that are put to a peer, and its answers.

use std::collections::HashMap;
use std::net::IpAddr;

use address::{IpFamily, NodeRange};
use ipnet::IpNet;
use kernel::{Ping, PingTap, Protocol, Rtnl};

use crate::nodes::plan::paths_to;
use crate::{Node, NodeAnnotation, Path, Peers, TUNNEL, WIREGUARD};

pub const SMALL: u16 = 100;
/// The notes of an agent's reply. With the second, the question came from its asker's public address.
pub const FROM_AGENT: u8 = 1;
pub const TRANSLATED: u8 = 2;

/// One range of a peer, and the way there.
#[derive(Clone, Debug)]
pub struct Target {
    pub node: Node,
    pub range: IpNet,
    pub path: Path,
    /// The largest packet that pods send there.
    pub mtu: u16,
    /// What stands for our pods, and for its.
    pods: (IpAddr, IpAddr),
    /// Our node's address on that way, and its.
    pub nodes: (IpAddr, IpAddr),
}

#[derive(Clone, Copy, Debug)]
pub enum Question {
    /// A ping of this size between the pods' ranges.
    Pods(u16),
    /// A first packet of TCP or UDP between them, to this port.
    Port(Protocol, u16),
    /// A ping between the nodes' own addresses.
    Node,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Answers {
    /// The largest ping between the pods' ranges that came back.
    pub largest: u16,
    pub has_tcp: bool,
    pub has_udp: bool,
    pub has_node: bool,
    pub is_from_agent: bool,
    pub is_translated: bool,
    /// Whether our own firewall kept a question from leaving.
    pub is_refused: bool,
}

/// Targets, and what they have answered since it began.
#[derive(Default)]
pub struct Round {
    pub targets: Vec<(Target, Answers)>,
    /// By token, each with the position of its target.
    questions: HashMap<u64, (usize, Question)>,
    /// That of all its pings, so that a firewall that has seen one takes any answer for a reply.
    identifier: u16,
}

impl Target {
    /// Those of a node whose agent answers, in the families that our pods have.
    pub fn all(peers: &Peers, ours: &NodeAnnotation, node: &Node) -> Vec<Self> {
        let Some(theirs) = node.published().filter(|it| it.is_responsive()) else { return Vec::new() };
        let target = |(range, path): (IpNet, Path)| {
            let (Path::Direct(far) | Path::Tunnel(far) | Path::Wireguard(far)) = path else { return None };
            let family = IpFamily::of(range.addr());
            Some(Self {
                node: node.clone(),
                range,
                path,
                mtu: ours.mtu_with(theirs, family).try_into().ok()?,
                pods: (NodeRange(peers.own()?.range(family)?).tunnel(), NodeRange(range).tunnel()),
                nodes: (ours.address(IpFamily::of(far))?.addr(), far),
            })
        };
        paths_to(peers, ours, node).into_iter().filter_map(target).collect()
    }

    /// Whether the way is through VXLAN.
    pub fn is_tunnel(&self) -> bool {
        matches!(self.path, Path::Tunnel(_))
    }
}

impl Answers {
    pub fn has(&self, protocol: Protocol) -> bool {
        if protocol == Protocol::Tcp { self.has_tcp } else { self.has_udp }
    }
}

impl Round {
    pub fn new(targets: impl IntoIterator<Item = Target>) -> Self {
        let targets = targets.into_iter().map(|it| (it, Answers::default())).collect();
        Self { targets, questions: HashMap::new(), identifier: fastrand::u16(1..) }
    }

    /// Puts to each target the questions that `choose` gives for it.
    pub fn ask(&mut self, choose: impl Fn(&Target, &Answers) -> Vec<Question>) {
        for (position, (target, answers)) in self.targets.iter_mut().enumerate() {
            for question in choose(target, answers) {
                let ((source, destination), size) = match question {
                    Question::Pods(size) => (target.pods, size),
                    Question::Port(..) => (target.pods, SMALL),
                    Question::Node => (target.nodes, SMALL),
                };
                // The last two bytes may serve as a client's port.
                let token = u64::from(self.identifier) << 48 | fastrand::u64(..1 << 48) | 0x8000;
                let ping = Ping { source, destination, is_reply: false, size, token, note: 0 };
                self.questions.insert(ping.token, (position, question));
                let sent = match question {
                    Question::Port(Protocol::Udp, port) if target.is_tunnel() => ping.send_as_udp(port),
                    Question::Port(protocol, port) => ping.send_to_port(protocol, port),
                    Question::Pods(_) | Question::Node => ping.send(),
                };
                // Any other failure, such as that there is no route, would meet a pod's packet too.
                answers.is_refused |= sent.is_err_and(|error| error.is_forbidden());
            }
        }
    }

    pub fn note(&mut self, reply: &Ping) {
        let Some(&(position, question)) = self.questions.get(&reply.token) else { return };
        let answers = &mut self.targets[position].1;
        answers.is_from_agent |= reply.note != 0;
        answers.is_translated |= reply.note == TRANSLATED;
        match question {
            Question::Pods(size) => answers.largest = answers.largest.max(size),
            Question::Port(Protocol::Tcp, _) => answers.has_tcp = true,
            Question::Port(..) => answers.has_udp = true,
            Question::Node => answers.has_node = true,
        }
    }
}

/// Listens on the links by which questions and answers come.
pub fn open_taps(rtnl: &Rtnl, ours: &NodeAnnotation) -> kernel::Result<Vec<PingTap>> {
    let links = [ours.interface.as_str(), TUNNEL, WIREGUARD].into_iter().filter_map(|name| rtnl.link(name).transpose());
    links.map(|link| PingTap::open(&link?.id)).collect()
}
