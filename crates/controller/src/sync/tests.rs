//! The machine against models of the API server and a cloud, in which calls fail, arrive late, and outlive a crash.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use cloud::{Error, Instance, InstanceId, Route};
use cluster::Change;
use ipnet::IpNet;
use proptest::prelude::*;
use proptest::sample::Index;

use super::machine::{Action, Answer, Call, Machine};
use super::node::Node;
use super::*;
use crate::RangeFlags;
use crate::writes::{Edit, Outcome};

const BLOCKS: usize = 8;

#[derive(Clone, Debug)]
enum Event {
    Join,
    /// The Node goes, and its instance too if that is true.
    Leave(Index, bool),
    News,
    Serve(Index),
    Fail(Index),
    /// The caller gives up, and the call takes effect later.
    TimeOut(Index),
    Crash,
}

struct World {
    mode: Mode,
    now: Instant,
    serial: u8,
    nodes: Vec<Node>,
    instances: BTreeMap<InstanceId, Instance>,
    routes: Vec<Route>,
    machine: Machine,
    news: VecDeque<Change<Node>>,
    /// With whether the machine still waits for each.
    calls: Vec<(Call, bool)>,
    reads: usize,
}

fn locate(name: &str) -> Result<InstanceId, String> {
    Ok(InstanceId { account: "p".into(), zone: "z".into(), name: name.into() })
}

fn machine(mode: Mode) -> Machine {
    let ranges = RangeFlags { cluster_cidr: vec!["10.0.0.0/21".parse().unwrap()], ..RangeFlags::default() };
    let settings = CloudSettings { mode, cluster_name: "c".into(), secondary_range: None, resync_period: None };
    Machine::new(settings, &ranges.check().unwrap(), locate)
}

impl World {
    fn new(mode: Mode) -> Self {
        let (serial, nodes, instances, routes, news, calls, reads) = Default::default();
        Self { mode, now: Instant::now(), serial, nodes, instances, routes, machine: machine(mode), news, calls, reads }
    }

    fn store(&mut self, mut node: Node) {
        node.version += "+";
        self.nodes.retain(|other| other.uid != node.uid);
        self.nodes.push(node.clone());
        self.news.push_back(Change::Applied(node));
    }

    fn serve(&mut self, action: &Action) -> Answer {
        self.reads +=
            usize::from(matches!(action, Action::ListInstances(_) | Action::ReadInstance(_) | Action::ListRoutes(_)));
        match action.clone() {
            Action::ListInstances(_) => return Answer::Instances(self.instances.clone().into_iter().collect()),
            Action::ReadInstance(id) => return Answer::Instance(self.instances.get(&id).cloned()),
            Action::ListRoutes(_) => return Answer::Routes(self.routes.clone()),
            Action::AddAlias(id, seen, _) if self.instances.get(&id) != Some(&seen) => {
                return Answer::Failed(Error::Changed);
            }
            Action::AddAlias(.., alias) if self.instances.values().any(|it| it.aliases.contains(&alias)) => {
                return Answer::Failed(Error::Taken(String::new()));
            }
            Action::AddAlias(id, _, alias) => self.instances.get_mut(&id).unwrap().aliases.push(alias),
            Action::CreateRoute(_, route) if self.routes.iter().any(|other| other.name == route.name) => {}
            Action::CreateRoute(_, route) => self.routes.push(route),
            Action::DeleteRoute(_, route) => self.routes.retain(|other| other.name != route.name),
            Action::Write(write) => {
                let node = self.nodes.iter().find(|node| node.uid == write.uid && node.version == write.version);
                let Some(mut node) = node.cloned() else { return Answer::Written(Outcome::Outdated) };
                match write.edit {
                    Edit::Intend(blocks) => node.intents = blocks,
                    Edit::Assign(ranges) => (node.ranges, node.intents) = (ranges, Vec::new()),
                    Edit::Routed(is_routed) => node.is_routed = Some(is_routed),
                    other => panic!("{other:?}"),
                }
                self.store(node);
                return Answer::Written(Outcome::Done);
            }
        }
        Answer::Done
    }

    fn join(&mut self) {
        self.serial += 1;
        let name = format!("n{}", self.serial);
        let mut blocks = "10.0.0.0/21".parse::<IpNet>().unwrap().subnets(24).unwrap();
        let ranges =
            blocks.find(|block| self.mode == Mode::Routes && self.nodes.iter().all(|it| it.ranges != [*block]));
        self.instances.insert(locate(&name).unwrap(), Instance { can_forward: true, ..Instance::default() });
        self.store(Node {
            uid: name.clone(),
            provider_id: name.clone(),
            name,
            ranges: Vec::from_iter(ranges),
            ..Node::default()
        });
    }

    fn step(&mut self, event: Event) {
        self.now += Duration::from_millis(300);
        let failure = |call: &Call| match call.action {
            Action::Write(_) => Answer::Written(Outcome::Unknown(String::new())),
            _ => Answer::Failed(Error::Failed(String::new())),
        };
        match event {
            Event::Join if self.instances.len() < BLOCKS => self.join(),
            Event::Leave(index, with_instance) if !self.nodes.is_empty() => {
                let node = self.nodes.remove(index.index(self.nodes.len()));
                self.instances.retain(|id, _| !with_instance || id.name != node.name);
                self.news.push_back(Change::Deleted(node));
            }
            Event::News => self.news.pop_front().into_iter().for_each(|change| self.machine.see(change, self.now)),
            Event::Serve(index) | Event::Fail(index) | Event::TimeOut(index) if !self.calls.is_empty() => {
                let (call, is_awaited) = self.calls.remove(index.index(self.calls.len()));
                let answer = if matches!(event, Event::Serve(_)) { self.serve(&call.action) } else { failure(&call) };
                self.calls.extend(matches!(event, Event::TimeOut(_)).then(|| (call.clone(), false)));
                if is_awaited {
                    self.machine.finish(call, answer, self.now);
                }
            }
            Event::Crash => {
                self.calls.iter_mut().for_each(|call| call.1 = false);
                (self.machine, self.news) = (machine(self.mode), VecDeque::new());
                self.machine.see(Change::Listed(self.nodes.clone()), self.now);
            }
            _ => {}
        }
        self.calls.extend(self.machine.plan(self.now).into_iter().map(|call| (call, true)));
        let ranges = Vec::from_iter(self.nodes.iter().flat_map(|node| &node.ranges));
        assert!((1..ranges.len()).all(|next| !ranges[..next].contains(&ranges[next])), "a range was given twice");
    }

    /// Lets time pass with nothing going wrong.
    fn rest(&mut self, minutes: u64) {
        let end = self.now + Duration::from_secs(60 * minutes);
        while self.now < end {
            match self.calls.pop() {
                Some((call, is_awaited)) => {
                    let answer = self.serve(&call.action);
                    is_awaited.then(|| self.machine.finish(call, answer, self.now));
                }
                None if self.news.is_empty() => self.now = self.machine.deadline().unwrap_or(end).clamp(self.now, end),
                None => {}
            }
            self.step(Event::News);
        }
    }
}

fn events() -> impl Strategy<Value = Vec<Event>> {
    let event = prop_oneof![
        3 => Just(Event::Join),
        1 => any::<(Index, bool)>().prop_map(|(index, with_instance)| Event::Leave(index, with_instance)),
        8 => Just(Event::News),
        10 => any::<Index>().prop_map(Event::Serve),
        2 => any::<Index>().prop_map(Event::Fail),
        2 => any::<Index>().prop_map(Event::TimeOut),
        1 => Just(Event::Crash),
    ];
    prop::collection::vec(event, 0..200)
}

proptest! {
    /// There are as many blocks as there may be instances, so one leaked block would leave a node without.
    #[test]
    fn every_node_ends_with_its_instances_only_alias(events in events()) {
        let mut world = World::new(Mode::FromCluster);
        events.into_iter().chain(vec![Event::Join; BLOCKS]).for_each(|event| world.step(event));
        world.rest(15);
        for node in &world.nodes {
            let aliases = Vec::from_iter(world.instances[&locate(&node.name).unwrap()].aliases.iter().map(|it| it.range));
            prop_assert!(node.ranges.len() == 1 && node.ranges == aliases && node.is_routed == Some(true), "{node:?} {aliases:?}");
        }
    }

    #[test]
    fn the_routes_end_as_the_nodes_are(events in events()) {
        let mut world = World::new(Mode::Routes);
        events.into_iter().for_each(|event| world.step(event));
        world.join();
        world.rest(30);
        let routes = BTreeMap::from_iter(world.routes.iter().map(|it| (it.next_hop.clone().unwrap().name, vec![it.destination])));
        let routed = world.nodes.iter().filter(|node| !node.ranges.is_empty());
        prop_assert!(routed.clone().all(|node| node.is_routed == Some(true)));
        prop_assert_eq!(routes, BTreeMap::from_iter(routed.map(|node| (node.name.clone(), node.ranges.clone()))));
    }
}

#[test]
fn at_rest_even_a_small_cluster_reads_a_tenth_of_what_upstream_does() {
    for (mode, nodes) in [Mode::FromCluster, Mode::Routes].into_iter().flat_map(|mode| [(mode, 1), (mode, BLOCKS)]) {
        let mut world = World::new(mode);
        (0..nodes).for_each(|_| world.step(Event::Join));
        world.rest(15);
        world.reads = 0;
        world.rest(120);
        assert!((1..=120 * nodes / 5).contains(&world.reads), "{mode:?}: {} reads for {nodes} nodes", world.reads);
    }
}
