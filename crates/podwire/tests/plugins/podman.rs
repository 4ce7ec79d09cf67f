//! Real podman, with its CNI backend and no plugins but ours.

use testkit::Family::V4;
use testkit::cluster::{busybox_dir, retry};
use testkit::harness::{Need, Test};

use crate::support::*;

const SETTINGS: &str = r#"
[containers]
default_ulimits = []
default_sysctls = []
cgroups = "disabled"
[engine]
cgroup_manager = "cgroupfs"
events_logger = "none"
lock_type = "file"
runtime = "crun"
[network]
network_backend = "cni"
cni_plugin_dirs = ["/run/plugins"]
network_config_dir = "/run/networks"
"#;

pub fn tests() -> Vec<Test> {
    testkit::tests![
        a_containers_published_port_gets_through_a_closed_firewall
            .needs(Need::Program("podman"))
            .needs(Need::Reference)
            .within(std::time::Duration::from_secs(90))
    ]
}

fn a_containers_published_port_gets_through_a_closed_firewall() {
    let host = host();
    host.write("/run/containers.conf", SETTINGS);
    host.write("/run/image/www/index.html", "served by a container");
    host.sh(&format!(
        "mount -t cgroup2 -o ro none /sys/fs/cgroup; cp -a {}/bin /run/image; mkdir /run/networks; iptables-nft -P FORWARD DROP",
        busybox_dir().display()
    ));
    let podman = "CONTAINERS_CONF=/run/containers.conf podman --storage-driver vfs";
    let run = format!("{podman} run --rm --name web --publish 8080:80 --rootfs /run/image /bin/httpd -f -h /www");
    let container = spawn(&host, "env", run.split(' '));

    let fetch = format!(
        "nsenter --net=/run/netns/outside timeout 2 /run/image/bin/wget -qO- -Y off http://{}:8080 || true",
        host.address(V4)
    );
    retry("the page is served", || {
        (host.sh(&fetch) == "served by a container").then_some(()).ok_or_else(|| container.log())
    });
    assert_eq!(host.leases("podman").len(), 1);
    host.sh(&format!("{podman} rm --force --time 0 web"));
    host.assert_clean();
}
