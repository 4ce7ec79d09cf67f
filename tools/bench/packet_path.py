"""Three pairs of nodes on one real API server, in namespaces with no way out. A veth joins each pair.

One pair has flannel's links and rules, one the agent, and one the agent with --fast-path off. Every node has the real
kube-proxy in the mode nftables. The pairs take turns in each round, and a share is the median of the rounds' ratios.

  round-trip  64 bytes each way on an open connection of TCP; datagram is the same in UDP
  block       128 KiB one way
  connection  opening one, a round trip, and closing it
  many-flows  a round trip on each of 10,000 flows of UDP in turn
  add         the median ADD with the agent's own config, admission included, 0.3 s after the Pod's creation
"""

import argparse
import contextlib
import json
import os
import platform
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import flannel_path
from flannel_path import node_address, pod_range, prefix
from kube import CLUSTER, NODES, Api, Command, Daemon, bare_node, cluster
from node_agent import wait
from one_node import Document
from pod_setup.namespaces import inside

# Each contender's first node. The client is there.
FIRST_NODES = {"flannel": 1, "podwire": 3, "off": 5}
PODS = ["first", "second"]
KUBE_PROXY_RULES = "nft list table ip kube-proxy 2>/dev/null || true"
# The agent confirms a new pod with the API server meanwhile, which takes that about 0.1 s.
KUBELET_DELAY_S = 0.3
WORKS = ["round-trip", "block", "connection"]
# What is measured on each path: the kind of address that is called, and the work.
CASES = [("ipv4", work) for work in [*WORKS, "datagram", "many-flows"]] + [
    (kind, work) for kind in ("ipv6", "service") for work in WORKS
]


class Lab:
    def __init__(self, command: Command, podwire: str, packets: Path) -> None:
        self.command, self.podwire, self.packets, self.api = command, podwire, packets, Api()
        self.adds: dict[str, float] = {}

    def on(self, number: int, script: str) -> str:
        argv = self.command("on", f"host{number}", "sh", "-ec", script)
        return subprocess.run(argv, check=True, stdout=subprocess.PIPE, text=True).stdout

    def file(self, number: int, path: str) -> Path:
        return Path(f"/proc/{self.command.init(f'host{number}')}/root{path}")

    def join(self, first: int) -> None:
        ends = [self.command.init(f"host{number}") for number in (first, first + 1)]
        subprocess.run(f"ip link add lan netns {ends[0]} type veth peer name lan netns {ends[1]}".split(), check=True)
        for number in (first, first + 1):
            addresses = [node_address(number, family) for family in (4, 6)]
            ranges = [pod_range(number, family) for family in (4, 6)]
            self.on(number, f"ip link set lan up; ip address add {addresses[0]}/24 dev lan")
            self.on(number, f"ip address add {addresses[1]}/64 dev lan nodad")
            status = {"addresses": [{"type": "InternalIP", "address": address} for address in addresses]}
            spec = {"podCIDR": ranges[0], "podCIDRs": ranges}
            self.api.call("POST", NODES, {**bare_node(f"host{number}"), "spec": spec, "status": status})

    def start_kube_proxy(self, number: int) -> Daemon:
        tools = subprocess.run([CLUSTER, "tools"], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()
        flags = ["--proxy-mode=nftables", "--detect-local-mode=NodeCIDR", "--conntrack-max-per-core=0"]
        flags += ["--oom-score-adj=0", f"--kubeconfig={os.environ['KUBECONFIG']}"]
        return Daemon(*self.command("on", f"host{number}", f"{tools}/bin/kube-proxy", *flags))

    def start_agent(self, number: int, backend: str) -> Daemon:
        flags = [f"--backend={backend}", f"--fast-path={'off' if number >= FIRST_NODES['off'] else 'auto'}"]
        rights = ["setpriv", "--bounding-set=-all,+bpf,+net_admin,+net_raw"]
        return Daemon(*self.command("on", f"host{number}", *rights, self.podwire, "agent", *flags))

    def add_pod(self, number: int, pod: str) -> float:
        """Returns the milliseconds that the plugin took."""
        network = json.loads(self.file(number, "/etc/cni/net.d/10-podwire.conflist").read_text())
        config = json.dumps({**network["plugins"][0], "name": network["name"], "cniVersion": "1.0.0"})
        name, spec = f"{pod}-{number}", {"nodeName": f"host{number}", "containers": [{"name": "c", "image": "none"}]}
        created = self.api.call("POST", "/api/v1/namespaces/default/pods", {"metadata": {"name": name}, "spec": spec})
        uid = json.loads(created)["metadata"]["uid"]
        self.on(number, f"ip netns add {pod}")
        time.sleep(KUBELET_DELAY_S)
        variables = {"PATH": os.environ["PATH"], "CNI_COMMAND": "ADD", "CNI_CONTAINERID": pod, "CNI_IFNAME": "eth0"}
        variables["CNI_NETNS"] = f"/run/netns/{pod}"
        variables["CNI_ARGS"] = f"IgnoreUnknown=1;K8S_POD_NAMESPACE=default;K8S_POD_NAME={name};K8S_POD_UID={uid}"
        argv = ["nsenter", "--net", "--mount", "--pid", "--target", self.command.init(f"host{number}")]
        start = time.perf_counter()
        subprocess.check_output([*argv, "/opt/cni/bin/podwire"], input=config.encode(), env=variables)
        return (time.perf_counter() - start) * 1000

    def time_adds(self, count: int) -> None:
        nodes = {"add_ms": FIRST_NODES["podwire"], "add_off_ms": FIRST_NODES["off"]}
        times = [[self.add_pod(number, f"pod{serial}") for number in nodes.values()] for serial in range(count)]
        self.adds = dict(zip(nodes, map(statistics.median, zip(*times, strict=True)), strict=True))

    def fast_path(self, number: int) -> Document:
        return dict(json.loads(self.on(number, f"{self.podwire} status --output json"))["fastPath"] or {})

    def add_service(self, server: int) -> None:
        """For the second pod of that node."""
        name, port = f"s{server}", {"port": 80, "protocol": "TCP"}
        service = {"metadata": {"name": name}, "spec": {"clusterIP": f"10.96.1.{server}", "ports": [port]}}
        endpoints = {
            "metadata": {"name": name, "labels": {"kubernetes.io/service-name": name}},
            "addressType": "IPv4",
            "ports": [{**port, "port": 8080}],
            "endpoints": [{"addresses": [f"{prefix(server, 4)}3"]}],
        }
        self.api.call("POST", "/api/v1/namespaces/default/services", service)
        self.api.call("POST", "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices", endpoints)

    def measure(self, kind: str, work: str, hops: int, rounds: int) -> Document:
        argv = [str(self.packets), work, str(min(rounds, 3) if work == "many-flows" else rounds)]
        for client in FIRST_NODES.values():
            server = client + hops
            address = f"10.96.1.{server}" if kind == "service" else f"{prefix(server, 6 if kind == 'ipv6' else 4)}3"
            argv += [str(self.file(client, f"/run/netns/{PODS[0]}")), str(self.file(server, f"/run/netns/{PODS[1]}"))]
            argv += [address, "80" if kind == "service" else "8080"]
        output = subprocess.run(argv, check=True, stdout=subprocess.PIPE, text=True).stdout
        times = [[float(word) for word in line.split()] for line in output.splitlines()]
        share, share_off = (statistics.median(row[column] / row[0] for row in times) for column in (1, 2))
        flannel_ns = statistics.median(row[0] for row in times)
        return {"kind": kind, "work": work, "flannel_ns": flannel_ns, "share": share, "share_off": share_off}

    def run(self, backend: str, paths: dict[str, int], rounds: int) -> list[Document]:
        """`paths` has the name of each, and how many nodes further on its server is."""
        results = []
        with contextlib.ExitStack() as running:
            for number in (1, 2):
                self.on(number, flannel_path.route(number, 3 - number, backend == "vxlan"))
            agents = {number: running.enter_context(self.start_agent(number, backend)) for number in range(3, 7)}
            for number, agent in agents.items():
                wait("the agent is ready", lambda log=agent.log: "ready for pods" in Path(log.name).read_text())
                if not self.file(number, f"/run/netns/{PODS[0]}").exists():
                    for pod in PODS:
                        self.add_pod(number, pod)
            links = len(PODS) + (2 if backend == "vxlan" else 1)
            wait("the links have it", lambda: all(self.fast_path(it).get("links") == links for it in (3, 4)))
            for path, hops in paths.items():
                for kind, work in CASES:
                    results.append({"path": path, **self.measure(kind, work, hops, rounds)})
                    print(results[-1], flush=True)
            # Last of all, since it leaves more pods.
            if backend == "vxlan":
                self.time_adds(15)
        return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--podwire", required=True, type=os.path.abspath, help="the program to measure")
    parser.add_argument("--json", required=True, type=Path, help="where to write the results")
    parser.add_argument("--quick", action="store_true", help="a smoke run with few rounds")
    args = parser.parse_args()
    rounds = 1 if args.quick else 300
    with contextlib.ExitStack() as running:
        packets = Path(running.enter_context(tempfile.TemporaryDirectory()), "packets")
        subprocess.run(["cc", "-O2", "-o", packets, Path(__file__).with_name("packets.c")], check=True)
        command = running.enter_context(cluster("--api-only", "--dual-stack", "--hosts", "6"))
        running.enter_context(inside(f"/proc/{command.init('control')}/ns/net"))
        os.environ["KUBECONFIG"] = f"{command.state}/pki/admin.conf"
        lab = Lab(command, args.podwire, packets)
        for first in FIRST_NODES.values():
            lab.join(first)
        for number in (1, 2):
            lab.on(number, flannel_path.node(number, PODS))
        for number in range(1, 7):
            lab.add_service(number)
        for number in range(1, 7):
            running.enter_context(lab.start_kube_proxy(number))
        wait("kube-proxy is ready", lambda: all("10.96.1.6" in lab.on(it, KUBE_PROXY_RULES) for it in range(1, 7)))
        results = lab.run("direct", {"one node": 0, "direct": 1}, rounds) + lab.run("vxlan", {"VXLAN": 1}, rounds)
    report = {"kernel": platform.release(), "cpus": os.cpu_count(), "results": results, **lab.adds}
    args.json.write_text(json.dumps(report))
