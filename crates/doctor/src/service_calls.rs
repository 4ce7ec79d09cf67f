//! Calling the two Services that every cluster has, from this node.

use std::net::SocketAddr;
use std::time::Duration;

use kernel::Knock;

use crate::{Finding, Report, Severity, in_parallel};

/// Enough for TCP to send a lost SYN again.
pub const PATIENCE: Duration = Duration::from_millis(1500);
/// Each may get another backend.
const QUERIES: usize = 6;
/// A query for the address of `kubernetes.default.svc.cluster.local`. In another domain a refusal comes, which will do.
const QUERY: &[u8] = b"pw\0\0\0\x01\0\0\0\0\0\0\x0akubernetes\x07default\x03svc\x07cluster\x05local\0\0\x01\0\x01";
pub const PROXY_CURE: &str = "see the log of this node's kube-proxy, or with --services that of its agent";

pub fn call_services(addresses: &[SocketAddr]) -> Vec<Finding> {
    let mut report = Report::new("services");
    for (address, knock) in addresses.iter().zip(in_parallel(addresses, |address| Knock::tcp(*address, PATIENCE))) {
        let service = format!("the Service kubernetes at {address}");
        match knock {
            Knock::Answered => report.add(Severity::Ok, format!("{service} answers"), None),
            _ => report.fault(format!("{service} does not answer"), PROXY_CURE),
        }
    }
    report.findings
}

pub fn query_resolvers(addresses: &[SocketAddr]) -> Vec<Finding> {
    let mut report = Report::new("dns");
    let all = in_parallel(addresses, |address| in_parallel([address; QUERIES], |it| Knock::udp(*it, QUERY, PATIENCE)));
    for (address, knocks) in addresses.iter().zip(all) {
        let resolver = format!("the cluster's DNS at {}", address.ip());
        let cure = "see `kubectl --namespace kube-system get pods --selector k8s-app=kube-dns`, and those pods' logs";
        match knocks.iter().filter(|knock| **knock == Knock::Answered).count() {
            QUERIES => report.add(Severity::Ok, format!("{resolver} answers"), None),
            0 => report.fault(format!("{resolver} does not answer"), cure),
            _ => report.fault(format!("{resolver} answers only some queries"), cure),
        }
    }
    report.findings
}
