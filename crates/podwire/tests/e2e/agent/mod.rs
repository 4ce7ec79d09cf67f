//! The agent: installed by the manifest on real nodes, and by itself among Nodes that are only objects.

pub mod admission;
mod alone;
mod cluster_policies;
mod clusters;
mod doctor;
mod explain;
mod faults;
pub mod hosts;
mod migration;
mod neighbours;
mod policies;
mod reconcilers;
mod repairs;
pub mod rig;
mod samples;
pub mod simulation;
pub mod site;
mod soak;
mod tier_tables;
pub mod traffic;
mod truth_tables;

use std::time::Duration;

use testkit::harness::{Need, Test};

pub fn tests() -> Vec<Test> {
    let with_nodes = [clusters::tests(), neighbours::tests(), policies::tests()]
        .into_iter()
        .flatten()
        .map(|test| test.needs(Need::Cluster));
    let without = [
        admission::tests(),
        alone::tests(),
        cluster_policies::tests(),
        explain::tests(),
        faults::tests(),
        hosts::tests(),
        migration::tests(),
        reconcilers::tests(),
        samples::tests(),
        simulation::tests(),
    ]
    .into_iter()
    .flatten()
    .map(|test| test.needs(Need::ApiServer));
    let soak = soak::tests().into_iter().map(|test| test.needs(Need::ApiServer));
    with_nodes.chain(without).map(|test| test.within(Duration::from_secs(600))).chain(soak).collect()
}
