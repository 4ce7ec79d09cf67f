//! Watching some traffic, and applying the policies that are made from it.

use std::io::{BufRead, BufReader};
use std::net::UdpSocket;
use std::process::Stdio;
use std::time::Duration;

use serde_json::Value;
use testkit::cluster::retry;
use testkit::text;

use super::faults::await_connection;
use super::laptop::Laptop;
use crate::controller::assert_mentions;
use crate::web::{self, PORT};

/// What each command prints while `traffic` runs.
fn watch<const N: usize>(laptop: &Laptop<'_>, lines: [&str; N], traffic: impl FnOnce()) -> [String; N] {
    let start = |line| {
        laptop.command(&format!("{line} --duration 8s")).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    };
    let mut children = lines.map(start);
    for child in &mut children {
        let mut first = String::new();
        BufReader::new(child.stderr.as_mut().unwrap()).read_line(&mut first).unwrap();
        assert_mentions(&first, &["watching 2 of 2 nodes for 8s"]);
    }
    traffic();
    children.map(|child| {
        let output = child.wait_with_output().unwrap();
        assert!(output.status.success(), "{output:?}");
        let printed = String::from_utf8(output.stdout).unwrap();
        println!("{printed}");
        printed
    })
}

/// Those from a pod.
fn summaries(lines: &str) -> Vec<String> {
    let flows = lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let summary = |flow: Value| {
        let keys = ["verdict", "fromPod", "toPod", "port", "service", "direction", "policy"];
        keys.map(|key| flow[key].to_string().replace('"', "").replace("null", "-")).join(" ")
    };
    let mut all = Vec::from_iter(
        flows.filter(|flow| flow["fromPod"].is_string() && text(&flow["time"]).ends_with('Z')).map(summary),
    );
    all.sort();
    all
}

pub fn check(laptop: &Laptop<'_>) {
    let Laptop { near, far, site, .. } = laptop;
    let (cluster, outside) = (&site.cluster, (site.cluster.host("outside").addresses()[0], PORT));
    let service = (web::addresses(cluster, "service/far", ".spec.clusterIPs[*]")[0], PORT);
    let work = || {
        (0..3).for_each(|_| await_connection(near, service, true));
        await_connection(far, outside, true);
        let socket = near.netns.enter(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(1))).unwrap();
        retry("DNS answers", || {
            socket.send_to(&[0], laptop.resolver).and_then(|_| socket.recv(&mut [0])).map_err(|it| it.to_string())
        });
    };
    // What earlier scenarios have left is to be out of the way.
    ["node1", "node2"].iter().for_each(|node| _ = cluster.host(node).try_run("conntrack -D -p udp"));
    let [seen, suggested] = watch(laptop, ["flows --output json", "policy suggest --namespace default"], work);
    assert_eq!(
        summaries(&seen),
        [
            "allowed default/far - 80 - - -",
            "allowed default/near default/far 53 kube-system/kube-dns - -",
            "allowed default/near default/far 80 default/far - -",
        ]
    );
    assert_mentions(
        &suggested,
        &["during 8s", "podwire/policy-audit=true", "{port: 53, protocol: TCP}", "198.51.100.2/32"],
    );
    let file = cluster.kubeconfig().with_file_name("flows.jsonl");
    std::fs::write(&file, format!("\u{feff}{}", seen.replace('\n', "\r\n"))).unwrap();
    let (from_file, _) = laptop.run(&format!("policy suggest --namespace default --flows {}", file.display()));
    assert_eq!(from_file.split_once("---").unwrap().1, suggested.split_once("---").unwrap().1);

    cluster.try_kubectl(["apply", "--validate=strict", "--filename=-"], &suggested).unwrap();
    await_connection(far, (near.addresses[0], PORT), false);
    await_connection(near, outside, false);
    let [seen, denied] = watch(laptop, ["flows --namespace default --output json", "flows"], || {
        work();
        await_connection(near, outside, false);
    });
    let seen = summaries(&seen);
    for expected in [
        "allowed default/near default/far 80 default/far ingress default/suggested-far",
        "allowed default/far - 80 - egress default/suggested-far",
        "denied default/far default/near 80 - egress default/suggested-default-deny, default/suggested-far",
        "denied default/near - 80 - egress default/suggested-default-deny, default/suggested-near",
    ] {
        assert!(seen.iter().filter(|line| *line == expected).count() == 1, "{expected} is not once in {seen:#?}");
    }
    assert_mentions(&denied, &["denied   default/near (", "through svc/default/far, at ingress by NetworkPolicy"]);
    retry("nothing is left running", || match cluster.host("node1").try_run("pgrep -af 'podwire answe[r]'") {
        Ok(running) => Err(running),
        Err(_) => Ok(()),
    });
}
