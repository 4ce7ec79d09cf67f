"""A node as flannel sets it up, made by hand: a bridge, routes or VXLAN, and rules in iptables."""

CLUSTER_RANGES = {4: "10.244.0.0/16", 6: "fd00:244::/56"}
LENGTHS = {4: 24, 6: 64}
MTU = 1450


def prefix(number: int, family: int) -> str:
    return f"10.244.{number}." if family == 4 else f"fd00:244:0:{number}::"


def pod_range(number: int, family: int) -> str:
    return f"{prefix(number, family)}0/{LENGTHS[family]}"


def node_address(number: int, family: int) -> str:
    return f"192.0.2.{number}" if family == 4 else f"2001:db8:1::{number}"


def node(number: int, pods: list[str]) -> str:
    """A script that makes the bridge, the rules and the pods, which get the addresses from 2 on."""
    lines = [
        "sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1",
        "sysctl -qw net.bridge.bridge-nf-call-iptables=1 net.bridge.bridge-nf-call-ip6tables=1",
        f"ip link add cni0 mtu {MTU} up type bridge",
    ]
    for pod in pods:
        lines += [
            f"ip netns add {pod}",
            f"ip link add {pod} mtu {MTU} master cni0 up type veth peer name eth0 mtu {MTU} netns {pod}",
            f"bridge link set dev {pod} hairpin on",
            f"ip -netns {pod} link set eth0 up",
        ]
    for family, cluster in CLUSTER_RANGES.items():
        start, length, own = prefix(number, family), LENGTHS[family], pod_range(number, family)
        lines.append(f"ip address add {start}1/{length} dev cni0")
        for last, pod in enumerate(pods, 2):
            lines.append(f"ip -netns {pod} address add {start}{last}/{length} dev eth0")
            lines.append(f"ip -netns {pod} route add default via {start}1")
        multicast = "224.0.0.0/4" if family == 4 else "ff00::/8"
        rules = [
            "-t nat -N FLANNEL-POSTRTG",
            "-t nat -A POSTROUTING -j FLANNEL-POSTRTG",
            "-t nat -A FLANNEL-POSTRTG -m mark --mark 0x4000/0x4000 -j RETURN",
            f"-t nat -A FLANNEL-POSTRTG -s {own} -d {cluster} -j RETURN",
            f"-t nat -A FLANNEL-POSTRTG -s {cluster} -d {own} -j RETURN",
            f"-t nat -A FLANNEL-POSTRTG ! -s {cluster} -d {own} -j RETURN",
            f"-t nat -A FLANNEL-POSTRTG -s {cluster} ! -d {multicast} -j MASQUERADE --random-fully",
            f"-t nat -A FLANNEL-POSTRTG ! -s {cluster} -d {cluster} -j MASQUERADE --random-fully",
            "-N FLANNEL-FWD",
            "-A FORWARD -j FLANNEL-FWD",
            f"-A FLANNEL-FWD -s {cluster} -j ACCEPT",
            f"-A FLANNEL-FWD -d {cluster} -j ACCEPT",
        ]
        program = "iptables-nft" if family == 4 else "ip6tables-nft"
        lines += [f"{program} {rule}" + (" -m comment --comment flanneld" if "-A" in rule else "") for rule in rules]
    return "\n".join(lines)


def route(number: int, peer: int, by_tunnel: bool) -> str:
    """A script that leads to the peer's pods. flannel has a tunnel for each family."""
    lines = []
    for family in CLUSTER_RANGES:
        link, gateway = "flannel.1" if family == 4 else "flannel-v6.1", f"{prefix(peer, family)}0"
        own_mac, peer_mac = (f"02:00:00:00:0{family}:0{end}" for end in (number, peer))
        if not by_tunnel:
            lines.append(f"ip route replace {pod_range(peer, family)} via {node_address(peer, family)}")
            continue
        lines += [
            f"ip link add {link} address {own_mac} up type vxlan id 1 dstport 8472 dev lan nolearning "
            f"local {node_address(number, family)}",
            f"ip address add {prefix(number, family)}0 dev {link}",
            f"ip neighbour add {gateway} lladdr {peer_mac} dev {link}",
            f"bridge fdb add {peer_mac} dev {link} dst {node_address(peer, family)}",
            f"ip route replace {pod_range(peer, family)} via {gateway} dev {link} onlink",
        ]
    return "\n".join(lines)
