//! Debian's kernel, which has an older verifier, no tcx, and IPVS.

use testkit::cluster::retry;
use testkit::guest::Guest;
use testkit::harness::{Need, Test};

use super::flow::{Flow, transfer};
use crate::encryption::site::Site;
use crate::services::objects::{Service, TARGET_PORT};

pub fn tests() -> Vec<Test> {
    testkit::tests![it_works_by_tc_and_with_ipvs.needs(Need::Guest).needs(Need::Program("ipvsadm"))]
}

fn it_works_by_tc_and_with_ipvs() {
    Guest::run(|guest| {
        let site = Site::new(guest);
        let nodes = [site.node(1, 1), site.node(2, 2)];
        nodes.iter().for_each(|node| node.start(""));
        nodes.iter().for_each(|node| _ = node.await_log("ready for pods"));
        let [client, server] = nodes.each_ref().map(|node| node.pod());
        let hosts = nodes.each_ref().map(|node| testkit::Netns::clone(&node.host));

        // As kube-proxy sets it up.
        let (service, backend) = (Service::new(1, []).cluster_ip(0), server.addresses[0]);
        nodes[0].host.sh(&format!(
            "modprobe -a ip_vs ip_vs_rr; sysctl -qw net.ipv4.vs.conntrack=1; ip link add kube-ipvs0 type dummy
             ip address add {} dev kube-ipvs0
             for it in -t -u; do ipvsadm -A $it {service} -s rr; ipvsadm -a $it {service} -r {backend}:{TARGET_PORT} -m; done",
            service.ip()
        ));
        let flows = [service, (server.addresses[1], TARGET_PORT).into()].map(|to| Flow::both(&client, to, &server));
        for flow in flows.as_flattened() {
            flow.await_fast(&hosts);
            if let Flow::Tcp(ends) = flow {
                transfer(ends, 5);
            }
        }
        assert_eq!(nodes[0].report("status")["fastPath"]["hook"], "tc");

        nodes[0].serve("");
        flows[0][0].await_fast(&hosts);
        assert_eq!(nodes[0].host.sh("tc filter show dev eth0 ingress").matches("direct-action").count(), 1);
        nodes[0].serve("--fast-path=off");
        retry("the queues have gone", || {
            let queues = nodes[0].host.sh("tc qdisc show");
            if queues.contains("clsact") { Err(queues) } else { Ok(()) }
        });
        flows[0][0].await_slow(&hosts[0]);
    });
}
