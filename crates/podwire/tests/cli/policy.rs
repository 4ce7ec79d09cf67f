//! `podwire policy`, on files alone.

use std::process::Command;

use serde_json::json;
use testkit::Host;
use testkit::harness::Test;

use crate::support::{Judge, host, podwire};

const SHOP: &str = include_str!("fixtures/shop.yaml");

pub fn tests() -> Vec<Test> {
    testkit::tests![
        explain_names_the_rule_or_the_nearest_miss,
        no_answer_exits_2_and_says_why,
        tenants_come_before_policies,
        the_matrix_and_the_preview_sum_up,
    ]
}

fn policy(host: &Host, arguments: &str) -> Command {
    host.write("/run/shop.yaml", SHOP);
    let mut command = podwire(host, &format!("policy {arguments} -f /run/shop.yaml"));
    command.env("HOME", "/run").env_remove("KUBECONFIG").env_remove("KUBERNETES_SERVICE_HOST");
    command
}

fn explain_names_the_rule_or_the_nearest_miss() {
    let host = host();
    for (question, status, words) in [
        ("shop/web shop/db --port 5432", 0, "by rule ingress[0] of policy shop/db"),
        ("10.1.0.2 10.1.0.3 --port 5432/tcp", 0, "shop/web (10.1.0.2) -> shop/db (10.1.0.3) on 5432/TCP: allowed"),
        ("shop/web shop/db --port 5432/UDP", 1, "it opens 5432/TCP, and not 5432/UDP"),
        ("ops/backup shop/db --port 5432", 1, "with no namespaceSelector it is for namespace shop, and not ops"),
        ("shop/db 192.0.2.9 --port 443", 1, "192.0.2.9 is in the exception 192.0.2.0/28"),
        ("shop/db 192.0.2.99 --port 443", 0, "by rule egress[0] of policy shop/db"),
        ("192.0.2.1 shop/db --port 22", 0, "its own node"),
    ] {
        let said = policy(&host, &format!("explain {question}")).exits(status, &[]);
        assert!(said.contains(words), "{said}");
    }
    let report = policy(&host, "explain ops/backup shop/db --port 1 -o json").json(1);
    assert_eq!((&report["allowed"], &report["ingress"]["isolatedBy"]), (&json!(false), &json!(["shop/db"])));
}

fn no_answer_exits_2_and_says_why() {
    let host = host();
    policy(&host, "explain ops/db shop/web --port 80").exits(2, &["no pod \"ops/db\"", "did you mean shop/db?"]);
    policy(&host, "explain fd00::1 shop/web --port 80").exits(2, &["no address family in common"]);
    policy(&host, "explain shop/db shop/web --port 80/icmp").exits(2, &["/UDP"]);
    policy(&host, "explain shop/db shop/web --port 80 -f /run/none").exits(2, &["/run/none"]);
    host.write("/run/more/bad.yaml", SHOP.replace("podSelector: {matchLabels: {app: web}}", "podselector: {}"));
    let line = SHOP.lines().position(|line| line.contains("- podSelector")).unwrap() + 1;
    policy(&host, "explain shop/db shop/web --port 80 -f /run/more")
        .exits(2, &[&format!("/run/more/bad.yaml:{line}: ")]);
}

fn tenants_come_before_policies() {
    let host = host();
    let question = "explain ops/backup shop/web --port 80";
    policy(&host, question).succeeds();
    assert!(
        policy(&host, &format!("{question} --isolation multitenant")).exits(1, &[]).contains("namespace ops alone")
    );
    policy(&host, "explain ops/backup shop/db --port 80 --isolation flat").succeeds();
}

fn the_matrix_and_the_preview_sum_up() {
    let host = host();
    let matrix = "  FROM \\ TO   1 2 3\n1 ops/backup  Y . Y\n2 shop/db     . Y .\n3 shop/web    Y p Y\n\n\
        Y: every port   p: some ports   .: none\nshop/web -> shop/db: 5432/TCP\n";
    assert_eq!(policy(&host, "matrix").succeeds(), matrix);
    let preview = "shop/db\n  limits ingress to shop/db\n  limits egress from shop/db\n  leaves no way to DNS for shop/db\n\
        These limit no pod at present: ops/spare\n1 of 2 policies will bite.\n";
    assert_eq!(policy(&host, "preview").succeeds(), preview);
}
