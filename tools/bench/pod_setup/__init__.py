"""Black-box benchmark of pod network setup and teardown through CNI plugins.

    pod-setup --bin-dir ref=/usr/lib/cni --bin-dir new=target/cni [--quick] [--json FILE]

Every contender gets the same network configuration and is driven as a container
runtime drives it: loopback, then the chain with prevResult; DEL in reverse.
Contenders take turns pod by pod, so noise on the machine falls on all of them.
Ratios are first contender / this contender: above 1 is better than the first.

Each contender has its own "node" (network and mount namespace, private /run and
/var/lib), wired to an "outside" namespace and to nothing else. The machine's own
network is never touched. Needs root, iproute2 and whatever the plugins call.

  wall   from spawning the first plugin until the last has exited and closed its pipes
  CPU    user + system time of the plugins and all descendants, detached ones too;
         work done by kernel threads is not included
  RSS    peak of the largest single process, taken on an extra, untimed pod
  growth median of the last ten pods on the node / median of the first ten;
         these are minutes apart, so on a busy machine trust the CPU figure
  reply  from the end of ADD until the gateway's first answer reaches the pod

Outside the timed region every pod is checked: loopback, addresses, gateway and,
where configured, masquerade, hostPort, hairpin and (on a sample) shaping. After
DEL the interface and hostPort must be gone. The address pool is too small to
survive leaked leases. Exit status is 1 if any contender fails a check.
"""

from time import perf_counter as now

__all__ = ["Failure", "now"]


class Failure(Exception):
    """A plugin reported an error or left a pod that does not work."""
