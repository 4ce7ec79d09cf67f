//! The network plugin layer, with plugins that touch no network.

#![cfg(target_os = "linux")]
#![cfg(test)]

use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::{Arc, Barrier, Mutex};
use std::time::Duration;
use std::{fs, thread};

use podwire_runtime::cni::{AddResult, Code, Error, Result};
use podwire_runtime::pod::{
    Cni, DockerHost, Event, FixedHost, Folders, Host, NetworkPlugin, Operation, Pod, PodStatus, Registry, Setup,
    Wrapped, Wrapper,
};
use serde_json::json;
use tempfile::TempDir;

type Log = Arc<Mutex<Vec<String>>>;

/// Writes down its calls. Set-ups of a pod named `meet-*` wait for each other, and one of `bad` fails.
struct Own {
    name: &'static str,
    log: Log,
    meeting: Barrier,
}

impl Own {
    fn new(name: &'static str, log: &Log) -> Self {
        Self { name, log: log.clone(), meeting: Barrier::new(2) }
    }

    fn note(&self, what: &str) {
        self.log.lock().unwrap().push(what.into());
    }
}

impl NetworkPlugin for Own {
    fn name(&self) -> &str {
        self.name
    }

    fn init(&mut self, _: &Setup) -> Result<()> {
        if self.name == "broken" { Err(Error::invalid_config("no luck")) } else { Ok(()) }
    }

    fn set_up_pod(&self, pod: &Pod) -> Result<AddResult> {
        self.note("begin");
        if pod.name.starts_with("meet") {
            self.meeting.wait();
        }
        thread::sleep(Duration::from_millis(10));
        self.note("end");
        if pod.name == "bad" { Err(Error::new(Code::KERNEL, "bad")) } else { Ok(AddResult::default()) }
    }

    fn tear_down_pod(&self, _: &Pod) -> Result<()> {
        self.note("tear down");
        Ok(())
    }

    fn pod_status(&self, _: &Pod) -> Result<PodStatus> {
        Ok(PodStatus::default())
    }
}

fn setup() -> Setup {
    Setup::new(Arc::new(FixedHost::default()))
}

fn pod(name: &str) -> Pod {
    Pod::new("shop", name, "abc".parse().unwrap())
}

fn registry(names: &[&'static str], log: &Log) -> Registry {
    let mut registry = Registry::default();
    names.iter().for_each(|name| _ = registry.register(Own::new(name, log)));
    registry
}

fn script(path: &Path, body: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, format!("#!/bin/sh\n{body}\n")).unwrap();
    fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
}

#[test]
fn selection_reports_every_fault_and_only_a_successful_init_ends_a_wait() {
    let attempt = |names, chosen| {
        let registry = registry(names, &Log::default());
        let initialised = registry.initialised();
        (registry.select(chosen, &setup()).err().map(|error| error.msg), initialised.wait(Duration::ZERO))
    };
    assert_eq!(attempt(&["a", "example.com/b"], "example.com/b"), (None, true));
    assert_eq!(attempt(&["broken"], "broken"), (Some("network plugin broken cannot start: no luck".into()), false));
    let faults = attempt(&["a", "a", "no good"], "c").0.unwrap();
    assert!(
        ["a is registered twice", "\"no good\" is not", "no network plugin \"c\""].iter().all(|it| faults.contains(it))
    );
}

#[test]
fn one_pod_waits_for_itself_and_for_no_other() {
    for (names, order) in [(["web", "web"], "begin end begin end"), (["meet-1", "meet-2"], "begin begin end end")] {
        let log = Log::default();
        let manager = &registry(&["own"], &log).select("own", &setup()).unwrap();
        thread::scope(|scope| names.map(|name| drop(scope.spawn(move || manager.set_up_pod(&pod(name)).unwrap()))));
        assert_eq!(log.lock().unwrap().join(" "), order);
    }
}

#[test]
fn a_failed_set_up_is_torn_down_and_counted() {
    let log = Log::default();
    let manager = registry(&["own"], &log).select("own", &setup()).unwrap();
    assert!(manager.set_up_pod(&pod("web")).is_ok() && manager.set_up_pod(&pod("bad")).is_err());
    assert_eq!(log.lock().unwrap().join(" "), "begin end begin end tear down");
    assert_eq!(manager.metrics().of(Operation::SetUpPod).total, 2);
    let line = "kubelet_network_plugin_operations_errors_total{operation_type=\"set_up_pod\"} 1\n";
    assert!(manager.metrics().to_string().contains(line));
}

#[test]
fn a_wrapper_can_fail_a_set_up_and_hold_back_readiness() {
    struct Picky;
    impl Wrapper for Picky {
        fn status(&self) -> Result<()> {
            Err(Error::new(Code::NOT_AVAILABLE, "warming up"))
        }

        fn after_set_up(&self, _: &Pod, _: &mut AddResult) -> Result<()> {
            Err(Error::new(Code::KERNEL, "refused"))
        }
    }

    let (log, mut registry) = (Log::default(), Registry::default());
    registry.register(Wrapped::new("picky", Own::new("own", &log), Picky));
    let manager = registry.select("picky", &setup()).unwrap();
    assert_eq!(manager.status().unwrap_err().msg, "warming up");
    assert_eq!(manager.set_up_pod(&pod("web")).unwrap_err().msg, "refused");
    assert_eq!(log.lock().unwrap().join(" "), "begin end tear down");
}

/// Folders with the plugins `old`, which speaks only 0.3.1, and `new`.
fn folders() -> (TempDir, Folders) {
    let (root, mut folders) = (tempfile::tempdir().unwrap(), Folders::default());
    for (name, version) in [("old", "0.3.1"), ("new", "1.0.0")] {
        script(&root.path().join("bin").join(name), &format!(r#"echo '{{"supportedVersions": ["{version}"]}}'"#));
    }
    folders.plugin_dir = Some(root.path().into());
    folders.bin_dirs = vec![root.path().join("empty"), root.path().join("bin")];
    (root, folders)
}

fn configure(root: &TempDir, name: &str, kind: &str) {
    let config =
        json!({"cniVersion": "1.0.0", "name": name, "type": kind, "capabilities": {"ipRanges": name == "ranged"}});
    fs::write(root.path().join(format!("{name}.conf")), config.to_string()).unwrap();
}

#[test]
fn cni_follows_its_folder_and_keeps_the_last_good_network() {
    let (root, folders) = folders();
    let mut cni = Cni::new(&folders);
    cni.init(&setup()).unwrap();
    configure(&root, "a", "missing");
    configure(&root, "b", "old");
    let reason = cni.status().unwrap_err().msg;
    assert!(["a.conf", "\"missing\"", "b.conf", "only 0.3.1"].iter().all(|word| reason.contains(word)), "{reason}");

    configure(&root, "ranged", "new");
    assert!(cni.status().unwrap_err().msg.contains("no pod CIDR"));
    cni.event(&Event::PodCidrs(vec!["10.1.0.0/24".parse().unwrap()]));
    cni.status().unwrap();

    configure(&root, "c", "new");
    assert_eq!(cni.network().unwrap().name.as_str(), "c");
    ["c.conf", "ranged.conf"].iter().for_each(|file| fs::remove_file(root.path().join(file)).unwrap());
    assert_eq!(cni.network().unwrap().name.as_str(), "c");
}

#[test]
fn strict_mode_wants_exactly_one_network() {
    let (root, mut folders) = folders();
    folders.is_strict = true;
    let starts = || Cni::new(&folders).init(&setup()).map_err(|error| error.msg);
    assert!(starts().unwrap_err().contains("no usable network"));
    configure(&root, "a", "new");
    starts().unwrap();
    configure(&root, "b", "new");
    assert!(starts().unwrap_err().contains("several networks, a, b"));
}

#[test]
fn an_exec_plugins_log_is_not_its_answer() {
    let (root, folders) = folders();
    let answers = r#"case $3 in good) echo '{"ip": "10.1.0.5"}';; odd) echo '{"kind": "Pod"}';; esac"#;
    script(&root.path().join("acme~mesh/mesh"), &format!("echo chatter >&2\n[ $1 != teardown ] || exit 3\n{answers}"));
    let manager = Registry::probe(&folders).select("acme/mesh", &setup()).unwrap();

    assert_eq!(manager.pod_status(&pod("good")).unwrap().ip(), "10.1.0.5".parse().ok());
    assert_eq!(manager.pod_status(&pod("silent")).unwrap().ip(), None);
    assert!(manager.pod_status(&pod("odd")).unwrap_err().msg.contains("PodNetworkStatus"));
    let error = manager.tear_down_pod(&pod("good")).unwrap_err();
    assert!(error.msg.contains("teardown by plugin acme/mesh") && error.msg.contains("chatter"), "{error}");
}

#[test]
fn docker_gives_the_namespace_the_ports_and_the_fallback_address() {
    let root = tempfile::tempdir().unwrap();
    let listener = UnixListener::bind(root.path().join("docker.sock")).unwrap();
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let head: Vec<_> =
                BufReader::new(&stream).lines().map(Result::unwrap).take_while(|it| !it.is_empty()).collect();
            let running = json!({
                "State": {"Pid": 42},
                "HostConfig": {"PortBindings": {"53/udp": [{"HostIp": "", "HostPort": "5353"}], "80/tcp": null}},
                "NetworkSettings": {"IPAddress": "", "Networks": {"bridge": {"IPAddress": "172.17.0.2", "GlobalIPv6Address": ""}}},
            });
            let (status, body) = match head[0].split(' ').nth(1).unwrap() {
                "/containers/abc/json" => (200, running),
                "/containers/dead/json" => (200, json!({"State": {"Pid": 0}, "HostConfig": {"PortBindings": null}})),
                _ => (404, json!({"message": "No such container"})),
            };
            write!(stream, "HTTP/1.0 {status} -\r\nContent-Type: application/json\r\n\r\n{body}").unwrap();
        }
    });
    let docker = DockerHost::new(&format!("unix://{}/docker.sock", root.path().display())).unwrap();
    let id = |text: &str| text.parse().unwrap();

    assert_eq!(docker.netns(&id("abc")).unwrap(), "/proc/42/ns/net");
    assert_eq!(
        json!(docker.port_mappings(&id("abc")).unwrap()),
        json!([{"hostPort": 5353, "containerPort": 53, "protocol": "udp"}])
    );
    assert_eq!(
        ["dead", "other"].map(|it| docker.netns(&id(it)).unwrap_err().code),
        [Code::INVALID_NETNS, Code::UNKNOWN_CONTAINER]
    );
    let manager = registry(&["own"], &Log::default()).select("own", &Setup::new(Arc::new(docker))).unwrap();
    assert_eq!(manager.pod_status(&pod("web")).unwrap().ip(), "172.17.0.2".parse().ok());
}
