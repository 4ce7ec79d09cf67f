//! Chains of plugins that only write down how they were called.

#![cfg(test)]

use std::fs;
use std::os::unix::fs::PermissionsExt;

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
        let container = Container::new(id, "/netns").with_capability("mac", json!("02:00:00:00:00:01"));
        Self { runtime: Runtime::new([folder.path()]), folder, network, container }
    }

    fn calls(&self) -> String {
        fs::read_to_string(self.folder.path().join("calls")).unwrap_or_default().trim().replace('\n', ", ")
    }

    fn input(&self, call: &str) -> Value {
        serde_json::from_slice(&fs::read(self.folder.path().join(call)).unwrap()).unwrap()
    }

    /// Which plugin's result a call was given.
    fn previous(&self, call: &str) -> Value {
        self.input(call)["prevResult"]["interfaces"][0]["name"].clone()
    }
}

#[test]
fn add_goes_forward_and_del_goes_back_with_the_last_result() {
    let chain = Chain::new("1.0.0", [""; 3]);
    let result = chain.runtime.add(&chain.network, &chain.container).unwrap();
    chain.runtime.del(&chain.network, &chain.container, Some(&result)).unwrap();

    assert_eq!(chain.calls(), "ADD a, ADD b, ADD c, DEL c, DEL b, DEL a");
    let previous = ["ADD-a", "ADD-b", "ADD-c", "DEL-a"].map(|call| chain.previous(call));
    assert_eq!(json!(previous), json!([null, "a", "b", "c"]));
    assert_eq!(chain.input("DEL-b")["runtimeConfig"], json!({"mac": "02:00:00:00:00:01"}));
    assert_eq!(chain.input("ADD-c").get("runtimeConfig"), None);
}

#[test]
fn del_has_no_result_before_version_0_4_0() {
    let chain = Chain::new("0.3.1", [""; 3]);
    let result = chain.runtime.add(&chain.network, &chain.container).unwrap();
    chain.runtime.del(&chain.network, &chain.container, Some(&result)).unwrap();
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
    let error = chain.runtime.del(&chain.network, &chain.container, None).unwrap_err();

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
