//! The agent: installed by the manifest on real nodes, and by itself among Nodes that are only objects.

mod admission;
mod alone;
mod clusters;
mod doctor;
mod migration;
mod policies;
mod repairs;
mod rig;
mod site;
mod soak;
mod traffic;
mod truth_tables;

use std::time::Duration;

use testkit::harness::{Need, Test};

pub fn tests() -> Vec<Test> {
    let with_nodes = [clusters::tests(), policies::tests()].into_iter().flatten().map(|test| test.needs(Need::Cluster));
    let without = [admission::tests(), alone::tests(), migration::tests()]
        .into_iter()
        .flatten()
        .map(|test| test.needs(Need::ApiServer));
    let soak = soak::tests().into_iter().map(|test| test.needs(Need::ApiServer));
    with_nodes.chain(without).map(|test| test.within(Duration::from_secs(600))).chain(soak).collect()
}
