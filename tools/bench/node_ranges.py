"""podwire's controller beside kube-controller-manager, one after the other on one real API server.

kube-controller-manager runs only its node-ipam-controller: once with its default rate limit, and once with that lifted.
Leader election is on for all, as it is in production. The API server runs in namespaces with no way out.

  backlog  from starting the program until a watch has shown a range on each of the waiting Nodes
  writing  the same from the first range on, which leaves out the program's start
  join     from a watch showing one new Node until it shows that Node's range; the median
  rss      with the large set of realistic Nodes, once a new Node has been served and some seconds have passed
"""

import argparse
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

from kube import NODES, Api, Daemon, bare_node, cluster, realistic_node

LEASES = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases"
RANGES = ["--cluster-cidr=10.0.0.0/11", "--service-cluster-ip-range=10.96.0.0/16"]


def contenders(podwire):
    theirs = ["kube-controller-manager", "--controllers=node-ipam-controller", "--allocate-node-cidrs", *RANGES,
              "--secure-port=0", f"--kubeconfig={os.environ['KUBECONFIG']}"]
    return {"default": theirs, "unthrottled": [*theirs, "--kube-api-qps=10000", "--kube-api-burst=10000"],
            "podwire": [podwire, "controller", *RANGES]}


def start(api, argv):
    """Without the last run's Lease, which it would have to wait out."""
    for lease in json.loads(api.call("GET", LEASES))["items"]:
        if "controller" in lease["metadata"]["name"]:
            api.call("DELETE", f"{LEASES}/{lease['metadata']['name']}")
    return time.perf_counter(), Daemon(*argv)


def range_in(line):
    found = re.search(rb'"podCIDR":"([^"]+)"', line)
    return found and found[1]


def backlog(api, argv, count):
    names = [f"waiting-{number}" for number in range(count)]
    api.each("POST", ((NODES, bare_node(name)) for name in names))
    given = {}
    with api.watch(NODES) as next_change:
        started, daemon = start(api, argv)
        with daemon:
            # A range that was given twice would keep this waiting until it fails.
            while len(given) < count:
                when, line = next_change()
                if range_in(line):
                    given.setdefault(range_in(line), when)
    api.each("DELETE", ((f"{NODES}/{name}",) for name in names))
    return {"backlog_s": max(given.values()) - started, "writing_s": max(given.values()) - min(given.values())}


def join(api, next_change, number):
    node = realistic_node(number)
    api.call("POST", NODES, node)
    appeared, line = next_change()
    when = appeared
    while not range_in(line):
        when, line = next_change()
    api.call("DELETE", f"{NODES}/{node['metadata']['name']}")
    while b'"DELETED"' not in next_change()[1]:
        pass
    time.sleep(0.1)
    return (when - appeared) * 1000


def steady(api, argv, size, settle_s):
    with api.watch(NODES) as next_change, start(api, argv)[1] as daemon:
        join(api, next_change, size)
        time.sleep(settle_s)
        joins = [join(api, next_change, size + number) for number in range(1, 32)]
        return {"join_ms": statistics.median(joins), "rss_mib": daemon.mebibytes("VmRSS"),
                "peak_rss_mib": daemon.mebibytes("VmHWM")}


def measure(args):
    api, programs = Api(), contenders(args.podwire)
    waiting, size, rounds, settle_s = (50, 200, 1, 1) if args.quick else (1000, 5000, 5, 15)
    runs = {name: [] for name in programs}
    for name in ["default"] + ["unthrottled", "podwire"] * rounds:
        runs[name].append(backlog(api, programs[name], waiting))
        print(name, runs[name][-1], flush=True)
    results = {name: {key: statistics.median(run[key] for run in its) for key in its[0]} for name, its in runs.items()}

    api.each("POST", ((NODES, realistic_node(n, f"10.{n // 256}.{n % 256}.0/24")) for n in range(size)))
    for name in ("unthrottled", "podwire"):
        results[name].update(steady(api, programs[name], size, settle_s))
        print(name, results[name], flush=True)
    return {"kernel": platform.release(), "cpus": os.cpu_count(), "waiting": waiting, "nodes": size,
            "node_bytes": len(api.call("GET", f"{NODES}/bench-00000")), "contenders": results}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--podwire", required=True, type=os.path.abspath, help="the program to measure")
    parser.add_argument("--json", required=True, type=Path, help="where to write the results")
    parser.add_argument("--quick", action="store_true", help="a smoke run with few Nodes")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.inside:
        args.json.write_text(json.dumps(measure(args), indent=2))
        return 0
    with cluster("--api-only") as command:
        return subprocess.run(command("on", "control", sys.executable, *sys.argv, "--inside")).returncode
