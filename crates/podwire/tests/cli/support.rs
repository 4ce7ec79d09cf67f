//! Starting `podwire` on a throwaway host, and judging what it did.

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::IpAddr;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use testkit::{Host, Netns, binary};

/// Where the command is on a host: alone in its folder, as after `cargo run`, and open to every user.
pub const PODWIRE: &str = "/run/bin/podwire";
pub const CONF_DIR: &str = "/run/net.d";
/// Has `run` use what a test has configured and installed.
pub const CONFIGURED: &str = "--cni-conf-dir /run/net.d --cni-bin-dir /run/plugins";

/// A host that has [`PODWIRE`], an empty [`CONF_DIR`], and none of the machine's networks or plugins.
pub fn host() -> Host {
    let host = Host::start();
    host.sh(&format!(
        "mkdir /run/bin {CONF_DIR}; touch {PODWIRE}; mount --bind '{}' {PODWIRE}
         for folder in /etc/cni /opt/cni; do if [ -d $folder ]; then mount -t tmpfs empty $folder; fi; done",
        binary!("podwire").display()
    ));
    host
}

/// `podwire` with these arguments, split at white space.
pub fn podwire(host: &Host, arguments: &str) -> Command {
    let mut command = host.command(PODWIRE);
    command.args(arguments.split_whitespace());
    command
}

/// As [`podwire`], for a user with no privileges and an empty `PATH`.
pub fn podwire_as_nobody(host: &Host, arguments: &str) -> Command {
    let mut command = host.command("setpriv");
    command.args(["--reuid=65534", "--regid=65534", "--clear-groups", "env", "-i", "PATH=", PODWIRE]);
    command.args(arguments.split_whitespace());
    command
}

/// `podwire run` with these flags, of a shell script.
pub fn run(host: &Host, flags: &str, script: &str) -> Command {
    let mut command = podwire(host, &format!("run {flags} -- sh -c"));
    command.arg(script);
    command
}

/// Makes a list of these plugins the network in [`CONF_DIR`].
pub fn configure(host: &Host, plugins: Value) {
    let list = json!({"cniVersion": "1.0.0", "name": "pods", "plugins": plugins});
    host.write(&format!("{CONF_DIR}/10-pods.conflist"), list.to_string());
}

pub fn bridge() -> Value {
    let ipam = json!({"type": "host-local", "subnet": "10.5.0.0/24"});
    json!({"type": "bridge", "isDefaultGateway": true, "ipMasq": true, "ipam": ipam})
}

pub fn portmap() -> Value {
    json!({"type": "portmap", "capabilities": {"portMappings": true}})
}

/// Installs a plugin that runs a script and otherwise passes the result on.
pub fn install_hook(host: &Host, name: &str, script: &str) {
    let answer = r#"if [ $CNI_COMMAND = ADD ]; then echo '{"ips": [{"address": "10.5.0.2/24"}]}'; fi"#;
    host.install_script(name, &format!("{script}\n{answer}"));
}

/// Every name under a folder with its type, mode, time, size and target, sorted.
pub fn listing(host: &Host, folder: &str) -> String {
    host.sh(&format!("find {folder} -mindepth 1 -printf '%p %y %m %T@ %s %l\\n' | sort"))
}

pub trait Judge {
    /// Panics unless the command exits with `status` and complains with each of `words`. Returns its output.
    fn exits(&mut self, status: i32, words: &[&str]) -> String;

    #[track_caller]
    fn succeeds(&mut self) -> String {
        self.exits(0, &[])
    }

    #[track_caller]
    fn json(&mut self, status: i32) -> Value {
        serde_json::from_str(&self.exits(status, &[])).expect("the output is JSON")
    }
}

impl Judge for Command {
    #[track_caller]
    fn exits(&mut self, status: i32, words: &[&str]) -> String {
        let output = self.output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        let as_expected = output.status.code() == Some(status) && words.iter().all(|word| stderr.contains(word));
        assert!(as_expected, "expected {status} and {words:?} of {self:?}, but {}\n{stdout}\n{stderr}", output.status);
        stdout
    }
}

/// A `podwire run` whose command has started.
pub struct Running {
    podwire: Child,
    pub pod: Netns,
}

impl Running {
    /// The command runs `prologue`, and then waits for its standard input to close.
    pub fn start(host: &Host, flags: &str, prologue: &str) -> Self {
        Self::of(&mut run(host, flags, &format!("{prologue}\necho $$; read -r _; exit 0")))
    }

    /// The command must start by printing its process id.
    pub fn of(command: &mut Command) -> Self {
        let mut podwire = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let pid = BufReader::new(podwire.stdout.as_mut().unwrap()).lines().next().expect("the command starts").unwrap();
        Self { podwire, pod: Netns::at(format!("/proc/{pid}/ns/net")) }
    }

    pub fn addresses(&self) -> Vec<IpAddr> {
        self.pod.link("eth0").addresses().iter().map(|net| net.split('/').next().unwrap().parse().unwrap()).collect()
    }

    pub fn signal(&self, signal: Signal) {
        send(&self.podwire, signal);
    }

    /// Waits for podwire, and leaves the command's input open meanwhile.
    pub fn status(mut self) -> Option<i32> {
        let _input = self.podwire.stdin.take();
        self.podwire.wait().unwrap().code()
    }

    #[track_caller]
    pub fn finish(mut self) {
        assert_eq!(self.podwire.wait().unwrap().code(), Some(0));
    }
}

pub fn send(child: &Child, signal: Signal) {
    kill_process(Pid::from_child(child), signal).unwrap();
}

/// Whether two of the host's files have the same content.
pub fn same_content(host: &Host, one: &str, other: impl AsRef<Path>) -> bool {
    fs::read(host.path(one)).unwrap() == fs::read(host.path(other)).unwrap()
}
