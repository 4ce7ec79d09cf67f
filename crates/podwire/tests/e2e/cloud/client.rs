//! Tokens and TLS.

use serde_json::json;
use testkit::daemon::Daemon;
use testkit::harness::{Test, eventually};

use super::support::{FROM_CLUSTER, Rig};
use crate::controller::support::api_server;

pub fn tests() -> Vec<Test> {
    testkit::tests![
        a_token_is_shared_and_renewed_before_it_ends,
        a_refused_token_is_replaced,
        only_a_trusted_server_gets_a_request
    ]
}

fn a_token_is_shared_and_renewed_before_it_ends() {
    let rig = Rig::with(api_server(), &["--token-seconds=4".into()]);
    rig.join("a", &[], &[]);
    let _controller = rig.start(&format!("{FROM_CLUSTER} --cloud-resync-period 100ms"));
    eventually("there is a third token", || rig.calls("token") >= 3);
    assert!(rig.calls("instances") > 2 * rig.calls("token") && rig.calls("unauthorised") == 0);
}

fn a_refused_token_is_replaced() {
    let rig = Rig::up();
    rig.set_faults(&[("token", "503", 2)]);
    let controller = rig.start(FROM_CLUSTER);
    for name in ["a", "b"] {
        rig.join(name, &[], &[]);
        rig.ready(name);
        rig.change(json!({"revoke": true}));
    }
    assert!(rig.calls("token") == 4 && !controller.log().contains("secret"));
}

fn only_a_trusted_server_gets_a_request() {
    let cluster = api_server();
    let file = |name| cluster.kubeconfig().with_file_name(name).display().to_string();
    let (certificate, key, authority) = (file("double.crt"), file("double.key"), file("ca.crt"));
    cluster.host("control").run(&format!(
        "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=double -out {certificate} \
         -keyout {key} -CA {authority} -CAkey {} -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1",
        file("ca.key")
    ));
    let flags = ["--tls".into(), certificate, key];
    let rig = Rig::with(cluster, &flags);
    rig.join("a", &[], &[]);
    let mut command = rig.command(
        &rig.cluster.kubeconfig(),
        &format!("https://{}", rig.double.await_log("TLS is on ")),
        FROM_CLUSTER,
    );
    let netns = rig.cluster.host("control").netns();

    let distrustful = Daemon::start(&netns, &mut command);
    rig.assert_held_up("a", "", "CIDRNotAvailable", &["certificate"]);
    assert_eq!(rig.calls("instances"), 0);
    drop(distrustful);
    let _controller = Daemon::start(&netns, command.env("SSL_CERT_FILE", authority));
    rig.ready("a");
}
