//! Policy on two nodes while everything else goes wrong, in an order that a seed decides.
//!
//! The `steps` change the `world`, and the `traffic` runs beside them. The `oracle` says what each packet may do, from
//! the history of the `objects` and from what a `witness` has shown each node to know.

pub mod api;
mod flow;
mod node;
mod objects;
mod oracle;
mod service;
pub mod steps;
mod traffic;
mod witness;
mod world;

use std::collections::BTreeMap;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, thread};

use fastrand::Rng;
use testkit::cluster::{Cluster, Options};
use testkit::harness::Test;

use steps::{STEPS, Step};
use world::{Shared, World};

/// Restricts the steps to those that it lists, with commas between them.
const STEPS_VARIABLE: &str = "PODWIRE_TEST_STEPS";
const FAST_PATH: &str = "use of the fast path";
const PAUSE_BETWEEN_ROUNDS: Duration = Duration::from_millis(25);

pub fn tests() -> Vec<Test> {
    testkit::tests![policy_holds_under_a_fixed_seed, policy_holds_under_a_random_seed]
}

fn policy_holds_under_a_fixed_seed() {
    let tally = run(1, 1);
    if env::var_os(STEPS_VARIABLE).is_some() {
        return;
    }
    let mut wanted = Vec::from_iter(STEPS.iter().map(|step| format!("step {}", step.name)));
    wanted.push(FAST_PATH.into());
    for outcome in ["passed", "dropped"] {
        for protocol in ["Tcp", "Udp"] {
            wanted.push(format!("{outcome} new {protocol} from the client through a Service"));
            for (age, sender) in [("new", "client"), ("open", "client"), ("open", "server")] {
                wanted.push(format!("{outcome} {age} {protocol} from the {sender}"));
            }
        }
    }
    wanted.retain(|kind| !tally.contains_key(kind));
    assert!(wanted.is_empty(), "the run had none of {wanted:?}");
    assert!(tally.keys().any(|kind| kind.starts_with("dropped inherited")), "no heir of an address was refused");
}

fn policy_holds_under_a_random_seed() {
    run(testkit::seed::random(), 1);
}

/// Takes all the steps in a random order, `passes` times over. Returns how many steps and packets of each kind there
/// were.
pub fn run(seed: u64, passes: u32) -> BTreeMap<String, u32> {
    println!("simulating with seed {seed}");
    let (mut rng, mut steps) = (Rng::with_seed(seed), one_pass());
    let (cluster, shared) = (Cluster::up(Options { api_only: true, ..Options::default() }), Shared::default());
    let (start, mut tally) = (Instant::now(), BTreeMap::new());
    thread::scope(|scope| {
        // The probes end when the sender is dropped, which also happens if the test is failing.
        let ((_sender, receiver), probes_rng, shared) = (mpsc::channel(), rng.fork(), &shared);
        scope.spawn(move || probe(shared, probes_rng, &receiver));
        let mut world = World::new(&cluster, shared, rng.fork());
        for _ in 0..passes {
            rng.shuffle(&mut steps);
            for step in &steps {
                println!("{:6.2} s: {}", start.elapsed().as_secs_f32(), step.name);
                (step.take)(&mut world);
                world.catch_up();
                world.dwell(6);
                *tally.entry(format!("step {}", step.name)).or_default() += 1;
                if !tally.contains_key(FAST_PATH) && world.nodes.iter().any(|node| node.fast_packets() > 0) {
                    tally.insert(FAST_PATH.into(), 1);
                }
            }
        }
        // This leaves time to judge what the last steps have left behind.
        world.await_settled_pods();
        world.dwell(30);
    });
    assert_eq!(shared.failure.get(), None);
    tally.append(&mut shared.traffic.lock().unwrap().tally);
    println!("{:6.2} s: {tally:#?}", start.elapsed().as_secs_f32());
    tally
}

/// If only a few steps are chosen, each comes more often.
fn one_pass() -> Vec<Step> {
    let Ok(names) = env::var(STEPS_VARIABLE) else {
        return STEPS.iter().flat_map(|step| vec![*step; step.times]).collect();
    };
    let find = |name| *STEPS.iter().find(|it| it.name == name).unwrap_or_else(|| panic!("there is no step {name}"));
    let chosen = Vec::from_iter(names.split(',').map(find));
    chosen.iter().flat_map(|step| vec![*step; step.times * 4_usize.div_ceil(chosen.len())]).collect()
}

fn probe(shared: &Shared, mut rng: Rng, end: &Receiver<()>) {
    while end.recv_timeout(PAUSE_BETWEEN_ROUNDS) == Err(RecvTimeoutError::Timeout) {
        if let Err(failure) = shared.traffic.lock().unwrap().round(&shared.oracle, &mut rng) {
            return shared.failure.set(failure).unwrap();
        }
    }
}
