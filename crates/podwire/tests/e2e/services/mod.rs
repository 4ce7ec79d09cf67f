//! Services without kube-proxy, and with the real one as the oracle.

mod bad_days;
mod calls;
mod cases;
mod hand_over;
pub mod objects;
mod oracle;
mod stock_kernel;
mod world;

use std::time::Duration;

use testkit::harness::Test;

const FLAG: &str = "--services";

pub fn tests() -> Vec<Test> {
    let all = [bad_days::tests(), cases::tests(), hand_over::tests(), oracle::tests(), stock_kernel::tests()];
    all.into_iter().flatten().map(|test| test.within(Duration::from_secs(600))).collect()
}
