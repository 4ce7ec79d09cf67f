//! Where a daemon serves its health, and the probes that ask there.

use std::fmt;

use serde_json::{Value, json};

use crate::FlagError;

pub const FLAG: &str = "--metrics-bind-address";

/// A value of `--metrics-bind-address` that a probe can find.
#[derive(Clone, Debug)]
pub struct StatusAddress {
    /// As it was written: empty, `localhost`, an IPv4 address, or an IPv6 address in brackets.
    host: String,
    port: u16,
}

impl StatusAddress {
    /// Reads a value that the daemons accept. It is `None` if they would serve nowhere.
    pub fn new(text: &str) -> Result<Option<Self>, FlagError> {
        let Some((host, port)) = text.rsplit_once(':') else { return Ok(None) };
        match port.parse() {
            Ok(port @ 1..) => Ok(Some(Self { host: host.to_owned(), port })),
            _ => Err(FlagError { flag: FLAG, problem: "probes need a fixed port; use one from 1 to 65535".into() }),
        }
    }

    pub(crate) fn next_port(&self) -> Result<Self, FlagError> {
        let problem = "the controller takes the next port, and there is none; use a lower one";
        let port = self.port.checked_add(1).ok_or_else(|| FlagError { flag: FLAG, problem: problem.into() })?;
        Ok(Self { host: self.host.clone(), port })
    }

    /// It is patient, because a restart does not cure an overloaded node.
    pub(crate) fn liveness_probe(&self) -> Value {
        json!({"httpGet": self.request("/healthz"), "timeoutSeconds": 5, "failureThreshold": 6})
    }

    pub(crate) fn readiness_probe(&self) -> Value {
        json!({"httpGet": self.request("/readyz"), "timeoutSeconds": 5, "periodSeconds": 5})
    }

    fn request(&self, path: &str) -> Value {
        // With no host the kubelet would ask the node's address, whose family the daemon may not be listening on.
        let host = match self.host.trim_matches(['[', ']']) {
            "" | "localhost" | "0.0.0.0" => "127.0.0.1",
            "::" => "::1",
            address => address,
        };
        json!({"host": host, "port": self.port, "path": path})
    }
}

impl fmt::Display for StatusAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}
