//! Thousands of pods come and go under a real agent, while plugins are killed, rules flushed and the agent restarted.

use std::collections::{BTreeSet, HashSet};
use std::io::{Read, Write};
use std::net::{IpAddr, TcpListener, TcpStream};
use std::process::Stdio;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{env, thread};

use fastrand::Rng;
use serde_json::{Value, json};
use testkit::cluster::{Host, retry};
use testkit::harness::Test;
use testkit::{Netns, text};

use super::admission::policy;
use super::rig::{CONFIG, Rig};
use super::simulation::{self, api::Api};

const WORKERS: u32 = 16;
/// After each round the node is compared with how it began.
const ROUNDS: u32 = 10;
/// One call in this many is killed.
const KILL_ODDS: u32 = 10;
/// The agent is restarted only in this many rounds, so that the rest show whether it grows.
const RESTARTING_ROUNDS: u32 = 4;
const MOST_GROWTH_KIB: u32 = 1024;
const LIMIT: Duration = Duration::from_secs(1400);
/// The simulation makes one pass through its steps for this many lifecycles.
const LIFECYCLES_FOR_A_PASS: u32 = 1000;
const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";

pub fn tests() -> Vec<Test> {
    testkit::tests![nothing_is_lost_or_leaked.within(LIMIT), policy_holds_for_long.within(LIMIT)]
}

/// A Pod of the API, which gets one sandbox after another, and a Service that follows them.
struct Slot {
    name: String,
    uid: String,
    host_port: u32,
}

struct Soak<'a> {
    host: Host<'a>,
    api: Api,
    config: Value,
    live: Mutex<HashSet<IpAddr>>,
    serial: AtomicU32,
    kills: AtomicU32,
}

impl Soak<'_> {
    /// `None` if the call failed or was killed.
    fn call(&self, verb: &str, slot: &Slot, id: &str, kill_after: Option<Duration>) -> Option<Value> {
        let mut config = self.config.clone();
        config["runtimeConfig"] = json!({"portMappings": [{"hostPort": slot.host_port, "containerPort": 80}]});
        let args =
            format!("IgnoreUnknown=1;K8S_POD_NAMESPACE=default;K8S_POD_NAME={};K8S_POD_UID={}", slot.name, slot.uid);
        let mut child = self.host.spawn_directly("/opt/cni/bin/podwire", |command| {
            command.envs([("CNI_COMMAND", verb), ("CNI_CONTAINERID", id), ("CNI_IFNAME", "eth0"), ("CNI_ARGS", &args)]);
            command.env("CNI_NETNS", format!("/run/netns/{id}")).env("CNI_PATH", "/opt/cni/bin");
            command.stdin(Stdio::piped()).stdout(Stdio::piped())
        });
        child.stdin.take().unwrap().write_all(config.to_string().as_bytes()).unwrap();
        if let Some(delay) = kill_after {
            thread::sleep(delay);
            child.kill().unwrap();
        }
        let output = child.wait_with_output().unwrap();
        let answer = serde_json::from_slice(&output.stdout).unwrap_or(Value::Null);
        match output.status.code() {
            Some(0) => return Some(answer),
            Some(_) => assert!(verb == "ADD" && answer["code"] == 11, "{verb} of {id}: {answer}"),
            None => _ = self.kills.fetch_add(1, Relaxed),
        }
        None
    }

    fn namespace(&self, verb: &str, id: &str) {
        assert!(self.host.spawn_directly("ip", |ip| ip.args(["netns", verb, id])).wait().unwrap().success());
    }

    /// Does as a runtime does until a sandbox runs. Returns its id and address.
    fn start(&self, slot: &Slot, doom: &mut impl FnMut() -> Option<Duration>) -> (String, IpAddr) {
        let deadline = Instant::now() + Duration::from_secs(60);
        loop {
            let id = format!("sandbox{}", self.serial.fetch_add(1, Relaxed));
            self.namespace("add", &id);
            if let Some(result) = self.call("ADD", slot, &id, doom()) {
                let address = text(&result["ips"][0]["address"]).split('/').next().unwrap().parse().unwrap();
                assert!(self.live.lock().unwrap().insert(address), "{id} was given {address}, which is in use");
                return (id, address);
            }
            self.stop(slot, &id, doom);
            assert!(Instant::now() < deadline, "no sandbox of {} could be started", slot.name);
        }
    }

    fn stop(&self, slot: &Slot, id: &str, doom: &mut impl FnMut() -> Option<Duration>) {
        while self.call("DEL", slot, id, doom()).is_none() {}
        self.namespace("delete", id);
    }

    fn create_service(&self, Slot { name, .. }: &Slot) {
        let ports = json!([{"name": "tcp", "port": 80}, {"name": "udp", "port": 80, "protocol": "UDP"}]);
        let spec = json!({"ports": ports, "sessionAffinity": "ClientIP"});
        self.api.send("POST", "/api/v1/namespaces/default/services", json!({"metadata": {"name": name}, "spec": spec}));
        let metadata = json!({"name": name, "labels": {"kubernetes.io/service-name": name}});
        self.api.send("POST", SLICES, json!({"metadata": metadata, "addressType": "IPv4", "ports": ports}));
    }

    fn set_endpoints(&self, slot: &Slot, endpoints: Value) {
        self.api.send("PATCH", &format!("{SLICES}/{}", slot.name), json!({"endpoints": endpoints}));
    }

    fn churn(&self, slot: &Slot, lifecycles: u32, mut rng: Rng) {
        let mut doom = || (rng.u32(..KILL_ODDS) == 0).then(|| Duration::from_micros(rng.u64(..60_000)));
        for _ in 0..lifecycles {
            let (id, address) = self.start(slot, &mut doom);
            self.set_endpoints(slot, json!([{"addresses": [address]}]));
            self.live.lock().unwrap().remove(&address);
            self.stop(slot, &id, &mut doom);
            self.set_endpoints(slot, json!([]));
        }
    }

    /// The name of every link, lease and record, and every word in the ruleset that names a pod.
    fn traces(&self) -> BTreeSet<String> {
        let listing = "ls /sys/class/net /var/lib/cni/networks/podwire /var/lib/cni/podwire/attachments/podwire; nft list ruleset";
        let listing = self.host.run(listing);
        let words = listing.split(|c: char| c.is_whitespace() || "\",{}".contains(c));
        words
            .filter(|word| ["vethpw", "sandbox", "10.0.1."].iter().any(|mark| word.contains(mark)))
            .map(String::from)
            .collect()
    }

    /// The least of a few looks, since a sweep for stale flows has a socket for a moment.
    fn agents_size(&self) -> [u32; 2] {
        let look = |_| {
            thread::sleep(Duration::from_millis(100));
            self.agents_size_now()
        };
        (0..5).map(look).min_by_key(|[_, descriptors]| *descriptors).unwrap()
    }

    /// The agent's resident KiB, and its open descriptors.
    fn agents_size_now(&self) -> [u32; 2] {
        let sizes = self.host.run("cd /proc/$(pgrep -x podwire); awk '/^RssAnon/ { print $2 }' status; ls fd | wc -l");
        <[u32; 2]>::try_from(Vec::from_iter(sizes.lines().map(|line| line.parse().unwrap()))).unwrap()
    }
}

/// The next one goes the other way.
fn pass_a_byte(ends: &mut [TcpStream; 2]) -> std::io::Result<()> {
    ends.swap(0, 1);
    ends[1].set_read_timeout(Some(Duration::from_secs(10)))?;
    ends[0].write_all(b".")?;
    ends[1].read_exact(&mut [0])
}

/// Exchanges a byte over one connection until told to stop, and returns the longest wait for one.
fn converse(client: &Netns, server: &Netns, address: IpAddr, is_over: &AtomicBool) -> Duration {
    let listener = server.enter(|| TcpListener::bind((address, 80))).unwrap();
    let near = client.enter(|| TcpStream::connect((address, 80))).unwrap();
    let (mut ends, mut longest) = ([near, listener.accept().unwrap().0], Duration::ZERO);
    while !is_over.load(Relaxed) {
        let start = Instant::now();
        pass_a_byte(&mut ends).expect("the connection holds");
        longest = longest.max(start.elapsed());
        thread::sleep(Duration::from_millis(10));
    }
    longest
}

/// Ends the conversation, even if the test is failing.
struct Over<'a>(&'a AtomicBool);

impl Drop for Over<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

/// The number of lifecycles, and the seed.
fn plan() -> (u32, u64) {
    let plan = env::var("PODWIRE_TEST_SOAK").unwrap_or("320 1".into());
    let (lifecycles, seed) = plan.split_once(' ').unwrap();
    (lifecycles.parse().unwrap(), seed.parse().unwrap())
}

fn policy_holds_for_long() {
    let (lifecycles, seed) = plan();
    simulation::run(seed, lifecycles.div_ceil(LIFECYCLES_FOR_A_PASS));
}

fn nothing_is_lost_or_leaked() {
    let (lifecycles, seed) = plan();
    let (each, mut rng) = (lifecycles.div_ceil(ROUNDS * WORKERS), Rng::with_seed(seed));

    let rig = Rig::with_own_node();
    let mut agent = rig.serve("--services");
    let from_client = json!([{"from": [{"podSelector": {"matchLabels": {"app": "client"}}}]}]);
    let all_but_client = json!({"matchExpressions": [{"key": "app", "operator": "NotIn", "values": ["client"]}]});
    rig.create(policy("shut", json!({"podSelector": all_but_client, "ingress": from_client})));
    let slot = |name: String, host_port| Slot { uid: rig.create_pod(&name, json!({})), name, host_port };
    let slots = Vec::from_iter((0..WORKERS).map(|number| slot(format!("worker{number}"), 8000 + number)));

    let list: Value = serde_json::from_str(&rig.host().run(&format!("cat {CONFIG}"))).unwrap();
    let mut config = list["plugins"][0].clone();
    (config["name"], config["cniVersion"]) = (list["name"].clone(), list["cniVersion"].clone());
    let api = Api::start(&rig.cluster);
    let soak = Soak { host: rig.host(), api, config, live: Mutex::default(), serial: 0.into(), kills: 0.into() };
    slots.iter().for_each(|slot| soak.create_service(slot));
    let [(client, _), (server, address)] = [("client", 7000), ("server", 7001)].map(|(name, port)| {
        let (id, address) = soak.start(&slot(name.into(), port), &mut || None);
        (Netns::at(soak.host.path(&format!("/run/netns/{id}"))), address)
    });
    let (at_first, is_over) = (soak.traces(), AtomicBool::new(false));

    let (mut sizes, mut flushes, mut restarts) = (Vec::new(), 0, 0);
    let longest_wait = thread::scope(|scope| {
        let (conversation, over) = (scope.spawn(|| converse(&client, &server, address, &is_over)), Over(&is_over));
        for round in 0..ROUNDS {
            let work = |slot| {
                let (soak, rng) = (&soak, rng.fork());
                scope.spawn(move || soak.churn(slot, each, rng))
            };
            let workers = Vec::from_iter(slots.iter().map(work));
            let mut chaos = rng.fork();
            while !workers.iter().all(|worker| worker.is_finished()) {
                thread::sleep(Duration::from_millis(chaos.u64(500..3000)));
                if round < RESTARTING_ROUNDS && chaos.bool() {
                    // Dropping it is SIGKILL.
                    drop(agent);
                    (agent, restarts) = (rig.serve("--services"), restarts + 1);
                } else {
                    soak.host.run("nft flush ruleset");
                    flushes += 1;
                }
            }
            workers.into_iter().for_each(|worker| worker.join().unwrap());
            retry("the node is as it began", || {
                let difference = Vec::from_iter(soak.traces().symmetric_difference(&at_first).cloned());
                if difference.is_empty() { Ok(()) } else { Err(format!("{difference:?}")) }
            });
            sizes.push(soak.agents_size());
            println!("round {round}: the agent has {:?} KiB of heap and descriptors", sizes[round as usize]);
        }
        // A flush ends this for a connection that is open, so it takes a new one.
        retry("the fast path is still in use", || {
            let listener = server.enter(|| TcpListener::bind((address, 81))).unwrap();
            let mut ends = [client.enter(|| TcpStream::connect((address, 81))).unwrap(), listener.accept().unwrap().0];
            let served = || rig.status()["fastPath"]["packets"].as_u64().unwrap_or_default();
            let before = served();
            (0..2000).try_for_each(|_| pass_a_byte(&mut ends)).unwrap();
            if served() > before + 1000 { Ok(()) } else { Err(rig.status()["fastPath"].to_string()) }
        });
        drop(over);
        conversation.join().unwrap()
    });

    let (lives, kills) = (each * ROUNDS * WORKERS, soak.kills.load(Relaxed));
    println!(
        "{lives} lifecycles, {kills} kills, {flushes} flushes, {restarts} restarts; longest wait {longest_wait:?}"
    );
    let (settled, last) = (sizes[RESTARTING_ROUNDS as usize], sizes[sizes.len() - 1]);
    assert!(kills > 0 && flushes > 0, "nothing went wrong, so nothing was shown");
    assert!(last[0] <= settled[0] + MOST_GROWTH_KIB && last[1] <= settled[1], "the agent grew: {sizes:?}");
}
