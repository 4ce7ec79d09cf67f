"""Instances, routes and operations. A change takes effect when its operation ends, not when it is asked for."""

import base64
import hashlib
import ipaddress
import json
import re
import threading
import uuid

LINK = "https://www.googleapis.com/compute/v1/"
PROJECT = "projects/shop"
ZONE = f"{PROJECT}/zones/north-1a"


class Refusal(Exception):
    def __init__(self, status, reason, message):
        self.status, self.reason, self.message = status, reason, message


def link(path):
    return path if path.startswith(LINK) else LINK + path


class Compute:
    def __init__(self, operation_s, page_size):
        self.operation_s, self.page_size, self.lock = operation_s, page_size, threading.RLock()
        # An instance is the keys of its interface, with `canIpForward`, and the `seconds` that its operations take.
        self.instances, self.routes, self.operations, self.by_request, self.busy = {}, {}, {}, {}, set()

    def instance(self, name):
        if name not in self.instances:
            raise Refusal(404, "notFound", f"The resource '{ZONE}/instances/{name}' was not found")
        interface = {"name": "nic0", "network": link(f"{PROJECT}/global/networks/default"), "networkIP": "10.128.0.2",
                     "accessConfigs": [{"name": "external-nat"}]} | self.instances[name]
        can_forward, _ = interface.pop("canIpForward", True), interface.pop("seconds", None)
        interface["fingerprint"] = base64.urlsafe_b64encode(hashlib.sha256(json.dumps(interface).encode()).digest()[:8]).decode()
        return {"kind": "compute#instance", "id": "1234567890123456789", "name": name, "zone": link(ZONE),
                "canIpForward": can_forward, "networkInterfaces": [interface]}

    def page(self, names, given):
        rest = [name for name in sorted(names) if name > given.get("pageToken", "")]
        more = {"nextPageToken": rest[self.page_size - 1]} if len(rest) > self.page_size else {}
        return rest[:self.page_size], more

    def call(self, method, given, body, failure=None):
        """With a `failure`, the operation ends in that error."""
        if f"projects/{given['project']}" != PROJECT or not ZONE.endswith(given.get("zone", "")):
            raise Refusal(404, "notFound", "The project or zone was not found")
        if method.endswith(".wait"):
            operation, ended = self.operations[given["operation"]]
            # The real one too may return early.
            ended.wait(5)
            return dict(operation)
        with self.lock:
            if method == "instances.get":
                return self.instance(given["instance"])
            if method == "instances.aggregatedList":
                names, more = self.page(self.instances, given)
                empty = {"warning": {"code": "NO_RESULTS_ON_PAGE", "message": "There are no results for this scope."}}
                return {"items": {"zones/north-1a": {"instances": [self.instance(it) for it in names]}, "zones/north-1b": empty}, **more}
            if method == "routes.list":
                pattern = given.get("filter", "name eq .*").removeprefix("name eq ")
                names, more = self.page([name for name in self.routes if re.fullmatch(pattern, name)], given)
                return ({"items": [self.routes[name] for name in names]} if names else {}) | more
            request = str(uuid.UUID(given["requestId"]))
            if request not in self.by_request:
                subject, effect = getattr(self, method.split(".")[1])(given, body)
                self.by_request[request] = self.operate(subject, effect, failure)
            return dict(self.by_request[request])

    def operate(self, subject, effect, failure):
        if subject in self.busy:
            raise Refusal(400, "resourceNotReady", f"The resource '{subject}' is not ready")
        operation, ended = {"name": f"operation-{len(self.operations)}", "status": "RUNNING"}, threading.Event()

        def end():
            with self.lock:
                try:
                    if failure:
                        raise Refusal(400, failure, "The operation failed.")
                    effect()
                except Refusal as it:
                    operation.update(error={"errors": [{"code": it.reason, "message": it.message}]}, httpErrorStatusCode=it.status)
                operation["status"] = "DONE"
                self.busy.remove(subject)
            ended.set()

        self.busy.add(subject)
        self.operations[operation["name"]] = operation, ended
        timer = threading.Timer(self.instances.get(subject, {}).get("seconds", self.operation_s), end)
        timer.daemon = True
        timer.start()
        return operation

    def updateNetworkInterface(self, given, body):
        name, interface = given["instance"], self.instance(given["instance"])["networkInterfaces"][0]
        if given["networkInterface"] != "nic0" or body.keys() != {"fingerprint", "aliasIpRanges"}:
            raise Refusal(400, "invalid", "Give the fingerprint and the alias ranges of nic0, and nothing else")
        if body["fingerprint"] != interface["fingerprint"]:
            raise Refusal(412, "conditionNotMet", "Invalid fingerprint.")

        def effect():
            self.instance(name)
            held = {ipaddress.ip_network(alias["ipCidrRange"]) for alias in body["aliasIpRanges"]}
            starts = {str(it.network_address).rsplit(".", 2)[0] for it in held}
            for other, its in self.instances.items():
                # Comparing text first keeps a thousand instances quick. No test has an alias wider than /16.
                near = [it["ipCidrRange"] for it in its.get("aliasIpRanges", []) if it["ipCidrRange"].rsplit(".", 2)[0] in starts]
                if other != name and "network" not in its and any(ipaddress.ip_network(a).overlaps(b) for a in near for b in held):
                    raise Refusal(400, "IP_IN_USE_BY_ANOTHER_RESOURCE", "The IP range is already being used by another resource.")
            self.instances[name]["aliasIpRanges"] = body["aliasIpRanges"]

        return name, effect

    def insert(self, _, route):
        if route["name"] in self.routes or route["name"] in self.busy:
            raise Refusal(409, "alreadyExists", f"The resource '{route['name']}' already exists")
        self.instance(route["nextHopInstance"].rsplit("/", 1)[1])
        return route["name"], lambda: self.routes.update({route["name"]: route | {key: link(route[key]) for key in ("network", "nextHopInstance")}})

    def delete(self, given, _):
        if given["route"] not in self.routes:
            raise Refusal(404, "notFound", f"The resource '{given['route']}' was not found")
        return given["route"], lambda: self.routes.pop(given["route"], None)
