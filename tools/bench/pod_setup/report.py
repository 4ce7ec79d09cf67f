"""From samples to metrics, ratios and tables."""

import math
import sys
from statistics import median

WINDOW = 10


def ms(seconds):
    return round(seconds * 1000, 3)


def p99(values):
    return sorted(values)[math.ceil(0.99 * len(values)) - 1]


def summarise(node, pods):
    metrics, by_plugin = {}, {}
    for command, costs in node.costs.items():
        if len(costs) < pods:
            continue
        verb = command.lower()
        for kind in ("wall", "cpu"):
            values = [getattr(cost, kind) for cost in costs]
            metrics[f"{verb}_{kind}_median_ms"] = ms(median(values))
            metrics[f"{verb}_{kind}_p99_ms"] = ms(p99(values))
            if pods >= 2 * WINDOW:
                first, last = median(values[:WINDOW]), median(values[-WINDOW:])
                metrics[f"{verb}_{kind}_first{WINDOW}_ms"] = ms(first)
                metrics[f"{verb}_{kind}_last{WINDOW}_ms"] = ms(last)
                metrics[f"{verb}_{kind}_growth"] = round(last / first, 2)
        by_plugin[verb] = {p: ms(median(c.by_plugin[p] for c in costs)) for p in costs[0].by_plugin}
    if not node.error:
        for command, bursts in node.bursts.items():
            metrics[f"burst_{command.lower()}_wall_ms"] = ms(median(b.wall for b in bursts))
            metrics[f"burst_{command.lower()}_cpu_ms"] = ms(median(b.cpu for b in bursts))
        metrics["reply_median_ms"] = ms(median(node.replies))
        metrics["reply_max_ms"] = ms(max(node.replies))
        metrics["peak_rss_kib"] = node.rss_kib
        metrics["detached_processes"] = node.detached
    return {"error": node.error, "metrics": metrics, "wall_median_ms_by_plugin": by_plugin}


def compare(nodes, pods):
    """Each contender's metrics, and their ratios to the first one's."""
    results = {name: summarise(node, pods) for name, node in nodes.items()}
    baseline = next(iter(results.values()))["metrics"]
    for result in list(results.values())[1:]:
        usable = {} if result["error"] else result["metrics"]
        result["ratios"] = {k: round(baseline[k] / v, 2) for k, v in usable.items() if v and k in baseline}
    return results


def print_heading(report):
    print("kernel {kernel}, {cpus} CPUs; {pods} pods; {rounds} x burst of {burst}, "
          "{parallel} in parallel".format(**report))
    print("overhead per exec, not subtracted: /bin/true {true_wall_ms:.2f} ms wall, "
          "{true_cpu_ms:.2f} ms CPU, {true_burst_ms:.2f} ms in a burst; "
          "/bin/cat {cat_rss_kib} KiB".format(**report["overhead"]), flush=True)


def print_table(scenario, results):
    print(f"\n{scenario:<24}" + "".join(f"{name:>12}{'':9}" for name in results).rstrip())
    for key in dict.fromkeys(key for result in results.values() for key in result["metrics"]):
        row = f"  {key:<22}"
        for result in results.values():
            value, ratio = result["metrics"].get(key), result.get("ratios", {}).get(key)
            row += f"{'-':>12}" if value is None else f"{value:12.{0 if value >= 500 else 2}f}"
            row += f"{ratio:8.2f}x" if ratio else " " * 9
        print(row.rstrip())
    for name, result in results.items():
        if result["error"]:
            print(f"  FAILED {name}: {result['error']}")
    sys.stdout.flush()
