"""The networks that are measured, and what the runtime offers to each pod."""

DEFAULT_SCENARIOS = ["plain", "full", "dual", "ptp", "podman"]
EXTRA_SCENARIOS = ["full-nft", "ptp-dual"]

CNI_VERSION = "1.0.0"
POD_PORT, FIRST_HOST_PORT = 8080, 20000
RATE_BITS, BURST_BITS = 8_000_000, 128_000


def plugin_chain(scenario, pods):
    """The `plugins` list of the scenario's conflist, with the smallest pool that fits."""
    traits = scenario.split("-")
    ranges = [[{"subnet": f"10.244.0.0/{32 - (pods + 2).bit_length()}"}]]
    routes = [{"dst": "0.0.0.0/0"}]
    if "dual" in traits:
        ranges.append([{"subnet": "fd00:10:244::/64"}])
        routes.append({"dst": "::/0"})
    ipam = {"type": "host-local", "ranges": ranges, "routes": routes}
    if "ptp" in traits:
        return [{"type": "ptp", "ipam": ipam}]
    bridge = {"type": "bridge", "bridge": "cni0", "isGateway": True, "ipam": ipam}
    if not {"full", "podman"} & set(traits):
        return [bridge]
    bridge.update(ipMasq=True, hairpinMode=True)
    portmap = {"type": "portmap", "capabilities": {"portMappings": True}}
    if "podman" in traits:
        return [bridge, portmap, {"type": "firewall"}, {"type": "tuning"}]
    if "nft" in traits:
        bridge["ipMasqBackend"] = portmap["backend"] = "nftables"
    return [bridge, portmap, {"type": "bandwidth", "capabilities": {"bandwidth": True}}]


def merge_chain(chain, plugin_type):
    """The same settings, with one entry for all that an all-in-one plugin does."""
    merged, capabilities = {}, {}
    others = [entry for entry in chain if entry["type"] in ("firewall", "tuning")]
    for entry in chain:
        if entry not in others:
            merged.update(entry)
            capabilities.update(entry.get("capabilities", {}))
    return [{**merged, "type": plugin_type, "capabilities": capabilities}, *others]


def runtime_config(host_port):
    """The value of each capability that a plugin may declare."""
    return {
        "portMappings": [{"hostPort": host_port, "containerPort": POD_PORT, "protocol": "tcp"}],
        "bandwidth": {"ingressRate": RATE_BITS, "ingressBurst": BURST_BITS,
                      "egressRate": RATE_BITS, "egressBurst": BURST_BITS},
    }
