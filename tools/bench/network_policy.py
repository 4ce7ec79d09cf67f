"""An agent that enforces policy and one that does not, on a real API server, in namespaces with no way out.

Each namespace has 20 pods of 4 apps, and two policies. One denies all but DNS. The other lets its apps talk to each
other on a named port, and admits its team's namespaces and one app of any namespace. Local pods are of different
namespaces, so each has profiles and sets of its own.

  add          the median ADD with admission, and without, in turns; the last two pods share a namespace
  pod, policy  from sending a change to the API server until the kernel announces the commit
  connections  the time for a TCP connection between those two pods, beside two pods of the other agent, in turns
"""

import argparse
import json
import os
import platform
import socket
import statistics
import struct
import subprocess
import time
from pathlib import Path

from kube import cluster
from node_agent import Bench
from pod_setup.namespaces import inside

PODS_PER_NAMESPACE = 20
PORT = 8080
NETLINK_NETFILTER, NFTABLES_GROUP = 12, 1 << 6


def pods(space):
    return f"/api/v1/namespaces/n{space}/pods"


def policies(space):
    return f"/apis/networking.k8s.io/v1/namespaces/n{space}/networkpolicies"


def pod(number):
    app = f"app-{number % 4}"
    labels = {"app": app, "app.kubernetes.io/name": app, "app.kubernetes.io/part-of": "shop", "version": "v1.2.3",
              "pod-template-hash": "7c9d8f6b54"}
    container = {"name": "main", "image": f"registry.example/team/{app}:v1.2.3",
                 "ports": [{"name": "http", "containerPort": PORT}, {"name": "metrics", "containerPort": 9090}],
                 "env": [{"name": f"SETTING_{n}", "value": "x" * 40} for n in range(20)]}
    return {"metadata": {"name": f"p{number}", "labels": labels}, "spec": {"containers": [container]}}


def status(space, number):
    return {"status": {"phase": "Running", "podIP": f"10.{8 + space // 250}.{space % 250}.{number + 2}"}}


def policy_pair(space):
    dns = {"to": [{"namespaceSelector": {}}], "ports": [{"port": 53, "protocol": "UDP"}]}
    own, http = {"podSelector": {}}, [{"port": "http"}]
    team = {"namespaceSelector": {"matchLabels": {"team": f"t{space // 10}"}}}
    monitor = {"namespaceSelector": {}, "podSelector": {"matchLabels": {"app": "app-3"}}}
    ingress = [{"from": [monitor], "ports": [{"port": "metrics"}]}, {"from": [team, own], "ports": http}]
    egress = [{"to": [{"ipBlock": {"cidr": "0.0.0.0/0", "except": ["10.0.0.0/8"]}}], "ports": [{"port": 443}]},
              {"to": [own], "ports": http}]
    specs = {"base": {"policyTypes": ["Ingress", "Egress"], "egress": [dns]}, "apps": {"ingress": ingress, "egress": egress}}
    return [{"metadata": {"name": name}, "spec": {"podSelector": {}, **spec}} for name, spec in specs.items()]


class PolicyBench(Bench):
    def populate(self, spaces):
        each = [(space, number) for space in range(spaces) for number in range(PODS_PER_NAMESPACE)]
        self.api.each("POST", (("/api/v1/namespaces", {"metadata": {"name": f"n{space}", "labels": {"team": f"t{space // 10}"}}})
                               for space in range(spaces)))
        self.api.each("POST", ((policies(space), policy) for space in range(spaces) for policy in policy_pair(space)))
        self.api.each("POST", ((pods(space), pod(number)) for space, number in each))
        self.api.each("PATCH", ((f"{pods(space)}/p{number}/status", status(space, number)) for space, number in each))

    def add(self, host, name, space=None, number=0):
        """Returns the milliseconds and the address. With no namespace, the agent is not asked."""
        network = json.loads(Path(self.path(host, "/etc/cni/net.d/10-podwire.conflist")).read_text())
        config = {**network["plugins"][0], "name": "podwire", "cniVersion": "1.0.0", "admission": space is not None}
        self.on(host, f"ip netns add {name}")
        variables = {"PATH": os.environ["PATH"], "CNI_COMMAND": "ADD", "CNI_CONTAINERID": name, "CNI_IFNAME": "eth0",
                     "CNI_NETNS": f"/run/netns/{name}"}
        if space is not None:
            variables["CNI_ARGS"] = f"IgnoreUnknown=1;K8S_POD_NAMESPACE=n{space};K8S_POD_NAME=p{number}"
        start = time.perf_counter()
        result = subprocess.check_output(["nsenter", "--net", "--mount", "--pid", "--target", self.command.init(host),
                                          "/opt/cni/bin/podwire"],
                                         input=json.dumps(config).encode(), env=variables)
        return (time.perf_counter() - start) * 1000, json.loads(result)["ips"][0]["address"].split("/")[0]

    def change_ms(self, changes):
        times = []
        for path, patch in changes:
            with inside(f"/proc/{self.command.init('outside')}/ns/net"):
                notices = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_NETFILTER)
            with notices:
                notices.bind((0, NFTABLES_GROUP))
                notices.settimeout(30)
                start = time.perf_counter()
                self.api.call("PATCH", path, patch)
                notices.recv(1)
                times.append((time.perf_counter() - start) * 1000)
            time.sleep(0.1)
        return statistics.median(times)

    def connection_us(self, host, address):
        with inside(self.path(host, "/run/netns/server")):
            listener = socket.create_server((address, PORT))
        with inside(self.path(host, "/run/netns/client")), listener:
            count, start = 1000, time.perf_counter()
            for _ in range(count):
                with socket.socket() as client:
                    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                    client.settimeout(5)
                    client.connect((address, PORT))
                    accepted = listener.accept()[0]
                accepted.close()
            return (time.perf_counter() - start) / count * 1e6

    def measure(self, agent, local):
        pairs = [(self.add("outside", f"a{space}", space)[0], self.add("outside", f"b{space}")[0]) for space in range(local - 2)]
        servers = {}
        for host, space in (("outside", local), ("control", None)):
            self.add(host, "client", space, 0)
            servers[host] = self.add(host, "server", space, 1)[1]
        isolated = self.on("outside", "nft list map inet podwire-policy ingress").count("jump")
        if isolated != local:
            raise RuntimeError(f"{isolated} pods are isolated, of {local}")
        rounds = [[self.connection_us(*server) for server in servers.items()] for _ in range(3 if self.quick else 41)]
        spaces = range(min(21, local - 2))
        pod_ms = self.change_ms((f"{pods(space)}/p5", {"metadata": {"labels": {"app": "app-3"}}}) for space in spaces)
        rule = lambda space: {"from": [{"namespaceSelector": {}, "podSelector": {"matchExpressions": [
            {"key": "app", "operator": "NotIn", "values": [f"other-{space}"]}]}}]}
        policy_ms = self.change_ms((f"{policies(space)}/base", {"spec": {"ingress": [rule(space)]}}) for space in spaces)
        # Writing the whole table is the other peak of memory.
        self.on("outside", "nft flush ruleset")
        self.logged(agent, "repaired the policy rules")
        (add_ms, bare_add_ms), (connection_us, bare_connection_us) = (map(statistics.median, zip(*it)) for it in (pairs, rounds))
        return {"add_ms": add_ms, "bare_add_ms": bare_add_ms, "pod_ms": pod_ms, "policy_ms": policy_ms,
                "connection_us": connection_us, "bare_connection_us": bare_connection_us,
                "peak_rss_mib": agent.mebibytes("VmHWM")}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--podwire", required=True, type=os.path.abspath, help="the program to measure")
    parser.add_argument("--json", required=True, type=Path, help="where to write the results")
    parser.add_argument("--quick", action="store_true", help="a smoke run with few objects")
    args = parser.parse_args()
    spaces, local = (20, 10) if args.quick else (500, 110)
    with cluster("--api-only") as command, inside(f"/proc/{command.init('control')}/ns/net"):
        os.environ["KUBECONFIG"] = f"{command.state}/pki/admin.conf"
        bench = PolicyBench(command, args.podwire, args.quick)
        bench.connect_nodes()
        bench.populate(spaces)
        with bench.start_agent(1, "vxlan", "--isolation=flat") as flat, bench.start_agent(2, "vxlan") as agent:
            for daemon in (flat, agent):
                bench.logged(daemon, "ready for pods")
            results = bench.measure(agent, local)
    sizes = {"namespaces": spaces, "pods": spaces * PODS_PER_NAMESPACE, "policies": 2 * spaces, "local": local}
    args.json.write_text(json.dumps({"kernel": platform.release(), "cpus": os.cpu_count(), **sizes, **results}, indent=2))
