use policy::{Isolation, Port, World, files};
use serde_json::{Value, json};

use super::*;

/// Each pod's name, its workload, and its labels. Its address ends in its position.
fn pods() -> Vec<(&'static str, &'static str, Value)> {
    vec![
        ("shop/web-1", "Deployment/web", json!({"app": "shop", "pod-template-hash": "1", "version": "1"})),
        ("shop/db-0", "StatefulSet/db", json!({"app": "shop", "tier": "no", "role": "primary"})),
        ("shop/db-1", "StatefulSet/db", json!({"app": "shop", "tier": "no", "role": "replica"})),
        ("shop/bare", "Pod/bare", json!({})),
        ("kube-system/dns", "Deployment/coredns", json!({"k8s-app": "kube-dns"})),
        ("123/web", "Deployment/web", json!({"app": "shop", "1e3": "0x1"})),
    ]
}

fn address(position: usize) -> String {
    if position < pods().len() { format!("10.0.0.{position}") } else { format!("192.0.2.{position}") }
}

fn flow(from: usize, to: usize, port: u16) -> Flow {
    let mut line =
        json!({"time": "", "verdict": "allowed", "protocol": if port == 53 { "udp" } else { "tcp" }, "port": port});
    for (end, position) in [("from", from), ("to", to)] {
        line[end] = address(position).into();
        if let Some((pod, workload, labels)) = pods().get(position) {
            line[format!("{end}Pod")] = json!(pod);
            line[format!("{end}Workload")] = json!(workload);
            line[format!("{end}Labels")] = labels.clone();
        }
    }
    serde_json::from_value(line).unwrap()
}

fn suggestion(flows: &[Flow]) -> Result<String> {
    suggest("shop", &Evidence { flows, pods: &[], period: "during 5m", gaps: &[] })
}

#[test]
fn what_was_seen_is_allowed_in_the_next_version_and_nothing_else() {
    let seen = [(0, 1, 5432), (2, 1, 5432), (0, 4, 53), (5, 0, 80), (9, 0, 80), (3, 8, 443)];
    let mut flows = Vec::from(seen.map(|(from, to, port)| flow(from, to, port)));
    flows.push(Flow { verdict: Verdict::Denied, ..flow(3, 1, 5432) });
    let text = suggestion(&flows).unwrap();
    assert!(text.contains("6 flows that namespace shop had during 5m") && text.contains("1 that policy has denied"));
    assert_eq!(text.matches("kind: NetworkPolicy").count(), 4, "{text}");

    let mut world = World::new(Isolation::NetworkPolicy);
    world.lay_over(files::read("suggested", text.as_bytes()).unwrap());
    for (position, (pod, _, mut labels)) in pods().into_iter().enumerate() {
        (labels["pod-template-hash"], labels["version"]) = (json!("2"), json!("2"));
        let (namespace, name) = pod.split_once('/').unwrap();
        let metadata = json!({"namespace": namespace, "name": name, "labels": labels});
        let pod = json!({"kind": "Pod", "metadata": metadata, "status": {"podIPs": [{"ip": address(position)}]}});
        world.lay_over(files::read("pod", pod.to_string().as_bytes()).unwrap());
    }
    // The two pods of the database stand for each other.
    let workload = |position| if position == 2 { 1 } else { position };
    for (from, to) in (0..10).flat_map(|from| (0..10).map(move |to| (from, to))) {
        for port in [53, 80, 443, 5432].into_iter().filter(|_| from != to && from.min(to) < 4) {
            let [client, server] = [from, to].map(|it| world.party(&address(it)).unwrap());
            let is_allowed =
                world.explain(&client, &server, Port { protocol: Protocol::Tcp, number: port }).unwrap().is_allowed;
            let was_seen =
                seen.iter().any(|it| (workload(it.0), workload(it.1), it.2) == (workload(from), workload(to), port));
            assert_eq!(is_allowed, was_seen, "{client} to {server} on {port} under\n{text}");
        }
    }
}

#[test]
fn without_a_flow_nothing_is_closed() {
    let probe = Flow { from_node: Some("a".into()), to_node: Some("a".into()), ..flow(9, 0, 80) };
    let ping = Flow { port: None, protocol: None, ..flow(0, 1, 1) };
    assert!(suggestion(&[probe, ping, flow(5, 4, 53)]).unwrap_err().to_string().contains("no flow to allow"));
}

#[test]
fn names_and_labels_stay_text() {
    let awkward = "a\"}\n---\nkind: Secret\u{2028}";
    let labels = Some([(awkward.into(), awkward.into())].into());
    let twin =
        Flow { from_labels: labels.clone(), to_labels: labels, from_workload: Some(awkward.into()), ..flow(0, 1, 80) };
    let text = suggestion(&[twin]).unwrap();
    assert!(text.contains("share its rules") && !text.contains(['\u{2028}']), "{text}");
    assert_eq!(files::read("suggested", text.as_bytes()).unwrap().len(), 2, "{text}");
}
