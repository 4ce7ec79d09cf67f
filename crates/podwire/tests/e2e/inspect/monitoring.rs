//! The chart's alert rules and dashboard.

use std::process::Command;

use testkit::cluster::{busybox_dir, retry, tools_dir};

use crate::agent::site::Site;

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/helm/podwire/monitoring");
const MANUAL: &str = include_str!("../../../../../docs/monitoring.md");

pub fn check(site: &Site) {
    let mut promtool = Command::new(tools_dir().join("prometheus/usr/bin/promtool"));
    let tested = promtool
        .args(["test", "rules", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/inspect/alerts.yaml")])
        .output()
        .unwrap();
    assert!(tested.status.success(), "{}", String::from_utf8_lossy(&[tested.stdout, tested.stderr].concat()));

    let scrape = format!(
        "for port in 9620 9621; do {}/bin/wget -qO- -Y off http://127.0.0.1:$port/metrics; done",
        busybox_dir().display()
    );
    // Some metrics are there only once they have something to count.
    let node = site.cluster.host("node1");
    node.run(
        "ip link delete podwire0; nft 'table ip wall { chain c { type filter hook forward priority 0; drop; }; }'",
    );
    let [rules, dashboard] =
        ["alerts.yaml", "dashboard.json"].map(|name| std::fs::read_to_string(format!("{FOLDER}/{name}")).unwrap());
    serde_json::from_str::<serde_json::Value>(&dashboard).unwrap();
    let words =
        [&rules, &dashboard].into_iter().flat_map(|text| text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_'));
    let metrics = Vec::from_iter(words.filter(|word| word.starts_with("podwire_")));
    assert!(metrics.len() > 20);
    retry("every metric exists", || {
        let page = node.run(&scrape) + &site.cluster.host("node2").run(&scrape);
        let is_missing = |metric: &&&str| !page.lines().any(|line| line.split([' ', '{']).next() == Some(metric));
        metrics.iter().find(is_missing).map_or(Ok(()), |metric| Err(format!("no daemon has {metric}")))
    });
    for alert in rules.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert!(MANUAL.contains(&format!("\n### {alert}\n")), "the manual has no section for {alert}");
        assert!(rules.contains(&format!("docs/monitoring.md#{}\n", alert.to_lowercase())), "{alert} has no link");
    }
}
