//! A list of plugins, called in the order and with the input that the CNI specification gives a runtime.

use serde_json::{Map, Value, json};

use crate::{Host, Pod, Reply, items, text};

impl Host {
    /// A network on this host, from a configuration list or a lone plugin's configuration.
    pub fn network(&self, config: Value) -> Network<'_> {
        let list = match config.get("plugins") {
            Some(_) => config,
            None => json!({"cniVersion": config["cniVersion"], "name": config["name"], "plugins": [config]}),
        };
        Network { host: self, list }
    }
}

/// A configuration list on a host. Each verb stops at the first plugin that fails, and returns the last reply.
pub struct Network<'a> {
    host: &'a Host,
    list: Value,
}

impl Network<'_> {
    /// The same network under another name.
    pub fn named(mut self, name: &str) -> Self {
        self.list["name"] = name.into();
        self
    }

    /// The same network in another version of the protocol.
    pub fn speaking(mut self, version: &str) -> Self {
        self.list["cniVersion"] = version.into();
        self
    }

    /// Makes a pod and attaches it.
    #[track_caller]
    pub fn start(&self, id: &str) -> Pod {
        self.attach(self.host.pod(id))
    }

    /// Calls ADD, which must succeed, and returns the pod with its result.
    #[track_caller]
    pub fn attach(&self, mut pod: Pod) -> Pod {
        pod.result = self.add(&pod).succeeds();
        pod
    }

    /// Calls ADD, passing each plugin's result to the next. Unlike a runtime, it sends no DEL after a failure.
    #[track_caller]
    pub fn add(&self, pod: &Pod) -> Reply {
        let (last, others) = self.plugins().split_last().expect("the list has a plugin");
        let mut previous = Value::Null;
        for plugin in others {
            match self.call_about("ADD", plugin, pod, &previous) {
                reply if reply.is_success() => previous = reply.succeeds(),
                failure => return failure,
            }
        }
        self.call_about("ADD", last, pod, &previous)
    }

    /// Calls CHECK.
    pub fn check(&self, pod: &Pod) -> Reply {
        until_failure(self.plugins().iter().map(|plugin| self.call_about("CHECK", plugin, pod, &pod.result)))
    }

    /// Calls DEL, last plugin first.
    pub fn del(&self, pod: &Pod) -> Reply {
        let previous = if self.list["cniVersion"].as_str() >= Some("0.4.0") { &pod.result } else { &Value::Null };
        until_failure(self.plugins().iter().rev().map(|plugin| self.call_about("DEL", plugin, pod, previous)))
    }

    /// Calls GC with a list of the attachments that are still valid.
    pub fn gc(&self, valid: &[&Pod]) -> Reply {
        let valid: Vec<_> = valid.iter().map(|pod| json!({"containerID": pod.id, "ifname": pod.ifname})).collect();
        self.call_all("GC", &json!({"cni.dev/valid-attachments": valid}))
    }

    /// Calls STATUS.
    pub fn status(&self) -> Reply {
        self.call_all("STATUS", &json!({}))
    }

    /// Calls a verb that is about no pod, adding the keys of `extra` to each plugin's configuration.
    pub fn call_all(&self, verb: &str, extra: &Value) -> Reply {
        let call = |plugin: &Value| self.host.call(verb, text(&plugin["type"])).send(&self.config(plugin, extra));
        until_failure(self.plugins().iter().map(call))
    }

    fn call_about(&self, verb: &str, plugin: &Value, pod: &Pod, previous: &Value) -> Reply {
        let mut granted = pod.capabilities.as_object().cloned().unwrap_or_default();
        granted.retain(|name, _| plugin["capabilities"][name] == true);
        let granted = Some(granted).filter(|granted| !granted.is_empty());
        let config = self.config(plugin, &json!({"prevResult": previous, "runtimeConfig": granted}));
        self.host.call(verb, text(&plugin["type"])).about(pod).send(&config)
    }

    fn config(&self, plugin: &Value, extra: &Value) -> Value {
        let shared = json!({"cniVersion": self.list["cniVersion"], "name": self.list["name"]});
        let added = [&shared, extra].into_iter().filter_map(Value::as_object).flat_map(Map::clone);
        let mut config = plugin.as_object().cloned().expect("a plugin's configuration is an object");
        config.extend(added.filter(|(_, value)| !value.is_null()));
        config.into()
    }

    fn plugins(&self) -> &[Value] {
        items(&self.list["plugins"])
    }
}

fn until_failure(mut replies: impl Iterator<Item = Reply>) -> Reply {
    let mut reply = replies.next().expect("the list has a plugin");
    while reply.is_success()
        && let Some(next) = replies.next()
    {
        reply = next;
    }
    reply
}
