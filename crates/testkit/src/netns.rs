//! A network namespace, changed and observed through the usual tools, which share no code with podwire.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::Command;
use std::{panic, thread};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use serde_json::Value;

/// A network namespace. It is only a path, so it does not keep the namespace alive.
#[derive(Clone, Debug)]
pub struct Netns {
    path: PathBuf,
}

impl Netns {
    /// The namespace that the file at `path` stands for.
    pub fn at(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into() }
    }

    /// Runs `work` on a thread inside the namespace. Sockets and processes that it makes stay there.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let file = File::open(&self.path).expect("the namespace exists");
        let inside = || {
            move_into_link_name_space(file.as_fd(), Some(LinkNameSpaceType::Network)).expect("setns is allowed");
            work()
        };
        thread::scope(|scope| scope.spawn(inside).join()).unwrap_or_else(|cause| panic::resume_unwind(cause))
    }

    /// Runs a command line, split at white space, that must succeed, and returns what it printed.
    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        let mut words = line.split_whitespace();
        let mut command = Command::new(words.next().expect("the line names a program"));
        command.args(words);
        self.enter(|| stdout_of(&mut command))
    }

    /// As [`run`](Self::run), for a command that prints JSON.
    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        let text = self.run(line);
        serde_json::from_str(&text).unwrap_or_else(|error| panic!("`{line}`: {error}: {text}"))
    }

    /// Reads a sysctl, named by its path under `/proc/sys/net`.
    pub fn sysctl(&self, name: &str) -> String {
        let value = self.enter(|| fs::read_to_string(format!("/proc/sys/net/{name}")));
        value.unwrap_or_else(|error| panic!("{name}: {error}")).trim().to_owned()
    }

    /// Writes a sysctl, named by its path under `/proc/sys/net`.
    pub fn set_sysctl(&self, name: &str, value: &str) {
        self.enter(|| fs::write(format!("/proc/sys/net/{name}"), value))
            .unwrap_or_else(|error| panic!("{name}: {error}"));
    }

    /// The names of all links, sorted.
    pub fn link_names(&self) -> Vec<String> {
        let table = self.enter(|| fs::read_to_string("/proc/thread-self/net/dev")).expect("procfs is mounted");
        sorted(table.lines().filter_map(|line| Some(line.split_once(':')?.0.trim().to_owned())))
    }

    /// Whether there is a link of this name.
    pub fn has_link(&self, name: &str) -> bool {
        self.link_names().iter().any(|link| link == name)
    }

    /// One link and its addresses, in detail.
    #[track_caller]
    pub fn link(&self, name: &str) -> Link {
        Link(self.json(&format!("ip -j -d address show dev {name}"))[0].take())
    }

    /// The routes of both families as `ip` prints them, sorted, less those that the kernel adds to every link.
    pub fn routes(&self) -> Vec<String> {
        let is_automatic = |route: &str| route.contains("table local") || route.starts_with("fe80::/64");
        let table = self.run("ip -o route show table all");
        sorted(
            table
                .lines()
                .filter(|route| !is_automatic(route))
                .map(|route| route.replace("pref medium", ""))
                .map(|route| route.split_whitespace().collect::<Vec<_>>().join(" ")),
        )
    }

    /// The options of a link's token bucket filter, if it has one: `rate` and `burst` are in bytes.
    pub fn token_bucket(&self, link: &str) -> Option<Value> {
        let qdiscs = self.json(&format!("tc -j qdisc show dev {link}"));
        items(&qdiscs).iter().find(|qdisc| qdisc["kind"] == "tbf").map(|qdisc| qdisc["options"].clone())
    }

    /// The nftables ruleset, as text. Counters are left out, since the kernel's own packets move them at any time.
    pub fn ruleset(&self) -> String {
        self.run("nft --stateless list ruleset")
    }
}

/// A link as `ip -j -d address` describes it. Index it as JSON for anything without a method.
#[derive(Debug)]
pub struct Link(Value);

impl Link {
    /// Whether the link has a flag such as `UP` or `PROMISC`.
    pub fn is(&self, flag: &str) -> bool {
        items(&self["flags"]).iter().any(|set| set == flag)
    }

    /// Its addresses with their prefix lengths, sorted, less the link-local ones.
    pub fn addresses(&self) -> Vec<String> {
        let routable = items(&self["addr_info"]).iter().filter(|address| address["scope"] != "link");
        sorted(routable.map(|address| format!("{}/{}", text(&address["local"]), address["prefixlen"])))
    }

    /// Whether any of its addresses is still waiting for duplicate address detection.
    pub fn is_tentative(&self) -> bool {
        items(&self["addr_info"]).iter().any(|address| address["tentative"] == true)
    }
}

impl std::ops::Deref for Link {
    type Target = Value;

    fn deref(&self) -> &Value {
        &self.0
    }
}

/// The items of a JSON list. An absent list has none.
pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// The text of a JSON string.
#[track_caller]
pub fn text(string: &Value) -> &str {
    string.as_str().unwrap_or_else(|| panic!("{string} is not a string"))
}

pub(crate) fn sorted(names: impl Iterator<Item = String>) -> Vec<String> {
    let mut names: Vec<_> = names.collect();
    names.sort();
    names
}

pub(crate) fn stdout_of(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}: {}", output.status, String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}
