//! `check`, `trace`, `flows` and `policy suggest`, from outside three real nodes and with the least role.

mod faults;
mod flows;
mod laptop;
mod monitoring;

use std::time::Duration;

use testkit::Scenarios;
use testkit::cluster::Options;
use testkit::harness::{Need, Test};

use crate::agent::site::Site;
use laptop::Laptop;

pub fn tests() -> Vec<Test> {
    testkit::tests![
        each_fault_is_named_and_cured.needs(Need::Cluster).within(Duration::from_secs(900)),
        flows_become_policies.needs(Need::Cluster).within(Duration::from_secs(600)),
    ]
}

fn each_fault_is_named_and_cured() {
    let options = Options { nodes: 3, dual_stack: true, allocate_node_cidrs: true, ..Options::default() };
    let (site, mut scenarios) = (Site::up(options, "--backend vxlan", |_| ()), Scenarios::default());
    let laptop = Laptop::new(&site);
    laptop.await_health();
    scenarios.run("each command reaches a node", || laptop::check_the_way_to_the_agents(&laptop));
    faults::of_hosts(&laptop, &mut scenarios);
    faults::of_objects(&laptop, &mut scenarios);
    scenarios.run("kube-proxy is gone", || faults::check_a_lost_proxy(&laptop));
    scenarios.run("an agent is missing", || faults::check_a_missing_agent(&laptop));
}

fn flows_become_policies() {
    let options = Options { no_kube_proxy: true, ..Options::default() };
    let (site, mut scenarios) = (Site::up(options, "--allocate-node-cidrs", |_| ()), Scenarios::default());
    let laptop = Laptop::new(&site);
    site.await_paths("direct");
    laptop.await_health();
    scenarios.run("a network that drops TCP between pods", || faults::check_a_filter_on_the_way(&laptop));
    faults::of_objects(&laptop, &mut scenarios);
    scenarios.run("flows are named, and become policies", || flows::check(&laptop));
    scenarios.run("alerts and the dashboard name what exists", || monitoring::check(&site));
}
