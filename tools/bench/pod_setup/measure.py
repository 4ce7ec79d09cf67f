"""The order of a run: contenders take turns, step by step."""

import itertools
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from . import Failure, now
from .namespaces import CLONE_NEWNET, enter_mount_ns, syscall
from .node import PARALLEL, Node
from .processes import execute
from .report import compare, ms
from .scenarios import plugin_chain


def harness_overhead():
    """What a program that does nothing scores, per exec."""
    walls, cpus = [], []
    for _ in range(200):
        start = now()
        usage = execute("/bin/true", {}, b"{}")[3]
        walls.append(now() - start)
        cpus.append(usage.ru_utime + usage.ru_stime)
    with ThreadPoolExecutor(PARALLEL) as pool:
        start = now()
        list(pool.map(lambda _: execute("/bin/true", {}, b"{}"), walls))
        parallel = (now() - start) / len(walls)
    return {
        "true_wall_ms": ms(median(walls)), "true_cpu_ms": ms(median(cpus)), "true_burst_ms": ms(parallel),
        "cat_rss_kib": execute("/bin/cat", {}, b"{}", measure_rss=True)[3].ru_maxrss,
    }


def run_scenario(scenario, args, home_mnt):
    chain = plugin_chain(scenario, max(args.pods + 1, args.burst))
    nodes, turn = {}, itertools.count()

    def each(step, *step_args):
        first, ring = next(turn) % len(nodes), list(nodes.values())
        for node in ring[first:] + ring[:first]:
            if not node.error:
                node.enter()
                try:
                    step(node, *step_args)
                except Failure as failure:
                    node.error = f"{step.__name__}: {failure}"

    with tempfile.TemporaryDirectory(prefix="pod-setup.", dir=args.state_dir) as state:
        try:
            for name, bin_dir in args.bin_dir.items():
                enter_mount_ns(home_mnt)
                nodes[name] = Node(bin_dir, chain, args.merged.get(name), tempfile.mkdtemp(dir=state))
            for _ in range(args.pods):
                each(Node.add_one)
            each(Node.probe_rss)
            for _ in range(args.pods):
                each(Node.delete_one)
            each(Node.check_empty)
            for _ in range(args.rounds):
                each(Node.burst, args.burst)
        finally:
            enter_mount_ns(home_mnt)
            syscall("unshare", CLONE_NEWNET)
            for node in nodes.values():
                node.close()
    time.sleep(0.3 + args.pods * len(nodes) / 400)  # the kernel frees namespaces in the background
    return compare(nodes, args.pods)
