//! This node's part in one connection: its translation, route, firewalls, path and listener.
//!
//! No packet has a pod's address as its source, and none is for a pod of another node. Those that test the path go
//! between the two nodes' own addresses in their ranges, and a node may always call its own pods.

use std::net::{IpAddr, SocketAddr};

use address::NodeRange;
use agent::firewall::{Blockage, Opening, Traffic, packet};
use inspect::protocol::{Leg, Outcome, Stage, Step, Translation};
use ipnet::IpNet;
use kernel::firewall::{Packet, Transport};
use kernel::sysctl::Sysctl;
use kernel::{IpFamily, Knock, LinkId, Netfilter, NextHop, Protocol, Rtnl};

use crate::service_calls::{PATIENCE, PROXY_CURE};
use crate::snapshot::Peer;
use crate::{Finding, Halt, Options, Report, Severity, Snapshot, firewall, in_parallel, on_node, peers, quoted};

type Steps = Result<Vec<Step>, Halt>;

struct Way<'a> {
    snapshot: Snapshot,
    leg: &'a Leg,
    /// Towards the client, and towards the server.
    hops: [NextHop; 2],
}

/// The steps of a connection on this node, in order.
pub fn trace(options: &Options, leg: &Leg) -> Vec<Step> {
    let unknown =
        |stage, (Halt::Failed(cause) | Halt::NotApplicable(cause))| vec![Step::new(stage, Outcome::Unknown, cause)];
    let way = match Way::read(options, leg) {
        Ok(way) => way,
        Err(halt) => return unknown(Stage::Agent, halt),
    };
    let stages: [(Stage, &(dyn Fn() -> Steps + Sync)); 5] = [
        (Stage::Service, &|| way.translation()),
        (Stage::Route, &|| way.route()),
        (Stage::Firewall, &|| way.firewall()),
        (Stage::Path, &|| way.path()),
        (Stage::Listener, &|| way.listener()),
    ];
    in_parallel(stages, |(stage, steps)| steps().unwrap_or_else(|halt| unknown(stage, halt))).concat()
}

fn step_of(stage: Stage, finding: Finding) -> Step {
    let outcome = if finding.severity == Severity::Fault { Outcome::Fail } else { Outcome::Unknown };
    Step { cure: finding.cure, ..Step::new(stage, outcome, finding.message) }
}

impl<'a> Way<'a> {
    fn read(options: &Options, leg: &'a Leg) -> Result<Self, Halt> {
        let (snapshot, rtnl) = (Snapshot::read(options)?, Rtnl::open()?);
        Ok(Self { snapshot, leg, hops: [rtnl.next_hop(leg.client)?, rtnl.next_hop(leg.server.ip())?] })
    }

    fn link(&self, hop: &NextHop) -> Option<&LinkId> {
        if let NextHop::Link(index) = hop { self.snapshot.link(*index).map(|link| &link.id) } else { None }
    }

    fn peer(&self, address: IpAddr) -> Option<&Peer> {
        self.snapshot.peers.iter().find(|peer| peer.range.contains(&address))
    }

    fn own_range(&self, address: IpAddr) -> Option<IpNet> {
        self.snapshot.ranges.iter().copied().find(|range| range.contains(&address))
    }

    /// Whether the node itself has a route to an address, and no firewall keeps it from calling that.
    fn may_call(&self, to: SocketAddr) -> Result<bool, Halt> {
        let (hop, transport) = (
            Rtnl::open()?.next_hop(to.ip())?,
            if self.leg.protocol == Protocol::Tcp { Transport::Tcp } else { Transport::Udp },
        );
        let source = self.own_range(to.ip()).map_or(to.ip(), |range| NodeRange(range).gateway());
        let call = packet(transport, (source, None), (to.ip(), self.link(&hop)), to.port());
        let traffic = Traffic { name: String::new(), packets: vec![call], opening: Opening::From(source.into()) };
        let is_proxy =
            |it: &Blockage| it.obstacle.table == "kube-proxy" || it.obstacle.chain.as_deref() == Some("KUBE-SERVICES");
        Ok(hop != NextHop::Unreachable && traffic.blockages(&Netfilter::open()?)?.iter().all(is_proxy))
    }

    fn translation(&self) -> Steps {
        let Some(Translation { called, backends }) = &self.leg.service else { return Ok(Vec::new()) };
        if self.leg.protocol == Protocol::Sctp {
            return Ok(Vec::new());
        }
        let step = |outcome, detail: String| Step::new(Stage::Service, outcome, detail).observed();
        Ok(vec![match Netfilter::open()?.translation(self.leg.protocol, *called)? {
            Some(to) if to != *called && (backends.is_empty() || backends.contains(&to)) => {
                step(Outcome::Pass, format!("this node translates {called} to a backend, such as {to}"))
            }
            Some(to) if to != *called => {
                step(Outcome::Fail, format!("this node translates {called} to {to}, which is no backend of it"))
                    .cured_by(PROXY_CURE)
            }
            // IPVS holds the address, and need not tell conntrack of its choice.
            _ if Rtnl::open()?.next_hop(called.ip())? == NextHop::Local => Step::new(
                Stage::Service,
                Outcome::Pass,
                format!("this node holds {}, as it does for IPVS", called.ip()),
            ),
            Some(_) => step(Outcome::Fail, format!("this node does not translate {called}")).cured_by(PROXY_CURE),
            // kube-proxy drops a call to a Service that it does not know.
            None if self.may_call(*called)? => {
                step(Outcome::Fail, format!("this node does not translate {called}, and drops the call"))
                    .cured_by(PROXY_CURE)
            }
            None => step(Outcome::Unknown, format!("this node's own call to {called} is refused, or has no route"))
                .cured_by(PROXY_CURE),
        }])
    }

    fn route(&self) -> Steps {
        let (mut report, server, family) = (Report::new("route"), self.leg.server.ip(), IpFamily::of(self.leg.client));
        for (address, hop) in [self.leg.client, server].into_iter().zip(&self.hops) {
            let in_main_table = self.snapshot.route_to(address).and_then(|route| self.snapshot.link_of(route));
            let is_a_pods = self.peer(address).is_some() || self.own_range(address).is_some();
            if self.peer(address).is_some_and(|peer| peers::route(&self.snapshot, peer, &mut report).is_none()) {
                continue;
            }
            if *hop == NextHop::Unreachable && self.own_range(address).is_some() {
                report.fault(format!("no pod of this node has {address}"), "delete the pod, so that it is made again");
            } else if *hop == NextHop::Unreachable {
                report.fault(
                    format!("this node has no route to {address}"),
                    "see `podwire status` of this node, and its routes",
                );
            } else if let Some(link) =
                self.link(hop).filter(|link| is_a_pods && in_main_table.is_none_or(|it| it.id != **link))
            {
                report.fault(
                    format!("a routing rule sends packets for {address} to link {link}"),
                    on_node("podwire repair"),
                );
            }
        }
        let forwarding = Sysctl::forwarding(family);
        if !self.hops.contains(&NextHop::Local) && forwarding.get() == Some(0) {
            let cure = on_node(format!("sysctl -w {}=1", forwarding.name()));
            report.fault(format!("this node does not forward {family}"), cure);
        }
        let detail = match (self.link(&self.hops[1]), self.peer(server)) {
            (Some(link), Some(peer)) => format!("{server} is on node {}, by link {link}", peer.name),
            (Some(link), None) => format!("{server} is reached by link {link}"),
            (None, _) => format!("{server} is this node's own"),
        };
        let faults = Vec::from_iter(report.findings.into_iter().map(|finding| step_of(Stage::Route, finding)));
        Ok(if faults.is_empty() { vec![Step::new(Stage::Route, Outcome::Pass, detail)] } else { faults })
    }

    fn firewall(&self) -> Steps {
        let transport = match self.leg.protocol {
            _ if self.hops.contains(&NextHop::Unreachable) => return Ok(Vec::new()),
            Protocol::Tcp => Transport::Tcp,
            Protocol::Udp => Transport::Udp,
            Protocol::Sctp => return Err(Halt::Failed("firewalls are not judged for SCTP".into())),
        };
        let (client, server, [input, output]) =
            (self.leg.client, self.leg.server, self.hops.each_ref().map(|hop| self.link(hop)));
        let mut first = packet(transport, (client, input), (server.ip(), output), server.port());
        let opening = match (self.own_range(client), self.own_range(server.ip())) {
            (None, Some(range)) => Opening::To(range, self.peer(client).map_or(client.into(), |peer| peer.range)),
            (range, _) => Opening::From(range.unwrap_or(client.into())),
        };
        if let Some(range) =
            self.own_range(client).filter(|it| !it.contains(&server.ip()) && self.peer(server.ip()).is_none())
        {
            let own = self.snapshot.host_addresses(range).find(|it| output.is_some_and(|link| link.index == it.link));
            first = Packet { masquerade: own.map(|it| it.net.addr()), ..first };
        }
        let mut all = vec![Traffic { name: "this connection".into(), packets: vec![first], opening }];
        match [input, output]
            .into_iter()
            .flatten()
            .map(|link| link.name.as_str())
            .find(|it| [agent::TUNNEL, agent::WIREGUARD].contains(it))
        {
            Some(agent::TUNNEL) => all.extend(firewall::tunnel_traffic(&self.snapshot)),
            Some(_) => all.extend(firewall::wireguard_traffic(&self.snapshot).into_iter().flatten()),
            None => {}
        }
        let (netfilter, mut steps) = (Netfilter::open()?, Vec::new());
        for traffic in all {
            steps.extend(traffic.blockages(&netfilter)?.into_iter().map(|it| blocked(it, IpFamily::of(client))));
        }
        if steps.is_empty() {
            steps.push(Step::new(Stage::Firewall, Outcome::Pass, "no other program's rule stops it"));
        }
        Ok(steps)
    }

    fn path(&self) -> Steps {
        let (Leg { server, protocol, is_first, .. }, mut report) = (self.leg, Report::new("path"));
        let Some(peer) = self.peer(server.ip()).filter(|_| *is_first) else { return Ok(Vec::new()) };
        let Some(link) = peers::route(&self.snapshot, peer, &mut report) else { return Ok(Vec::new()) };
        let ports = Vec::from_iter((*protocol != Protocol::Sctp).then_some((*protocol, server.port())));
        if peers::probe(&self.snapshot, &[(peer, link)], &ports, &mut report)? > 0 {
            let (name, address) = (&peer.name, NodeRange(peer.range).tunnel());
            let detail = format!("node {name} answers probes to {address}, full-size ones too");
            return Ok(vec![Step::new(Stage::Path, Outcome::Pass, detail).observed()]);
        }
        if report.findings.is_empty() {
            return Err(Halt::Failed(format!("the path to node {} could not be probed", peer.name)));
        }
        Ok(report.findings.into_iter().map(|finding| step_of(Stage::Path, finding).observed()).collect())
    }

    fn listener(&self) -> Steps {
        let Leg { server, protocol, is_last, .. } = *self.leg;
        if !is_last || self.hops[1] == NextHop::Unreachable {
            return Ok(Vec::new());
        }
        let knock = match protocol {
            _ if self.peer(server.ip()).is_some() => {
                return Err(Halt::Failed(format!("no pod is known to have {}", server.ip())));
            }
            Protocol::Tcp => Knock::tcp(server, PATIENCE),
            Protocol::Udp => Knock::udp(server, &[], PATIENCE / 3),
            Protocol::Sctp => return Err(Halt::Failed("whether anything listens is not tried for SCTP".into())),
        };
        let step = |outcome, detail: String| Step::new(Stage::Listener, outcome, detail).observed();
        Ok(vec![match knock {
            Knock::Answered => step(Outcome::Pass, format!("{server} answers")),
            _ if !self.may_call(server)? => {
                step(Outcome::Unknown, format!("this node's firewall keeps the node itself from {server}"))
            }
            Knock::Refused => step(Outcome::Fail, format!("nothing listens at {server}"))
                .cured_by("check the port, and that the program listens on all addresses and not on localhost alone"),
            Knock::Silent if protocol == Protocol::Udp => Step::new(
                Stage::Listener,
                Outcome::Pass,
                format!("{server} does not refuse a datagram, so something listens or drops it"),
            ),
            Knock::Silent | Knock::Unreachable => step(Outcome::Fail, format!("{server} does not answer this node"))
                .cured_by("see whether the server runs, and whether it has a firewall of its own or on the way to it"),
        }])
    }
}

fn blocked(Blockage { obstacle, message, cure }: Blockage, family: IpFamily) -> Step {
    let (table, chain) = (quoted(&obstacle.table), obstacle.chain.as_deref().map(quoted));
    let rule = match (obstacle.rule.zip(chain), obstacle.family) {
        (Some((rule, chain)), Some(kind)) => {
            format!("; it has the handle {rule} in `nft --handle list chain {kind} {table} {chain}`")
        }
        (Some((rule, chain)), None) => {
            format!(
                "; it is number {rule} in `{}-legacy -t {table} --line-numbers -nL {chain}`",
                family.pick("iptables", "ip6tables")
            )
        }
        (None, _) => String::new(),
    };
    let outcome = if obstacle.is_certain { Outcome::Fail } else { Outcome::Unknown };
    Step::new(Stage::Firewall, outcome, message + &rule).cured_by(cure)
}
