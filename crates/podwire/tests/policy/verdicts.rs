//! One enforcer lives through many changes, so this tests the differences that it applies as well as the rules.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use agent::isolation::Enforcer;
use kernel::Netfilter;
use policy::plan::{Attachment, PodRef};
use policy::{Isolation, Kind, World, files};
use serde_json::{Value, json};
use testkit::harness::{Test, is_slow};
use testkit::probes::{Probe, surprises};
use testkit::{Family, Host, Netns, Pod, Protocol, binary};

use crate::generate::{Generator, NAMESPACES, PORTS};
use crate::naive::{Connection, Objects};

const RANGES: [&str; 2] = ["10.1.0.0/24", "fd00:1::/64"];
const FAMILIES: [Family; 2] = [Family::V4, Family::V6];
const POLICIES: usize = 5;

pub fn tests() -> Vec<Test> {
    testkit::tests![
        all_three_agree_on_policies.within(Duration::from_secs(120)),
        all_three_agree_on_tenants.within(Duration::from_secs(120))
    ]
}

pub mod stock_kernel {
    use testkit::harness::Need;

    use super::*;

    pub fn tests() -> Vec<Test> {
        testkit::tests![all_three_agree_on_sctp.needs(Need::Sctp)]
    }

    fn all_three_agree_on_sctp() {
        compare(3, Isolation::NetworkPolicy, &[Protocol::Sctp]);
    }
}

fn all_three_agree_on_policies() {
    compare(1, Isolation::NetworkPolicy, &[Protocol::Tcp, Protocol::Udp]);
}

fn all_three_agree_on_tenants() {
    compare(2, Isolation::Multitenant, &[Protocol::Tcp, Protocol::Udp]);
}

/// Two pods in each namespace, and the outside, which is the last of the ends.
struct Scene {
    host: Host,
    pods: Vec<Pod>,
}

impl Scene {
    fn new() -> Self {
        let host = Host::start();
        host.install(&binary!("podwire-cni"));
        let ipam = json!({"type": "podwire", "ranges": RANGES.map(|subnet| [json!({"subnet": subnet})])});
        let network = host.network(json!({"cniVersion": "1.0.0", "name": "podwire", "type": "podwire", "isDefaultGateway": true, "ipam": ipam}));
        let pods = (0..2 * NAMESPACES.len()).map(|number| network.start(&format!("p{number}"))).collect();
        for (range, family) in RANGES.into_iter().zip(FAMILIES) {
            host.outside.run(&format!("ip route add {range} via {}", host.address(family)));
        }
        Self { host, pods }
    }

    fn address(&self, end: usize, family: Family) -> IpAddr {
        self.pods.get(end).map_or(self.host.outside_address(family), |pod| pod.address(family))
    }

    /// The object at a position of the list: the pods, the namespaces, and then the policies.
    fn generate(&self, position: usize, generator: &mut Generator) -> Value {
        match (self.pods.get(position), NAMESPACES.get(position.wrapping_sub(self.pods.len()))) {
            (Some(pod), _) => {
                generator.pod(NAMESPACES[position / 2], &pod.id, &FAMILIES.map(|family| pod.address(family)))
            }
            (_, Some(namespace)) => generator.namespace(namespace),
            _ => generator.policy(&format!("n{position}")),
        }
    }

    fn enforcer(&self, isolation: Isolation) -> Enforcer {
        let mut enforcer = Enforcer::new(isolation, false);
        enforcer.compiler.set_ranges(&RANGES.map(|range| range.parse().unwrap()));
        for (position, pod) in self.pods.iter().enumerate() {
            let name = PodRef { namespace: NAMESPACES[position / 2].into(), name: pod.id.clone(), uid: None };
            let addresses = FAMILIES.map(|family| pod.address(family)).into();
            enforcer.compiler.attach(Attachment { link: pod.host_link().into(), pod: Some(name), addresses });
        }
        enforcer
    }

    /// Every connection, with the verdict on which the naive reading, `explain` and `matrix` must agree.
    fn probes(&self, documents: &[Value], world: &World, protocols: &[Protocol]) -> Vec<Probe> {
        let ends = || 0..=self.pods.len();
        let pairs = ends().flat_map(|client| ends().map(move |server| (client, server))).filter(|(a, b)| a != b);
        let mut probes = Vec::new();
        for ((client, server), family) in pairs.flat_map(|pair| FAMILIES.map(|family| (pair, family))) {
            let [from, to] = [client, server].map(|end| self.address(end, family));
            let [one, other] = [from, to].map(|address| world.party(&address.to_string()).unwrap());
            for (&protocol, port) in protocols.iter().flat_map(|protocol| PORTS.map(|port| (protocol, port))) {
                let name = format!("{protocol:?}").to_uppercase();
                let has_tenants = world.isolation() == Isolation::Multitenant;
                let is_expected =
                    Objects(documents).allow(&Connection { from, to, protocol: &name, port }, has_tenants);
                let asked = format!("{port}/{name}").parse().unwrap();
                let verdicts =
                    [world.explain(&one, &other, asked).unwrap().is_allowed, world.reach(&one, &other).contains(asked)];
                assert_eq!(verdicts, [is_expected; 2], "{one} to {other} on {asked}, under {}", json!(documents));
                probes.push(Probe { client, server, protocol, to: SocketAddr::new(to, port), port, is_expected });
            }
        }
        probes
    }
}

fn compare(seed: u64, isolation: Isolation, protocols: &[Protocol]) {
    let (scene, mut generator) = (Scene::new(), Generator(fastrand::Rng::with_seed(seed)));
    let ends: Vec<&Netns> = scene.pods.iter().map(|pod| &**pod).chain([&scene.host.outside]).collect();
    let netfilter = scene.host.enter(Netfilter::open).unwrap();
    let count = scene.pods.len() + NAMESPACES.len() + POLICIES;
    let mut documents = Vec::from_iter((0..count).map(|position| scene.generate(position, &mut generator)));
    let (mut enforcer, mut seen) = (scene.enforcer(isolation), [0, 0]);

    for round in 0..if is_slow() { 8 } else { 60 } {
        for _ in 0..4 {
            let position = generator.0.usize(..count);
            documents[position] = scene.generate(position, &mut generator);
        }
        match round % 8 {
            3 => enforcer = scene.enforcer(isolation),
            6 => {
                scene.host.sh("nft flush table inet podwire-policy || true");
                enforcer.doubt();
            }
            _ => {}
        }
        let objects = files::read("generated", json!(documents).to_string().as_bytes()).unwrap();
        for kind in [Kind::Namespace, Kind::Policy, Kind::Pod] {
            enforcer.compiler.replace(kind, objects.iter().filter(|object| object.kind() == kind).cloned().collect());
        }
        enforcer.converge(&netfilter).unwrap();
        enforcer.doubt();
        assert!(
            !enforcer.converge(&netfilter).unwrap(),
            "round {round} left the kernel other than a fresh start would"
        );

        let probes = scene.probes(&documents, enforcer.compiler.world(), protocols);
        let wrong = surprises(&ends, &probes);
        assert!(
            wrong.is_empty(),
            "round {round}: {:?}\n{}\n{}",
            &wrong[..wrong.len().min(3)],
            json!(documents),
            scene.host.ruleset()
        );
        probes.iter().for_each(|probe| seen[usize::from(probe.is_expected)] += 1);
    }
    assert!(seen.iter().all(|count| count * 10 > seen[0] + seen[1]), "the cases are too one-sided: {seen:?}");
}
