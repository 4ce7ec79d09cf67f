"""What the benchmarks on a real API server share: a small client, realistic Nodes, and daemons to measure."""

import contextlib
import hashlib
import http.client
import json
import os
import queue
import re
import signal
import ssl
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CLUSTER = Path(__file__).resolve().parent.parent / "cluster" / "cluster"
NODES = "/api/v1/nodes"
PATIENCE_S = 300


class Command:
    """Makes command lines for one cluster."""

    def __init__(self, state):
        self.state = state

    def __call__(self, *words):
        return ["env", f"CLUSTER_STATE={self.state}", str(CLUSTER), *words]

    def init(self, host):
        """The process that holds a host's namespaces."""
        return Path(self.state, "hosts", host, "init").read_text().split()[0]


@contextlib.contextmanager
def cluster(*options):
    """Start a cluster in a state folder of its own, and yield its `Command`."""
    parent = Path.home() / ".local" / "state"
    parent.mkdir(parents=True, exist_ok=True)
    command = Command(tempfile.mkdtemp(prefix="podwire-bench-", dir=parent))
    try:
        subprocess.run(command("up", *options), check=True)
        yield command
    finally:
        subprocess.run(command("down"), check=True)


class Api:
    """The API server named by KUBECONFIG, which must be the test cluster's. Each thread has a connection."""

    def __init__(self):
        config = Path(os.environ["KUBECONFIG"]).read_text()
        value = lambda key: re.search(rf'{key}: "?([^",}}]+)', config)[1]
        self.address = value("server").removeprefix("https://")
        self.tls = ssl.create_default_context(cafile=value("certificate-authority"))
        self.tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
        self.tls.load_cert_chain(value("client-certificate"), value("client-key"))
        self.local = threading.local()

    def connect(self):
        return http.client.HTTPSConnection(self.address, context=self.tls, timeout=PATIENCE_S)

    def call(self, method, path, document=None):
        if time.monotonic() - getattr(self.local, "used", -PATIENCE_S) > 30:
            self.local.connection = self.connect()
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        self.local.connection.request(method, path, document and json.dumps(document).encode(), {"Content-Type": kind})
        response = self.local.connection.getresponse()
        body, self.local.used = response.read(), time.monotonic()
        if response.status >= 300:
            raise RuntimeError(f"{method} {path}: {response.status} {body[:300]}")
        return body

    def each(self, method, paths_and_documents):
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda request: self.call(method, *request), paths_and_documents))

    @contextlib.contextmanager
    def watch(self, path):
        """Yield a function that returns the next change from now on, undecoded, with the time of its arrival."""
        version = json.loads(self.call("GET", f"{path}?limit=1"))["metadata"]["resourceVersion"]
        connection, lines = self.connect(), queue.Queue()
        connection.request("GET", f"{path}?watch=true&resourceVersion={version}")
        response = connection.getresponse()

        def read():
            with contextlib.suppress(OSError, http.client.HTTPException):
                for line in response:
                    lines.put((time.perf_counter(), line))

        threading.Thread(target=read, daemon=True).start()
        try:
            yield lambda: lines.get(timeout=PATIENCE_S)
        finally:
            connection.sock.shutdown(2)


def bare_node(name):
    return {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}}


def realistic_node(number, pod_cidr=None):
    """About 10 KB as the server returns it, most of which is the list of images."""
    name = f"bench-{number:05}"
    node = bare_node(name)
    node["metadata"]["labels"] = {
        "kubernetes.io/hostname": name, "kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64",
        "topology.kubernetes.io/region": "north", "topology.kubernetes.io/zone": f"north-{number % 3}",
        "node.kubernetes.io/instance-type": "general-8",
    }
    node["metadata"]["annotations"] = {"volumes.kubernetes.io/controller-managed-attach-detach": "true"}
    node["spec"] = {"podCIDR": pod_cidr, "podCIDRs": [pod_cidr]} if pod_cidr else {}
    resources = {"cpu": "8", "memory": "32Gi", "pods": "110", "ephemeral-storage": "100Gi"}
    moment = "2026-01-01T00:00:00Z"
    images = [f"registry.example/team/service-{image}" for image in range(41)]
    node["status"] = {
        "capacity": resources, "allocatable": resources,
        "addresses": [{"type": "InternalIP", "address": f"100.64.{number // 250}.{number % 250 + 1}"},
                      {"type": "Hostname", "address": name}],
        "conditions": [{"type": kind, "status": str(kind == "Ready"), "reason": f"Kubelet{kind}",
                        "message": "the kubelet is posting its status",
                        "lastHeartbeatTime": moment, "lastTransitionTime": moment}
                       for kind in ("MemoryPressure", "DiskPressure", "PIDPressure", "Ready")],
        "images": [{"names": [f"{image}@sha256:{hashlib.sha256(image.encode()).hexdigest()}", f"{image}:v1.2.3"],
                    "sizeBytes": 123456789} for image in images],
    }
    return node


class Daemon:
    """A process that lives as long as a `with` block."""

    def __init__(self, *argv):
        self.log = tempfile.NamedTemporaryFile("r")
        with open(self.log.name, "w") as output:
            self.process = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=output, stderr=output)

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        if self.process.poll() is None:
            os.kill(self.pid(), signal.SIGTERM)
        self.process.wait()
        if failure:
            print(self.log.read()[-3000:])

    def pid(self):
        """That of the program itself. On one of the cluster's hosts, it is the child of what we started."""
        children = Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children").read_text().split()
        return int(children[0]) if children else self.process.pid

    def cpu_seconds(self):
        # This is the id of the process' CPU clock, which also counts the threads that have ended.
        return time.clock_gettime(~int(self.pid()) << 3 | 2)

    def mebibytes(self, field):
        """VmRSS, or its peak VmHWM."""
        return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{self.pid()}/status").read_text())[1]) / 1024
