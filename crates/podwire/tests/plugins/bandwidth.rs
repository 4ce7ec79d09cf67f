//! The `bandwidth` plugin. Limits are in bits, and `tc` reports bytes.

use std::time::Duration;

use serde_json::{Value, json};
use testkit::Family::{V4, V6};
use testkit::harness::Test;
use testkit::{Host, Pod, items};

use crate::support::*;

const MEGABIT: u64 = 1_000_000;
/// The least that a placeholder burst becomes, in bytes.
const SMALLEST_DEFAULT_BURST: u64 = 64 << 10;

pub fn tests() -> Vec<Test> {
    testkit::tests![
        each_direction_is_limited_by_its_own_keys,
        a_placeholder_burst_becomes_one_that_bites,
        a_huge_rate_does_not_overflow,
        a_deliberate_burst_is_kept,
        a_burst_under_one_frame_still_lets_frames_through,
        top_level_keys_override_the_runtimes,
        zero_is_unlimited,
        two_interfaces_of_one_pod_have_their_own_limits,
        del_alone_leaves_the_pod_working_and_unshaped,
    ]
}

fn both_ways(rate: u64, burst: u64) -> Value {
    json!({"ingressRate": rate, "ingressBurst": burst, "egressRate": rate, "egressBurst": burst})
}

fn start(host: &Host, id: &str, limits: Value) -> Pod {
    host.network(chained(bridge(json!({})))).attach(host.pod(id).with("bandwidth", limits))
}

#[track_caller]
fn assert_bucket(host: &Host, link: &str, bits_per_second: u64, burst_bytes: u64) {
    let bucket = host.token_bucket(link).unwrap_or_else(|| panic!("{link} is not shaped"));
    assert_eq!(bucket["rate"], bits_per_second / 8, "{bucket}");
    // The kernel keeps a burst as a time, so it comes back rounded.
    let burst = bucket["burst"].as_u64().expect("the burst is a number");
    assert!(burst.abs_diff(burst_bytes) <= burst_bytes / 100, "expected a burst of {burst_bytes} in {bucket}");
}

/// Only a lower bound, which a slow machine cannot break.
#[track_caller]
fn assert_slowed(elapsed: Duration, bytes_past_burst: u64, bits_per_second: u64) {
    let least = Duration::from_millis(bytes_past_burst * 8 * 900 / bits_per_second);
    assert!(elapsed >= least, "took {elapsed:?}, but the limit allows no less than {least:?}");
}

fn each_direction_is_limited_by_its_own_keys() {
    for_each_list([chained(bridge(json!({}))), chained(ptp(json!({})))], |host, network| {
        let limited = |id, limits| network.attach(host.pod(id).with("bandwidth", limits));
        let slow_in = limited("in", json!({"ingressRate": 8 * MEGABIT, "ingressBurst": 400_000}));
        let slow_out = limited("out", json!({"egressRate": 4 * MEGABIT, "egressBurst": 400_000}));

        assert_bucket(host, slow_in.host_link(), 8 * MEGABIT, 50_000);
        assert_eq!(host.link_names().iter().filter(|name| name.starts_with("bwp")).count(), 1);
        assert_bucket(host, ifb(&slow_out), 4 * MEGABIT, 50_000);
        assert_eq!(host.token_bucket(slow_out.host_link()), None);
        for family in [V4, V6] {
            assert_slowed(host.upload(&slow_in, slow_in.address(family), 150_000), 100_000, 8 * MEGABIT);
            assert_slowed(slow_out.upload(host, host.address(family), 100_000), 50_000, 4 * MEGABIT);
        }
    });
}

fn a_placeholder_burst_becomes_one_that_bites() {
    let host = host();
    let largest = u64::from(u32::MAX);
    for burst in [largest / 2, largest, 8 * largest - 1, 8 * largest] {
        println!("with a burst of {burst}");
        let pod = start(&host, &format!("p{burst}"), both_ways(MEGABIT, burst));
        assert_bucket(&host, pod.host_link(), MEGABIT, SMALLEST_DEFAULT_BURST);
        assert_bucket(&host, ifb(&pod), MEGABIT, SMALLEST_DEFAULT_BURST);

        let size = SMALLEST_DEFAULT_BURST as usize + 16_000;
        assert_slowed(host.upload(&pod, pod.address(V4), size), 16_000, MEGABIT);
        assert_slowed(pod.upload(&host, host.address(V4), size), 16_000, MEGABIT);
    }
}

fn a_huge_rate_does_not_overflow() {
    let host = host();
    let rate = 40_000 * MEGABIT;
    let pod = start(&host, "a", both_ways(rate, u32::MAX.into()));
    for link in [pod.host_link(), ifb(&pod)] {
        assert_bucket(&host, link, rate, rate / 8 / 10);
    }
    host.upload(&pod, pod.address(V4), 5_000_000);
    pod.upload(&host, host.address(V4), 5_000_000);
}

fn a_deliberate_burst_is_kept() {
    let host = host();
    let pod = start(&host, "a", both_ways(MEGABIT, 80 * MEGABIT));
    assert_bucket(&host, pod.host_link(), MEGABIT, 10_000_000);
    assert_bucket(&host, ifb(&pod), MEGABIT, 10_000_000);
}

fn a_burst_under_one_frame_still_lets_frames_through() {
    let host = host();
    let pod = start(&host, "a", both_ways(8 * MEGABIT, 800));
    assert_slowed(host.upload(&pod, pod.address(V4), 12_000), 10_000, 8 * MEGABIT);
    assert_slowed(pod.upload(&host, host.address(V4), 12_000), 10_000, 8 * MEGABIT);
}

fn top_level_keys_override_the_runtimes() {
    let host = host();
    let network =
        host.network(list([ptp(json!({})), bandwidth(json!({"egressRate": MEGABIT, "egressBurst": 80_000}))]));
    let pod = network.attach(host.pod("a").with("bandwidth", both_ways(8 * MEGABIT, 800_000)));
    assert_bucket(&host, ifb(&pod), MEGABIT, 10_000);
    assert_eq!(host.token_bucket(pod.host_link()), None);
}

fn zero_is_unlimited() {
    let host = host();
    let pod = start(&host, "a", both_ways(0, 0));
    assert_eq!(host.token_bucket(pod.host_link()), None);
    assert_eq!(items(&pod.result["interfaces"]).len(), 3);
}

fn two_interfaces_of_one_pod_have_their_own_limits() {
    let host = host();
    let network = host.network(chained(bridge(json!({"ipam": {"type": "host-local", "subnet": V4_SUBNET}}))));
    let first = network.attach(host.pod("a").with("bandwidth", both_ways(MEGABIT, 80_000)));
    let second = network.attach(first.interface("eth1").with("bandwidth", both_ways(2 * MEGABIT, 80_000)));
    assert_bucket(&host, ifb(&second), 2 * MEGABIT, 10_000);

    network.del(&second).succeeds();
    assert_bucket(&host, ifb(&first), MEGABIT, 10_000);
    first.reaches(&host, ip("10.80.0.1"));
}

fn del_alone_leaves_the_pod_working_and_unshaped() {
    let host = host();
    let pod = start(&host, "a", both_ways(MEGABIT, 80_000));
    host.network(list([bandwidth(json!({}))])).del(&pod).succeeds();

    assert!(!host.has_link(ifb(&pod)));
    assert_eq!(host.token_bucket(pod.host_link()), None);
    pod.reaches(&host, host.address(V4));
}
