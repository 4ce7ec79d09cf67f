"""Two real agents and a real API server, in namespaces with no way out. All other Nodes are only objects.

  idle     the agent's CPU time over a minute in a cluster of two, with one pod
  repair   from deleting the tunnel until a datagram gets through, and from flushing nftables until a host port is back
  join     from sending a new Node to the API server until the kernel has the route to it, which is added last
  program  from the end of the agent's list of the large cluster until it has set everything up, by its log
"""

import argparse
import contextlib
import json
import os
import platform
import socket
import statistics
import subprocess
import time
from datetime import datetime
from pathlib import Path

import data_path
from data_path import run
from kube import NODES, Api, Daemon, cluster, realistic_node
from pod_setup.namespaces import inside

HOSTS = {1: "control", 2: "outside"}
RTMGRP_IPV4_ROUTE = 0x40
HOST_PORT = "nft get element inet podwire hostports_any4 '{ tcp . 8080 }' >/dev/null 2>&1"


def wait(what, condition, pause_s=0.005):
    start = time.perf_counter()
    while not condition():
        if time.perf_counter() - start > 120:
            raise RuntimeError(f"gave up waiting until {what}")
        time.sleep(pause_s)


class Bench:
    def __init__(self, command, podwire, quick):
        self.command, self.podwire, self.quick, self.api = command, podwire, quick, Api()

    def on(self, host, script):
        return run(self.command("on", host), script)

    def path(self, host, file):
        return f"/proc/{self.command.init(host)}/root{file}"

    def connect_nodes(self):
        ends = [self.command.init(host) for host in HOSTS.values()]
        subprocess.run(f"ip link add lan netns {ends[0]} type veth peer name lan netns {ends[1]}".split(), check=True)
        for number, host in HOSTS.items():
            self.on(host, f"ip link set lan up; ip address add 192.0.2.{number}/24 dev lan")
            node = realistic_node(number, f"10.0.{number}.0/24")
            node["status"]["addresses"][0]["address"] = f"192.0.2.{number}"
            self.api.call("POST", NODES, node)

    def start_agent(self, number, backend, *more):
        flags = [f"--node-name=bench-{number:05}", f"--backend={backend}", "--log-format=json", *more]
        return Daemon(*self.command("on", HOSTS[number], self.podwire, "agent", *flags))

    @staticmethod
    def logged(agent, message):
        """Waits for a message, and returns its time."""
        def find():
            return [json.loads(line) for line in Path(agent.log.name).read_text().splitlines() if message in line]
        wait(f"the log says {message!r}", find, 0.05)
        return datetime.fromisoformat(find()[0]["timestamp"]).timestamp()

    def add_pod(self, host):
        network = json.loads(Path(self.path(host, "/etc/cni/net.d/10-podwire.conflist")).read_text())
        ports = {"portMappings": [{"hostPort": 8080, "containerPort": 80}]}
        config = {**network["plugins"][0], "name": network["name"], "cniVersion": "1.0.0", "runtimeConfig": ports}
        self.on(host, f"ip netns add pod; echo '{json.dumps(config)}' | CNI_COMMAND=ADD CNI_CONTAINERID=pod "
                      "CNI_IFNAME=eth0 CNI_NETNS=/run/netns/pod /opt/cni/bin/podwire")

    def await_path(self, link):
        for number, host in HOSTS.items():
            wait(f"the path is by {link}", lambda: f"dev {link} " in self.on(host, f"ip route get 10.0.{3 - number}.2"))

    def repairs(self, path):
        def is_through():
            with contextlib.suppress(OSError):
                return path.bounce(0.002)

        def took(damage, is_mended):
            start = time.perf_counter()
            self.on("outside", damage)
            wait(f"`{damage}` is undone", is_mended)
            return (time.perf_counter() - start) * 1000

        return {"tunnel_repair_ms": took("ip link del podwire0", is_through),
                "ruleset_repair_ms": took(f"nft flush ruleset; until {HOST_PORT}; do sleep 0.005; done", lambda: True)}

    def join_ms(self):
        times = []
        for number in range(6000, 6021):
            with inside(f"/proc/{self.command.init('outside')}/ns/net"):
                routes = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)
            routes.bind((0, RTMGRP_IPV4_ROUTE))
            routes.settimeout(30)
            node, start = large_cluster_node(number), time.perf_counter()
            self.api.call("POST", NODES, node)
            while socket.inet_aton(node["spec"]["podCIDR"].split("/")[0]) not in routes.recv(65536):
                pass
            times.append((time.perf_counter() - start) * 1000)
            self.api.call("DELETE", f"{NODES}/{node['metadata']['name']}")
            routes.close()
            time.sleep(0.1)
        return statistics.median(times)

    def small_cluster(self):
        with self.start_agent(1, "vxlan") as first, self.start_agent(2, "vxlan") as second:
            for agent, host in zip((first, second), HOSTS.values()):
                self.logged(agent, "ready for pods")
                self.add_pod(host)
            self.await_path("podwire0")
            repairs = self.repairs(data_path.Path(*(self.path(host, "/run/netns/pod") for host in HOSTS.values())))
        with self.start_agent(1, "auto"), self.start_agent(2, "auto") as agent:
            self.await_path("lan")
            period, before = 2 if self.quick else 60, agent.cpu_seconds()
            time.sleep(period)
            return {"small": {
                "idle_cpu_percent": (agent.cpu_seconds() - before) / period * 100, "join_ms": self.join_ms(),
                "peak_rss_mib": agent.mebibytes("VmHWM"), **repairs}}

    def large_cluster(self, size):
        self.api.each("POST", ((NODES, large_cluster_node(number)) for number in range(3, size + 1)))
        self.on("outside", "ip link del podwire0; nft flush ruleset; rm -r /var/lib/cni/podwire/agent")
        with self.start_agent(2, "auto") as agent:
            took = self.logged(agent, "set up the network") - self.logged(agent, "listed the nodes")
            routes = self.on("outside", "ip route show proto 112").count(" via ")
            if routes != size - 1:
                raise RuntimeError(f"{routes} peers have a route, of {size - 1}")
            time.sleep(3)
            join_ms = self.join_ms()
            # The full pass of a repair, and the saving of the state, are the other peaks of memory.
            self.on("outside", "nft flush ruleset")
            self.logged(agent, "repaired the network")
            time.sleep(1 if self.quick else 12)
            return {"program_ms": took * 1000, "join_ms": join_ms, "peak_rss_mib": agent.mebibytes("VmHWM")}


def large_cluster_node(number):
    return realistic_node(number, f"10.{number // 256}.{number % 256}.0/24")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--podwire", required=True, type=os.path.abspath, help="the program to measure")
    parser.add_argument("--json", required=True, type=Path, help="where to write the results")
    parser.add_argument("--quick", action="store_true", help="a smoke run with few Nodes")
    args = parser.parse_args()
    size = 200 if args.quick else 5000
    with cluster("--api-only") as command, inside(f"/proc/{command.init('control')}/ns/net"):
        os.environ["KUBECONFIG"] = f"{command.state}/pki/admin.conf"
        bench = Bench(command, args.podwire, args.quick)
        bench.connect_nodes()
        results = bench.small_cluster()
        print(results, flush=True)
        results["large"] = bench.large_cluster(size)
    report = {"kernel": platform.release(), "cpus": os.cpu_count(), "nodes": size, "results": results}
    args.json.write_text(json.dumps(report, indent=2))
