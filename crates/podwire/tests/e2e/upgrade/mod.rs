//! From the last release to this build, one node at a time, under traffic.

pub mod flows;
mod old_pods;
pub mod programs;
mod status;
mod traffic;
mod workload;

use std::time::Duration;

use testkit::cluster::{Options, retry};
use testkit::harness::{Need, Test};
use testkit::{Scenarios, binary};

use self::programs::Programs;
use self::status::StatusKeys;
use self::traffic::Traffic;
use self::workload::{Generation, Workload};
use crate::agent::site::Site;

const NODES: [&str; 2] = ["node1", "node2"];

pub fn tests() -> Vec<Test> {
    let tests = testkit::tests![nothing_is_lost_on_direct_routes, nothing_is_lost_in_the_tunnel];
    let needs = |test: Test| test.needs(Need::Cluster).needs(Need::Folder(programs::RELEASE_DIR));
    tests.into_iter().map(|test| needs(test).within(Duration::from_secs(600))).collect()
}

fn nothing_is_lost_on_direct_routes() {
    upgrade(Options { dual_stack: true, allocate_node_cidrs: true, ..Options::default() }, "", "direct");
}

/// Here the controller is upgraded too.
fn nothing_is_lost_in_the_tunnel() {
    let flags = "--allocate-node-cidrs --cluster-cidr 10.244.0.0/16,fd00:244::/56";
    upgrade(Options { dual_stack: true, routed: true, ..Options::default() }, flags, "vxlan");
}

/// Only the first node has been upgraded.
fn check_partial_answers(site: &Site) {
    for (line, words) in
        [("check", "node2: its agent is of another release"), ("flows --duration 1s", "node node2 are missing")]
    {
        retry(line, || {
            let output =
                site.cluster.host("outside").command(binary!("podwire")).args(line.split(' ')).output().unwrap();
            let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
            if output.status.code() == Some(2) && printed.contains(words) { Ok(()) } else { Err(printed) }
        });
    }
}

fn upgrade(options: Options, flags: &str, path: &str) {
    let site = Site::bare(options);
    programs::install_release(&site, flags);
    let mut workload = Workload::new(&site);
    workload.start_pods(Generation::Old, &NODES);
    site.await_paths(path);
    workload.check_policy();
    let old_keys = StatusKeys::read(&site, "node1", Programs::Released);

    let mut scenarios = Scenarios::default();
    let traffic = Traffic::start(&site, &workload);
    programs::offer_current(&site, flags);
    for (position, node) in NODES.into_iter().enumerate() {
        traffic.await_progress();
        NODES[position..].iter().for_each(|node| Programs::Released.assert_running(&site, node));
        programs::replace_agent(&site, node);
        Programs::Current.assert_running(&site, node);
        workload.start_pods(Generation::New, &[node]);

        let name = |claim| format!("{claim} after the upgrade of {node}");
        scenarios.run(&name("the path stays"), || site.await_paths(path));
        scenarios.run(&name("policy holds among all pods"), || workload.check_policy());
        scenarios.run(&name("new pods get host ports"), || workload.check_new_host_port(node));
        scenarios.run(&name("old pods pass CHECK"), || old_pods::check(&site, node));
        if position == 0 {
            scenarios.run("an old agent gives a partial answer", || check_partial_answers(&site));
        }
        scenarios.run(&name("status keeps its keys"), || {
            StatusKeys::read(&site, node, Programs::Current).assert_includes(&old_keys);
        });
    }
    if !options.allocate_node_cidrs {
        scenarios.run("the new controller is ready", || programs::await_controller(&site));
    }

    let mut flows = traffic.stop();
    scenarios.run("nothing allowed is lost, and nothing denied passes", || flows.assert_faultless());
    scenarios.run("the denied flows do pass once they are allowed", || {
        workload.allow_old_strangers();
        flows.await_denied();
    });
    // A socket would keep its pod's namespace alive.
    drop(flows);
    scenarios.run("old pods leave nothing", || old_pods::delete(&site));
    workload.pods.retain(|pod| pod.generation == Generation::New);
    scenarios.run("the new pods outlive the old", || {
        workload.check_policy();
        NODES.iter().for_each(|node| workload.check_new_host_port(node));
    });
}
