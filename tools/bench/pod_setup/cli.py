"""The command line."""

import argparse
import json
import os

from . import __doc__ as DESCRIPTION
from .measure import harness_overhead, run_scenario
from .namespaces import current_ns, leave_machine
from .node import PARALLEL
from .processes import adopt_detached
from .report import print_heading, print_table
from .scenarios import DEFAULT_SCENARIOS, EXTRA_SCENARIOS


def parse_args():
    def pair(text):
        name, _, value = text.partition("=")
        if not name or not value:
            raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got {text!r}")
        return name, value

    parser = argparse.ArgumentParser(description=DESCRIPTION, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--bin-dir", action="append", type=pair, required=True, metavar="NAME=DIR",
        help="a contender's plugins; may be repeated, the baseline first")
    add("--merged", action="append", type=pair, default=[], metavar="NAME=TYPE",
        help="run NAME as one exec of the all-in-one plugin TYPE, which gets\n"
             "the union of the chain's settings and must bring up loopback too")
    add("--scenario", action="append", choices=DEFAULT_SCENARIOS + EXTRA_SCENARIOS,
        help=f"may be repeated (default: {' '.join(DEFAULT_SCENARIOS)})")
    add("--quick", action="store_true", help="a smoke run with few pods")
    add("--pods", type=int, help="pods added one by one (default 250, quick 8)")
    add("--burst", type=int, help=f"pods in a burst, {PARALLEL} at a time (default 110, quick 12)")
    add("--rounds", type=int, help="bursts to take the median of (default 3, quick 1)")
    add("--state-dir", default="/var/tmp", help="holds the nodes' /var/lib; use a real disk (default /var/tmp)")
    add("--json", type=argparse.FileType("w"), metavar="FILE", help="also write the results there")
    args = parser.parse_args()

    for option, normal, quick in (("pods", 250, 8), ("burst", 110, 12), ("rounds", 3, 1)):
        if getattr(args, option) is None:
            setattr(args, option, quick if args.quick else normal)
        if getattr(args, option) < 1:
            parser.error(f"--{option} must be at least 1")
    if len(dict(args.bin_dir)) != len(args.bin_dir):
        parser.error("each --bin-dir needs a name of its own")
    args.bin_dir = {name: os.path.abspath(path) for name, path in args.bin_dir}
    args.merged, args.state_dir = dict(args.merged), os.path.abspath(args.state_dir)
    for path in [*args.bin_dir.values(), args.state_dir]:
        if not os.path.isdir(path):
            parser.error(f"{path} is not a directory")
    if args.merged.keys() - args.bin_dir.keys():
        parser.error("--merged names a contender that has no --bin-dir")
    if os.geteuid() != 0:
        parser.error("must run as root")
    return args


def main():
    args = parse_args()
    leave_machine()
    adopt_detached()
    home_mnt = current_ns("mnt")
    report = {
        "kernel": os.uname().release, "cpus": len(os.sched_getaffinity(0)),
        "pods": args.pods, "burst": args.burst, "parallel": PARALLEL, "rounds": args.rounds,
        "overhead": harness_overhead(), "scenarios": {},
    }
    print_heading(report)
    for scenario in args.scenario or DEFAULT_SCENARIOS:
        report["scenarios"][scenario] = run_scenario(scenario, args, home_mnt)
        print_table(scenario, report["scenarios"][scenario])
    if args.json:
        with args.json:
            json.dump(report, args.json, indent=2)
    return int(any(r["error"] for results in report["scenarios"].values() for r in results.values()))
