//! The configurations that most tests start from.

use std::net::IpAddr;
use std::path::Path;

use serde_json::{Value, json};
use testkit::Family::{V4, V6};
use testkit::Protocol::Tcp;
use testkit::daemon::Daemon;
use testkit::{Host, Pod, items, text};

pub const V4_SUBNET: &str = "10.80.0.0/24";
pub const V6_SUBNET: &str = "fd00:80::/64";
/// A subnet with room for the gateway and one pod.
pub const TINY_SUBNET: &str = "10.80.0.0/30";
pub const LEASES: &str = "/var/lib/cni/networks/pods";

/// The error codes of the specification, then podwire's own.
pub mod code {
    pub const VERSION: u32 = 1;
    pub const UNSUPPORTED: u32 = 2;
    pub const ENVIRONMENT: u32 = 4;
    pub const IO: u32 = 5;
    pub const DECODING: u32 = 6;
    pub const CONFIG: u32 = 7;
    pub const NETNS: u32 = 8;
    pub const TRY_AGAIN: u32 = 11;
    pub const NOT_READY: u32 = 50;
    pub const KERNEL: u32 = 100;
    pub const RANGE_FULL: u32 = 101;
    pub const CONFLICT: u32 = 102;
    pub const MISMATCH: u32 = 103;
    pub const IPAM: u32 = 104;
}

/// A host with our plugins.
pub fn host() -> Host {
    let host = Host::start();
    install_ours(&host);
    host
}

pub fn install_ours(host: &Host) {
    host.install(&testkit::binary!("podwire-cni"));
}

/// A host with the reference plugins, which speak no version after 1.0.0.
pub fn reference_host() -> Host {
    let host = Host::start();
    host.install_reference(&Vec::from_iter(
        Host::PLUGINS.into_iter().filter(|name| !["podwire", "flannel"].contains(name)),
    ));
    host
}

/// The network `pods`.
pub fn list(plugins: impl IntoIterator<Item = Value>) -> Value {
    json!({"cniVersion": "1.1.0", "name": "pods", "plugins": Vec::from_iter(plugins)})
}

/// What a runtime would send to one plugin of the network `pods`.
pub fn request(plugin: Value) -> Value {
    merge(json!({"cniVersion": "1.1.0", "name": "pods"}), plugin)
}

/// An address from each subnet, and a default route for its family.
pub fn ipam(subnets: &[&str]) -> Value {
    let ranges: Vec<_> = subnets.iter().map(|subnet| json!([{"subnet": subnet}])).collect();
    let default_route = |subnet: &&str| json!({"dst": if subnet.contains(':') { "::/0" } else { "0.0.0.0/0" }});
    json!({"type": "host-local", "ranges": ranges, "routes": Vec::from_iter(subnets.iter().map(default_route))})
}

/// A dual-stack bridge that is its pods' gateway, but for `keys`.
pub fn bridge(keys: Value) -> Value {
    merge(ptp(json!({"type": "bridge", "isGateway": true})), keys)
}

/// Dual-stack routed links, but for `keys`.
pub fn ptp(keys: Value) -> Value {
    merge(json!({"type": "ptp", "capabilities": {"ips": true}, "ipam": ipam(&[V4_SUBNET, V6_SUBNET])}), keys)
}

/// `host-local` by itself, as another vendor's plugin would call it.
pub fn host_local(keys: Value) -> Value {
    json!({
        "type": "host-local",
        "capabilities": {"ips": true, "ipRanges": true},
        "ipam": merge(json!({"type": "host-local"}), keys),
    })
}

pub fn portmap(keys: Value) -> Value {
    merge(json!({"type": "portmap", "capabilities": {"portMappings": true}}), keys)
}

pub fn bandwidth(keys: Value) -> Value {
    merge(json!({"type": "bandwidth", "capabilities": {"bandwidth": true}}), keys)
}

/// A link of the type `kind` on the uplink's own segment, but for `keys`.
pub fn on_segment(kind: &str, keys: Value) -> Value {
    let range = |subnet, start| json!([{"subnet": subnet, "rangeStart": start}]);
    let ranges = [range("192.0.2.0/24", "192.0.2.100"), range("2001:db8::/64", "2001:db8::100")];
    let routes = json!([{"dst": "0.0.0.0/0"}, {"dst": "10.9.0.0/16", "gw": "192.0.2.9"}, {"dst": "::/0"}]);
    merge(json!({"type": kind, "ipam": {"type": "host-local", "ranges": ranges, "routes": routes}}), keys)
}

/// Gives the host a link `spare0` to lend, whose other end is `spare1` outside.
pub fn add_spare_link(host: &Host) {
    host.sh("ip link add spare0 address 02:00:00:00:00:07 type veth peer name spare1 netns outside; ip -n outside link set spare1 up");
}

/// Starts a program on the host.
pub fn spawn<'a>(host: &Host, program: &str, args: impl IntoIterator<Item = &'a str>) -> Daemon {
    Daemon::start(host, host.command(program).args(args))
}

/// Lets a test write under the host's `/etc`, and not the machine's.
pub fn cover_etc(host: &Host) {
    host.sh("mkdir /run/etc /run/etc.work; mount -t overlay -o lowerdir=/etc,upperdir=/run/etc,workdir=/run/etc.work etc /etc");
}

pub const SUBNET_ENV: &str =
    "FLANNEL_NETWORK=10.42.0.0/16\nFLANNEL_SUBNET=10.42.7.1/24\nFLANNEL_MTU=1450\nFLANNEL_IPMASQ=true\n";

/// A bridge with every feature that leaves something on the host.
pub fn full_bridge() -> Value {
    bridge(json!({"bridge": "cni0", "ipMasq": true, "hairpinMode": true, "macspoofchk": true}))
}

pub fn full_ptp() -> Value {
    ptp(json!({"ipMasq": true}))
}

/// `main`, then `portmap` and `bandwidth`.
pub fn chained(main: Value) -> Value {
    list([main, portmap(json!({})), bandwidth(json!({}))])
}

/// The all-in-one equivalent of [`chained`].
pub fn merged(main: Value) -> Value {
    list([merge(
        main,
        json!({"type": "podwire", "capabilities": {"ips": true, "portMappings": true, "bandwidth": true}}),
    )])
}

/// Runs `test` on a fresh host for each list, saying which, for the sake of a failure's report.
pub fn for_each_list(lists: impl IntoIterator<Item = Value>, test: impl Fn(&Host, &testkit::Network)) {
    for list in lists {
        println!("with {list}");
        let host = host();
        test(&host, &host.network(list));
    }
}

/// Two lists that between them cover both kinds of link and both kinds of packaging.
pub fn full_lists() -> [Value; 2] {
    [chained(full_bridge()), merged(full_ptp())]
}

/// Maps a TCP port of the host to the pod's port 80.
pub fn publishing(pod: Pod, host_port: u16) -> Pod {
    pod.with("portMappings", json!([{"hostPort": host_port, "containerPort": 80, "protocol": "tcp"}]))
}

/// As [`publishing`], with a rate limit each way too.
pub fn demanding(pod: Pod, host_port: u16) -> Pod {
    let limits =
        json!({"ingressRate": 80_000_000, "ingressBurst": 800_000, "egressRate": 40_000_000, "egressBurst": 400_000});
    publishing(pod, host_port).with("bandwidth", limits)
}

/// Panics unless a [`publishing`] pod is masqueraded and answers on its host port, in both families.
#[track_caller]
pub fn assert_served(host: &Host, pod: &Pod, host_port: u16) {
    for family in [V4, V6] {
        assert_eq!(pod.reaches(&host.outside, host.outside_address(family)), host.address(family));
        host.outside.dial(Tcp, host.address(family), host_port).arrives(pod, 80);
    }
}

/// The same namespace under another container id, for tests that put no link in it.
pub fn renamed(pod: &Pod, id: &str) -> Pod {
    let mut pod = pod.interface("eth0");
    pod.id = id.to_owned();
    pod
}

/// The device that shapes what a pod sends.
#[track_caller]
pub fn ifb(pod: &Pod) -> &str {
    let mut names = items(&pod.result["interfaces"]).iter().map(|interface| text(&interface["name"]));
    names.find(|name| name.starts_with("bwp")).expect("the result lists an ifb")
}

/// The addresses in a result, with their prefix lengths.
pub fn addresses(result: &Value) -> Vec<&str> {
    items(&result["ips"]).iter().map(|ip| text(&ip["address"])).collect()
}

#[track_caller]
pub fn ip(address: &str) -> IpAddr {
    address.parse().expect("the test gives a valid address")
}

/// `base` with the top-level keys of `keys` added or replaced.
pub fn merge(mut base: Value, keys: Value) -> Value {
    let (Value::Object(into), Value::Object(keys)) = (&mut base, keys) else { panic!("only objects merge") };
    into.extend(keys);
    base
}

/// Sends bridged packets through the IP hooks, or not. Does nothing unless `br_netfilter` is loaded, since loading
/// it would change the whole machine.
pub fn set_bridge_netfilter(host: &Host, on: bool) {
    if Path::new("/proc/sys/net/bridge").exists() {
        for switch in ["bridge/bridge-nf-call-iptables", "bridge/bridge-nf-call-ip6tables"] {
            host.set_sysctl(switch, if on { "1" } else { "0" });
        }
    }
}

/// Gives plugins the iptables commands of a distribution that still defaults to the legacy backend.
pub fn use_legacy_iptables(host: &Host) {
    for family in ["iptables", "ip6tables"] {
        for suffix in ["", "-save", "-restore"] {
            let program = format!("{family}-legacy{suffix}");
            host.provide(&program, &program);
            host.provide(&program, &format!("{family}{suffix}"));
        }
    }
}
