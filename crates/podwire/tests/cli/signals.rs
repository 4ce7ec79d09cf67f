//! `podwire run` and signals.

use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};

use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::json;
use testkit::harness::{Test, eventually};
use testkit::{Family, Host, Protocol};

use crate::support::{CONFIGURED, PODWIRE, Running, bridge, configure, host, install_hook, run, send};

pub fn tests() -> Vec<Test> {
    testkit::tests![
        a_signal_ends_the_command_and_then_the_network,
        a_command_may_handle_a_signal,
        nohup_is_respected,
        a_signal_during_set_up_tears_down_and_runs_nothing,
        a_signal_to_the_whole_group_does_not_cut_teardown_short,
        a_stuck_plugin_does_not_outlast_a_signal,
        the_next_run_takes_over_from_one_that_was_killed,
    ]
}

/// Starts a run in a process group of its own, and returns once the chain's last plugin is held up in `verb`.
/// It goes on when `/run/go` appears.
fn held_in(host: &Host, verb: &str) -> Child {
    host.install(PODWIRE.as_ref());
    let hold =
        format!("if [ $CNI_COMMAND = {verb} ]; then : >/run/held; until [ -e /run/go ]; do sleep 0.05; done; fi");
    install_hook(host, "slow", &hold);
    configure(host, json!([bridge(), {"type": "slow"}]));
    let child = run(host, CONFIGURED, ": >/run/ran").process_group(0).stdin(Stdio::null()).spawn().unwrap();
    eventually("the plugin is held up", || host.path("/run/held").exists());
    child
}

fn a_signal_ends_the_command_and_then_the_network() {
    let host = host();
    for signal in [Signal::TERM, Signal::HUP, Signal::USR1] {
        let running = Running::start(&host, "--publish 8080:80", "");
        running.signal(signal);
        assert_eq!(running.status(), Some(128 + signal.as_raw()));
        host.assert_clean();
    }
}

fn a_command_may_handle_a_signal() {
    let host = host();
    let running = Running::of(&mut run(&host, "", "trap 'exit 9' INT; echo $$; while :; do sleep 0.05; done"));
    running.signal(Signal::INT);
    assert_eq!(running.status(), Some(9));
    host.assert_clean();
}

fn nohup_is_respected() {
    let host = host();
    let running = Running::of(host.command("nohup").args([PODWIRE, "run", "sh", "-c", "echo $$; read -r _"]));
    running.signal(Signal::HUP);
    running.signal(Signal::TERM);
    assert_eq!(running.status(), Some(128 + Signal::TERM.as_raw()));
}

fn a_signal_during_set_up_tears_down_and_runs_nothing() {
    let host = host();
    let mut podwire = held_in(&host, "ADD");
    send(&podwire, Signal::TERM);
    host.write("/run/go", "");
    assert_eq!(podwire.wait().unwrap().code(), Some(143));
    assert!(!host.path("/run/ran").exists());
    host.assert_clean();
}

fn a_signal_to_the_whole_group_does_not_cut_teardown_short() {
    let host = host();
    let mut podwire = held_in(&host, "DEL");
    kill_process_group(Pid::from_child(&podwire), Signal::INT).unwrap();
    host.write("/run/go", "");
    assert_eq!(podwire.wait().unwrap().code(), Some(0));
    host.assert_clean();
}

fn a_stuck_plugin_does_not_outlast_a_signal() {
    let host = host();
    let mut podwire = held_in(&host, "ADD");
    send(&podwire, Signal::TERM);
    assert_eq!(podwire.wait().unwrap().code(), Some(143));
    host.assert_clean();
}

fn the_next_run_takes_over_from_one_that_was_killed() {
    let host = host();
    let killed = Running::start(&host, "--publish 8080:80", "");
    killed.signal(Signal::KILL);
    assert_eq!(killed.status(), None);
    eventually("the pod is gone", || !host.link_names().iter().any(|link| link.starts_with("veth")));

    let running = Running::start(&host, "--publish 8080:80", "");
    host.outside.dial(Protocol::Tcp, host.address(Family::V4), 8080).arrives(&running.pod, 80);
    running.finish();
    host.outside.dial(Protocol::Tcp, host.address(Family::V4), 8080).arrives(&host, 8080);
}
