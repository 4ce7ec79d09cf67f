//! The controller's cloud modes, against a real API server and a double of GCE. None of this has met GCE itself.

mod client;
mod faults;
mod routes;
mod states;
mod support;

use std::time::Duration;

use testkit::harness::{Need, Test};

pub fn tests() -> Vec<Test> {
    let tests = [client::tests(), faults::tests(), routes::tests(), states::tests()].into_iter().flatten();
    tests
        .map(|test| test.needs(Need::ApiServer).needs(Need::Program("python3")).within(Duration::from_secs(240)))
        .collect()
}
