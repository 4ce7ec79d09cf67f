//! Writing NetworkPolicies as a person would.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;

use super::{Peer, Ports, Rules};

/// What YAML 1.1, which kubectl reads, takes for something other than text.
const KEYWORDS: [&str; 9] = ["y", "n", "yes", "no", "on", "off", "true", "false", "null"];

/// Text that stays text, in quotes only where it needs them.
pub fn scalar(text: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-._/".contains(c);
    let starts_well = text.starts_with(|c: char| c.is_ascii_alphabetic());
    if starts_well && text.chars().all(is_plain) && !KEYWORDS.contains(&text.to_lowercase().as_str()) {
        return text.into();
    }
    let escape = |c: char| if is_plain(c) || c == ':' { c.to_string() } else { format!("\\U{:08x}", u32::from(c)) };
    format!("\"{}\"", String::from_iter(text.chars().map(escape)))
}

/// A policy that isolates in the directions that have rules, or with none in both.
pub fn policy(namespace: &str, name: &str, selector: &str, [egress, ingress]: &[Rules; 2]) -> String {
    let mut types = [("Ingress", ingress), ("Egress", egress)].to_vec();
    types.retain(|(_, rules)| !rules.is_empty() || ingress.is_empty() && egress.is_empty());
    let mut lines = vec![
        "apiVersion: networking.k8s.io/v1".to_owned(),
        "kind: NetworkPolicy".into(),
        format!("metadata: {{name: {name}, namespace: {}}}", scalar(namespace)),
        "spec:".into(),
        format!("  podSelector: {selector}"),
        format!("  policyTypes: [{}]", Vec::from_iter(types.iter().map(|(kind, _)| *kind)).join(", ")),
    ];
    for (key, peers_key, rules) in [("ingress", "from", ingress), ("egress", "to", egress)] {
        lines.extend((!rules.is_empty()).then(|| format!("  {key}:")));
        let mut by_ports = BTreeMap::<&Ports, BTreeSet<&Peer>>::new();
        rules.iter().for_each(|(peer, ports)| _ = by_ports.entry(ports).or_default().insert(peer));
        for (ports, peers) in by_ports {
            lines.push(format!("    - {peers_key}:"));
            lines.extend(peer_lines(namespace, &peers).into_iter().map(|line| format!("        {line}")));
            let ports = ports.iter().map(|(port, protocol)| format!("{{port: {port}, protocol: {protocol}}}"));
            lines.push(format!("      ports: [{}]", Vec::from_iter(ports).join(", ")));
        }
    }
    lines.join("\n") + "\n"
}

fn peer_lines(own_namespace: &str, peers: &BTreeSet<&Peer>) -> Vec<String> {
    let (mut lines, mut blocks) = (Vec::new(), Vec::new());
    for peer in peers {
        match peer {
            Peer::Address(address) => blocks.push(IpNet::from(*address)),
            Peer::Pods(namespace, selector) if namespace == own_namespace => {
                lines.push(format!("- podSelector: {selector}"))
            }
            Peer::Pods(namespace, selector) => {
                let label = format!("kubernetes.io/metadata.name: {}", scalar(namespace));
                lines.push(format!("- namespaceSelector: {{matchLabels: {{{label}}}}}"));
                lines.push(format!("  podSelector: {selector}"));
            }
        }
    }
    lines.extend(
        IpNet::aggregate(&blocks).iter().map(|block| format!("- ipBlock: {{cidr: {}}}", scalar(&block.to_string()))),
    );
    lines
}
