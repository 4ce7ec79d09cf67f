"""Throughput and latency between two pods, and the same path built by hand to compare with.

One thread plays both ends. The kernel then does all the work of a packet inside the call that sends it, so the figures
are the path's cost in CPU, and do not depend on how two processes happen to be scheduled.
"""

import contextlib
import socket
import statistics
import subprocess
import time

from pod_setup.namespaces import inside

ROUND_S = 0.1
CONNTRACK = "nft 'add table ip t; add chain ip t c { type filter hook forward priority 0; }; add rule ip t c ct state new'"


def by_hand(tunnel):
    """A script that makes the namespaces pod1 and pod2, on two nodes that share a segment."""
    lines = [f"ip netns add {name}" for name in ("node1", "node2", "pod1", "pod2")]
    lines.append("ip link add lan netns node1 type veth peer name lan netns node2")
    for own, other in ((1, 2), (2, 1)):
        node, pod, mtu = f"ip -netns node{own}", f"ip -netns pod{own}", 1450
        lines += [
            f"{node} link set lan up", f"{node} address add 192.0.2.{own}/24 dev lan",
            f"{node} link add pod mtu {mtu} up type veth peer name eth0 mtu {mtu} netns pod{own}",
            f"{node} address add 10.0.{own}.1/32 dev pod", f"{node} route add 10.0.{own}.2 dev pod",
            f"{pod} link set eth0 up", f"{pod} address add 10.0.{own}.2/24 dev eth0",
            f"{pod} route add default via 10.0.{own}.1",
            f"ip netns exec node{own} sysctl -qw net.ipv4.ip_forward=1", f"ip netns exec node{own} {CONNTRACK}",
        ]
        lines += [
            f"{node} link add vx address 02:00:00:00:00:0{own} mtu {mtu} up type vxlan id 1 dstport 4789 "
            f"local 192.0.2.{own} nolearning",
            f"{node} address add 10.0.{own}.0/32 dev vx",
            f"{node} neighbour add 10.0.{other}.0 lladdr 02:00:00:00:00:0{other} dev vx",
            f"bridge -netns node{own} fdb add 02:00:00:00:00:0{other} dev vx dst 192.0.2.{other}",
            f"{node} route add 10.0.{other}.0/24 via 10.0.{other}.0 dev vx onlink",
        ] if tunnel else [f"{node} route add 10.0.{other}.0/24 via 192.0.2.{other}"]
    return "\n".join(lines)


class Path:
    """Sockets between two pods, given by the paths of their namespaces, with the addresses 10.0.1.2 and 10.0.2.2."""

    def __init__(self, near, far):
        self.near, self.far = near, far
        with inside(far):
            self.far_udp = socket.socket(type=socket.SOCK_DGRAM)
        with inside(near):
            self.near_udp = socket.socket(type=socket.SOCK_DGRAM)
        self.far_udp.bind(("10.0.2.2", 0))
        self.near_udp.connect(self.far_udp.getsockname())
        self.far_udp.connect(self.near_udp.getsockname())
        for end in (self.near_udp, self.far_udp):
            end.setblocking(False)

    def connect(self):
        """A new connection for each round, because the kernel tunes each one's buffers a little differently."""
        with inside(self.far):
            listener = socket.create_server(("10.0.2.2", 0))
        with inside(self.near), listener:
            ends = socket.create_connection(listener.getsockname(), timeout=5), listener.accept()[0]
        for end in ends:
            end.setblocking(False)
        return ends

    def throughput_gbit(self):
        sender, receiver = self.connect()
        block, received, start = bytearray(1 << 17), 0, time.perf_counter()
        with sender, receiver:
            while time.perf_counter() - start < ROUND_S:
                with contextlib.suppress(BlockingIOError):
                    sender.send(block)
                with contextlib.suppress(BlockingIOError):
                    received += receiver.recv_into(block)
            return received * 8 / (time.perf_counter() - start) / 1e9

    def bounce(self, patience_s=1):
        """One datagram there, and one back. Returns whether they arrived."""
        for sender, receiver in ((self.near_udp, self.far_udp), (self.far_udp, self.near_udp)):
            sender.send(b"x")
            deadline = None
            while True:
                try:
                    receiver.recv(1)
                    break
                except BlockingIOError:
                    deadline = deadline or time.perf_counter() + patience_s
                    if time.perf_counter() > deadline:
                        return False
        return True

    def round_trip_us(self):
        count, start = 5000, time.perf_counter()
        if not all(self.bounce() for _ in range(count)):
            raise RuntimeError("a datagram was lost")
        return (time.perf_counter() - start) / count * 1e6


def compare(paths, rounds):
    """The medians of each path's figures. They take turns, so that noise falls on all of them."""
    figures = {name: {"throughput_gbit": [], "round_trip_us": []} for name in paths}
    for _ in range(rounds):
        for name, path in paths.items():
            for measure, values in figures[name].items():
                values.append(getattr(path, measure)())
    return {name: {measure: statistics.median(values) for measure, values in its.items()} for name, its in figures.items()}


def run(argv, script):
    return subprocess.run([*argv, "sh", "-ec", script], check=True, stdout=subprocess.PIPE, text=True).stdout
