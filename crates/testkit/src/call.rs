//! One call of one plugin.

use std::io::Write;
use std::process::{Command, Output, Stdio};
use std::{env, fmt, fs, thread};

use serde_json::Value;

use crate::harness::reference_dir;
use crate::{Host, Pod};

impl Host {
    /// Prepares to call an installed plugin.
    pub fn call(&self, verb: &str, plugin: &str) -> Call {
        let program = format!("{}/{plugin}", Self::PLUGIN_DIR);
        let mut path = Self::TOOL_DIR.to_owned();
        // The reference cannot work without iptables and nft. Ours have to.
        if fs::read_link(self.path(&program)).is_ok_and(|target| target.starts_with(reference_dir())) {
            path = format!("{path}:{}", env::var("PATH").unwrap_or_default());
        }
        let mut command = self.command(program);
        command.env_clear().envs([("PATH", &*path), ("CNI_PATH", Self::PLUGIN_DIR), ("CNI_COMMAND", verb)]);
        Call { label: format!("{plugin} {verb}"), command }
    }
}

/// A call that has not been made yet.
#[must_use]
pub struct Call {
    label: String,
    command: Command,
}

impl Call {
    /// A call of any program. `label` names it in a failure.
    pub fn of(label: String, command: Command) -> Self {
        Self { label, command }
    }

    /// Sets the variables that describe a pod.
    pub fn about(self, pod: &Pod) -> Self {
        self.env("CNI_CONTAINERID", &pod.id)
            .env("CNI_IFNAME", &pod.ifname)
            .env("CNI_NETNS", &pod.netns_path)
            .env("CNI_ARGS", &pod.args)
    }

    /// Sets one variable.
    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.command.env(name, value);
        self
    }

    /// Unsets one variable.
    pub fn without(mut self, name: &str) -> Self {
        self.command.env_remove(name);
        self
    }

    /// Runs the plugin with a configuration.
    pub fn send(self, config: &Value) -> Reply {
        self.send_bytes(config.to_string().as_bytes())
    }

    /// Runs the plugin with anything at all on its stdin.
    pub fn send_bytes(mut self, input: &[u8]) -> Reply {
        self.command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = self.command.spawn().expect("nsenter starts");
        let mut stdin = child.stdin.take().expect("stdin is piped");
        let output = thread::scope(|scope| {
            // A plugin may answer without reading everything, so a broken pipe is no failure.
            scope.spawn(move || stdin.write_all(input).ok());
            child.wait_with_output().expect("the plugin is our child")
        });
        Reply { label: self.label, output }
    }
}

/// What a plugin answered.
#[must_use = "say whether it should succeed or fail"]
pub struct Reply {
    label: String,
    output: Output,
}

impl Reply {
    /// Whether the plugin exited with status 0.
    pub fn is_success(&self) -> bool {
        self.output.status.success()
    }

    /// Panics unless the call succeeded. Returns the result, or null if it printed none.
    #[track_caller]
    pub fn succeeds(self) -> Value {
        assert!(self.is_success(), "expected success, but {self}");
        self.printed()
    }

    /// Panics unless the call failed with `code` and a message that mentions each of `words`. Returns the error.
    #[track_caller]
    pub fn fails(self, code: u32, words: &[&str]) -> Value {
        let error = self.printed();
        // Runtimes show `msg` and `details` together.
        let message = ["msg", "details"].map(|key| error[key].as_str().unwrap_or_default()).join("; ");
        let as_expected = error["code"] == code && words.iter().all(|word| message.contains(word));
        assert!(!self.is_success() && as_expected, "expected code {code} and the words {words:?}, but {self}");
        error
    }

    #[track_caller]
    fn printed(&self) -> Value {
        if self.output.stdout.is_empty() {
            return Value::Null;
        }
        match serde_json::from_slice(&self.output.stdout) {
            Ok(value) => value,
            Err(error) => panic!("expected JSON ({error}), but {self}"),
        }
    }
}

impl fmt::Display for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Output { status, stdout, stderr } = &self.output;
        let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8_lossy(bytes));
        write!(f, "{} ended with {status}\n{stdout}\n{stderr}", self.label)
    }
}
