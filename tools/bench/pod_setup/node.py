"""A contender's node: adding, checking and deleting its pods as a runtime would."""

import ipaddress
import itertools
import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from . import Failure, now
from .namespaces import (
    CLONE_NEWNET, CLONE_NEWNS, MS_BIND, PATH,
    current_ns, enter_mount_ns, inside, ip, links, mount, new_netns, syscall,
)
from .processes import Cost, execute, reap_detached
from .scenarios import CNI_VERSION, FIRST_HOST_PORT, POD_PORT, merge_chain, runtime_config
from .traffic import NODE_IP, OUTSIDE_IP, check_shaped, check_tcp, checking, round_trip

BIN = "/run/cni-bin"
PARALLEL = 16


@dataclass
class Pod:
    number: int
    netns: str
    results: dict = field(default_factory=dict)  # network name -> result of ADD
    addresses: list = field(default_factory=list)  # (address, gateway)

    @property
    def host_port(self):
        return FIRST_HOST_PORT + self.number


class Node:
    """One contender in one scenario. Leaves the caller inside the new namespaces."""

    def __init__(self, bin_dir, chain, merged_type, state_dir):
        self.full = bool(chain[0].get("ipMasq"))
        self.shapes = any(entry["type"] == "bandwidth" for entry in chain)
        self.subnets = [ipaddress.ip_network(r[0]["subnet"]) for r in chain[0]["ipam"]["ranges"]]
        self.networks = [("cni-loopback", "lo", [{"type": "loopback"}]), ("pods", "eth0", chain)]
        if merged_type:
            self.networks = [("pods", "eth0", merge_chain(chain, merged_type))]
        self.numbers, self.leased, self.error = itertools.count(), set(), None
        self.pods, self.replies, self.rss_kib, self.detached = [], [], 0, 0
        self.last_wall = 0
        self.costs, self.bursts = {"ADD": [], "DEL": []}, {"ADD": [], "DEL": []}

        syscall("unshare", CLONE_NEWNET | CLONE_NEWNS)
        self.net, self.mnt = current_ns("net"), current_ns("mnt")
        sources = {BIN: os.open(bin_dir, os.O_PATH), "/var/lib": os.open(state_dir, os.O_PATH)}
        mount("tmpfs", "/run", "tmpfs")
        mount("sysfs", "/sys", "sysfs")
        os.mkdir(BIN)
        os.mkdir("/run/netns")
        for target, fd in sources.items():
            mount(f"/proc/self/fd/{fd}", target, flags=MS_BIND)
            os.close(fd)
        self.outside = new_netns("outside")
        ip("link set lo up", f"link add ext0 up type veth peer name ext0 netns {self.outside}",
           f"address add {NODE_IP}/24 dev ext0")
        with inside(self.outside):
            ip("link set ext0 up", f"address add {OUTSIDE_IP}/24 dev ext0")
        self.own_links = links() | {"cni0"}

    def enter(self):
        syscall("setns", self.net, CLONE_NEWNET)
        enter_mount_ns(self.mnt)

    def close(self):
        os.close(self.net)
        os.close(self.mnt)

    def new_pod(self):
        number = next(self.numbers)
        return Pod(number, new_netns(f"pod{number}"))

    def offer(self, pod):
        return runtime_config(pod.host_port)

    def invoke(self, command, pod, measure_rss=False):
        """ADD or DEL one pod over the CNI exec protocol."""
        order = reversed if command == "DEL" else iter
        offered = self.offer(pod)
        env = {
            "PATH": PATH, "CNI_PATH": BIN, "CNI_COMMAND": command, "CNI_NETNS": pod.netns,
            "CNI_CONTAINERID": f"{pod.number:064x}",
            "CNI_ARGS": f"IgnoreUnknown=1;K8S_POD_NAMESPACE=default;K8S_POD_NAME=pod{pod.number}",
        }
        cost = Cost()
        for network, ifname, chain in order(self.networks):
            for entry in order(chain):
                plugin, config = entry["type"], {"cniVersion": CNI_VERSION, "name": network, **entry}
                if entry.get("capabilities"):
                    config["runtimeConfig"] = {key: offered[key] for key in entry["capabilities"]}
                if network in pod.results:
                    config["prevResult"] = pod.results[network]
                stdin, env["CNI_IFNAME"] = json.dumps(config).encode(), ifname
                start = now()
                status, out, err, usage = execute(f"{BIN}/{plugin}", env, stdin, measure_rss)
                cost.by_plugin[plugin] = self.last_wall = now() - start
                cost.wall += cost.by_plugin[plugin]
                cost.cpu += usage.ru_utime + usage.ru_stime
                cost.rss_kib = max(cost.rss_kib, usage.ru_maxrss)
                if status != 0:
                    text = " ".join((out + err).decode(errors="replace").split())
                    raise Failure(f"{plugin} {command} failed: {text[:400]}")
                if command == "ADD":
                    try:
                        pod.results[network] = json.loads(out)
                    except ValueError:
                        raise Failure(f"{plugin} ADD printed no result") from None
        return cost

    def reap(self):
        """Count the processes that outlived their call; return the CPU time they used."""
        cpus = reap_detached()
        self.detached += len(cpus)
        return sum(cpus)

    def check_added(self, pod):
        """Prove that the pod works; return the seconds until its gateways answered."""
        start = now()
        try:
            ips = pod.results["pods"]["ips"]
            pairs = [(ipaddress.ip_interface(i["address"]).ip, i["gateway"]) for i in ips]
        except (KeyError, TypeError, ValueError) as error:
            raise Failure(f"unusable result: {error!r}") from None
        for subnet in self.subnets:
            found = [(str(address), gateway) for address, gateway in pairs if address in subnet]
            if len(found) != 1 or found[0] in self.leased:
                raise Failure(f"expected one unused address in {subnet}, got {found}")
            pod.addresses += found
        self.leased.update(pod.addresses)
        for address, gateway in pod.addresses:
            with checking(f"{address} to gateway {gateway}") as bound:
                round_trip(bound(pod.netns, address), bound(None, gateway))
        reply = now() - start
        with checking("loopback") as bound:
            round_trip(bound(pod.netns, "127.0.0.1"), bound(pod.netns, "127.0.0.1"))
        if self.full:
            self.check_full(pod, *pod.addresses[0])
        # The kernel's cap on neighbour entries is shared by all namespaces.
        ip("neighbour flush all")
        with inside(pod.netns):
            ip("neighbour flush all")
        return reply

    def check_full(self, pod, address, gateway):
        with checking("masquerade") as bound:
            if round_trip(bound(pod.netns, address), bound(self.outside, OUTSIDE_IP)) != NODE_IP:
                raise OSError("the source address was not rewritten")
        check_tcp("hostPort", self.outside, pod.host_port, pod.netns, address, POD_PORT)
        check_tcp("hairpin", pod.netns, pod.host_port, pod.netns, address, POD_PORT)
        if self.shapes and pod.number % 50 == 0:
            with checking("ingress shaping") as bound:
                check_shaped(bound(None, gateway), bound(pod.netns, address))
            with checking("egress shaping") as bound:
                check_shaped(bound(pod.netns, address), bound(None, gateway))

    def check_deleted(self, pod):
        with inside(pod.netns):
            if "eth0" in links():
                raise Failure("eth0 is still there after DEL")
        if self.full:
            check_tcp("hostPort release", self.outside, pod.host_port, None, NODE_IP, pod.host_port)
        self.leased.difference_update(pod.addresses)

    def check_empty(self):
        if left := links() - self.own_links:
            raise Failure(f"{len(left)} links left on an empty node, such as {min(left)}")

    # Steps of a run. Contenders take turns between steps.

    def add_one(self):
        pod = self.new_pod()
        cost = self.invoke("ADD", pod)
        self.replies.append(self.check_added(pod))
        cost.cpu += self.reap()
        self.pods.append(pod)
        self.costs["ADD"].append(cost)

    def delete_one(self):
        pod = self.pods.pop()
        cost = self.invoke("DEL", pod)
        self.check_deleted(pod)
        cost.cpu += self.reap()
        self.costs["DEL"].insert(0, cost)  # like ADD, ordered by pods on the node

    def probe_rss(self):
        pod = self.new_pod()
        self.rss_kib = max(self.invoke(c, pod, measure_rss=True).rss_kib for c in ("ADD", "DEL"))
        self.reap()

    def burst(self, count):
        pods = [self.new_pod() for _ in range(count)]
        for command, check in (("ADD", self.check_added), ("DEL", self.check_deleted)):
            with ThreadPoolExecutor(PARALLEL) as pool:
                start = now()
                costs = list(pool.map(self.invoke, [command] * count, pods))
                wall = now() - start
            self.bursts[command].append(Cost(wall, sum(c.cpu for c in costs) + self.reap()))
            for pod in pods:
                check(pod)
        self.check_empty()
