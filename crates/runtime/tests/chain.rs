//! Chains of plugins that only write down how they were called.

#![cfg(target_os = "linux")]
#![cfg(test)]

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::thread;
use std::time::{Duration, Instant};

use podwire_runtime::cni::{AttachmentId, Code};
use podwire_runtime::{Container, Network, Runtime};
use serde_json::{Value, json};
use tempfile::TempDir;

const FAIL: &str = r#"echo '{"code": 11, "msg": "busy"}'; exit 1"#;

struct Chain {
    folder: TempDir,
    runtime: Runtime,
    network: Network,
    container: Container,
}

impl Chain {
    /// Plugins `a`, `b` and `c`. Each runs its fault, a line of shell, and then answers with its own name.
    fn new(version: &str, faults: [&str; 3]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        for (name, fault) in ["a", "b", "c"].into_iter().zip(faults) {
            let script = format!(
                r#"#!/bin/sh
                cd "$CNI_PATH"
                echo "$CNI_COMMAND {name}" >>calls
                cat >"$CNI_COMMAND-{name}"
                {fault}
                echo '{{"interfaces": [{{"name": "{name}"}}]}}'"#
            );
            fs::write(folder.path().join(name), script).unwrap();
            fs::set_permissions(folder.path().join(name), fs::Permissions::from_mode(0o755)).unwrap();
        }
        let plugins = json!([{"type": "a"}, {"type": "b", "capabilities": {"mac": true}}, {"type": "c"}]);
        let network = Network::from_list(&json!({"cniVersion": version, "name": "net", "plugins": plugins})).unwrap();
        let id = AttachmentId { container_id: "id".parse().unwrap(), ifname: "eth0".parse().unwrap() };
        let container = Container::new(id, "/no/netns").with_capability("mac", json!("02:00:00:00:00:01"));
        Self { runtime: Runtime::new([folder.path()]).with_cache_dir(folder.path()), folder, network, container }
    }

    fn calls(&self) -> String {
        fs::read_to_string(self.folder.path().join("calls")).unwrap_or_default().trim().replace('\n', ", ")
    }

    fn input(&self, call: &str) -> Value {
        serde_json::from_slice(&fs::read(self.folder.path().join(call)).unwrap()).unwrap()
    }

    fn attachments(&self) -> usize {
        self.runtime.attachments("").unwrap().len()
    }

    /// Which plugin's result a call was given.
    fn previous(&self, call: &str) -> Value {
        self.input(call)["prevResult"]["interfaces"][0]["name"].clone()
    }
}

#[test]
fn add_goes_forward_and_del_goes_back_with_the_last_result() {
    let chain = Chain::new("1.0.0", [""; 3]);
    chain.runtime.add(&chain.network, &chain.container).unwrap();
    chain.runtime.del(&chain.network, &chain.container).unwrap();

    assert_eq!(chain.calls(), "ADD a, ADD b, ADD c, DEL c, DEL b, DEL a");
    let previous = ["ADD-a", "ADD-b", "ADD-c", "DEL-a"].map(|call| chain.previous(call));
    assert_eq!(json!(previous), json!([null, "a", "b", "c"]));
    assert_eq!(chain.input("DEL-b")["runtimeConfig"], json!({"mac": "02:00:00:00:00:01"}));
    assert_eq!(chain.input("ADD-c").get("runtimeConfig"), None);
}

#[test]
fn del_has_no_result_before_version_0_4_0() {
    let chain = Chain::new("0.3.1", [""; 3]);
    chain.runtime.add(&chain.network, &chain.container).unwrap();
    chain.runtime.del(&chain.network, &chain.container).unwrap();
    assert_eq!(chain.input("DEL-a").get("prevResult"), None);
}

#[test]
fn a_failed_add_is_rolled_back_and_keeps_its_code() {
    let chain = Chain::new("1.0.0", ["", &format!("[ $CNI_COMMAND = ADD ] && {{ {FAIL}; }}"), ""]);
    let error = chain.runtime.add(&chain.network, &chain.container).unwrap_err();

    assert_eq!((error.code, &*error.to_string()), (Code::TRY_AGAIN_LATER, "ADD by plugin b of network net: busy"));
    assert_eq!(chain.calls(), "ADD a, ADD b, DEL c, DEL b, DEL a");
    assert_eq!(chain.previous("DEL-a"), "a");
}

#[test]
fn a_result_that_is_rubbish_is_a_failure() {
    let chain = Chain::new("1.0.0", ["echo rubbish", "", ""]);
    assert_eq!(chain.runtime.add(&chain.network, &chain.container).unwrap_err().code, Code::PLUGIN_FAILED);
    assert_eq!(chain.calls(), "ADD a, DEL c, DEL b, DEL a");
}

#[test]
fn del_carries_on_and_reports_every_failure() {
    let chain = Chain::new("1.0.0", ["", FAIL, FAIL]);
    let error = chain.runtime.del(&chain.network, &chain.container).unwrap_err();

    assert_eq!(chain.calls(), "DEL c, DEL b, DEL a");
    assert_eq!(error.to_string(), "DEL by plugin c of network net: busy; then DEL by plugin b of network net: busy");
}

#[test]
fn nothing_is_called_if_a_plugin_is_missing() {
    let chain = Chain::new("1.0.0", [""; 3]);
    fs::remove_file(chain.folder.path().join("c")).unwrap();
    let error = chain.runtime.add(&chain.network, &chain.container).unwrap_err();

    assert!(error.msg.contains("failed to find plugin \"c\""), "{error}");
    assert_eq!(chain.calls(), "");
}

fn on_add(fault: &str) -> String {
    format!("[ $CNI_COMMAND = ADD ] && {{ {fault}; }}")
}

#[test]
fn del_uses_the_config_and_values_that_add_had() {
    let chain = Chain::new("1.0.0", [""; 3]);
    chain.runtime.add(&chain.network, &chain.container).unwrap();
    let changed = Network::from_plugin(&json!({"cniVersion": "1.0.0", "name": "net", "type": "other"})).unwrap();
    chain.runtime.del(&changed, &Container::new(chain.container.id.clone(), "")).unwrap();

    assert!(chain.calls().ends_with("DEL c, DEL b, DEL a"));
    assert_eq!(chain.input("DEL-b")["runtimeConfig"]["mac"], "02:00:00:00:00:01");
    assert_eq!(chain.attachments(), 0);
}

#[test]
fn the_record_is_written_before_the_first_plugin_and_kept_until_a_del_succeeds() {
    let chain = Chain::new("1.0.0", [&on_add("cat in-flight/* >seen"), FAIL, ""]);
    let error = chain.runtime.add(&chain.network, &chain.container).unwrap_err();

    assert_eq!(chain.input("seen")["containerId"], "id");
    assert!(error.details.contains("DEL by plugin b"), "{error}");
    assert!(matches!(&chain.runtime.attachments("").unwrap()[..], [only] if only.result.is_none()));
}

#[test]
fn a_plugin_that_hangs_is_killed_with_its_children_and_rolled_back() {
    let mut chain = Chain::new("1.0.0", ["", &on_add("echo stuck >&2; sleep 600 & echo $! >child; wait"), ""]);
    chain.runtime = chain.runtime.with_timeout(Duration::from_secs(3));
    let error = chain.runtime.add(&chain.network, &chain.container).unwrap_err();

    assert!(["plugin b", "timed out", "stuck"].iter().all(|word| error.msg.contains(word)), "{error}");
    assert_eq!((chain.calls().as_str(), chain.attachments()), ("ADD a, ADD b, DEL c, DEL b, DEL a", 0));
    let (child, start) = (chain.input("child"), Instant::now());
    while fs::read_to_string(format!("/proc/{child}/stat")).is_ok_and(|stat| !stat.contains(") Z")) {
        assert!(start.elapsed() < Duration::from_secs(10), "the child lives on");
        thread::sleep(Duration::from_millis(10));
    }
}

#[test]
fn a_plugin_that_crashes_or_floods_is_named_with_its_last_words() {
    for (fault, word) in [("echo oops >&2; kill -SEGV $$", "SIGSEGV"), ("echo oops >&2; cat /dev/zero", "16 MiB")] {
        let chain = Chain::new("1.0.0", ["", &on_add(fault), ""]);
        let error = chain.runtime.add(&chain.network, &chain.container).unwrap_err();
        assert!(["plugin b", word, "oops"].iter().all(|word| error.msg.contains(word)), "{error}");
        assert!(error.msg.len() < 2000 && chain.calls().ends_with("DEL a"));
    }
}

#[test]
fn calls_about_one_attachment_take_turns() {
    let alone = "mkdir turn || echo overlap >>calls; sleep 0.02; rmdir turn";
    let chain = Chain::new("1.0.0", [alone; 3]);
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| chain.runtime.del(&chain.network, &chain.container).unwrap());
        }
    });
    assert_eq!(chain.calls(), ["DEL c, DEL b, DEL a"; 4].join(", "));
}

#[test]
fn attachments_whose_names_in_the_cache_clash_are_both_kept() {
    let chain = Chain::new("1.0.0", [""; 3]);
    let container = |id: &str, ifname: &str| {
        Container::new(AttachmentId { container_id: id.parse().unwrap(), ifname: ifname.parse().unwrap() }, "/no/netns")
    };
    let (first, second) = (container("x-y", "z"), container("x", "y-z"));
    for container in [&first, &second] {
        chain.runtime.add(&chain.network, container).unwrap();
    }
    assert_eq!(chain.attachments(), 2);
    chain.runtime.del(&chain.network, &second).unwrap();
    assert!(matches!(&chain.runtime.attachments("").unwrap()[..], [only] if only.container.id == first.id));
}

#[test]
fn check_status_and_gc_follow_the_version_and_the_lists_switches() {
    let calls = |version, is_disabled| {
        let mut chain = Chain::new(version, [""; 3]);
        (chain.network.disables_check, chain.network.disables_gc) = (is_disabled, is_disabled);
        let Chain { runtime, network, container, .. } = &chain;
        runtime.add(network, container).unwrap();
        let check = runtime.check(network, container).err().map(|error| error.code);
        runtime.status(network).and_then(|()| runtime.gc(network, &[])).unwrap();
        let of_a = chain.calls().split(", ").filter_map(|call| call.strip_suffix(" a")).collect::<Vec<_>>().join(" ");
        (of_a, check)
    };
    assert_eq!(calls("0.3.1", false), ("ADD DEL".into(), Some(Code::INCOMPATIBLE_VERSION)));
    assert_eq!(calls("1.0.0", false), ("ADD CHECK DEL".into(), None));
    assert_eq!(calls("1.1.0", false), ("ADD CHECK STATUS DEL GC".into(), None));
    assert_eq!(calls("1.1.0", true), ("ADD STATUS".into(), None));
}

#[test]
fn gc_spares_what_is_listed_and_passes_the_list_on() {
    let chain = Chain::new("1.1.0", [""; 3]);
    chain.runtime.add(&chain.network, &chain.container).unwrap();
    assert_eq!(chain.runtime.gc(&chain.network, std::slice::from_ref(&chain.container.id)).unwrap(), []);
    assert_eq!(chain.input("GC-c")["cni.dev/valid-attachments"], json!([{"containerID": "id", "ifname": "eth0"}]));
    assert_eq!(chain.attachments(), 1);
}
