"""A stand-in for an API server, with as much as `podwire check` asks of one. Every agent is healthy."""

import base64
import contextlib
import hashlib
import json
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from one_node import Document
from pod_setup.namespaces import leave_machine

# About twice what a real agent takes.
ANSWER_S = 2
WEBSOCKET_SALT = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
STDOUT, STATUS = 1, 3


class Server(ThreadingHTTPServer):
    request_queue_size = 256


def handler(names: list[str]) -> type[BaseHTTPRequestHandler]:
    status = {"containerStatuses": [{"name": "agent", "state": {"running": {}}}]}
    lists: dict[str, list[Document]] = {
        "nodes": [{"metadata": {"name": name}} for name in names],
        "pods": [{"metadata": {"name": name}, "spec": {"nodeName": name}, "status": status} for name in names],
    }

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def log_message(self, *_: object) -> None:
            pass

        def answer(self, document: Document) -> None:
            body = json.dumps(document).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def do_POST(self) -> None:
            self.rfile.read(int(self.headers["Content-Length"]))
            self.answer({"status": {"allowed": True}})

        def do_GET(self) -> None:
            kind = self.path.split("?")[0].rsplit("/", 1)[1]
            if kind != "exec":
                self.answer({"metadata": {"resourceVersion": "1"}, "items": lists.get(kind, [])})
                return
            digest = hashlib.sha1((self.headers["Sec-WebSocket-Key"] + WEBSOCKET_SALT).encode()).digest()
            self.send_response(101)
            self.send_header("Connection", "Upgrade")
            self.send_header("Upgrade", "websocket")
            self.send_header("Sec-WebSocket-Accept", base64.b64encode(digest).decode())
            self.send_header("Sec-WebSocket-Protocol", "v4.channel.k8s.io")
            self.end_headers()
            time.sleep(ANSWER_S)
            for stream, text in ((STDOUT, b"[]"), (STATUS, b'{"status": "Success"}')):
                self.wfile.write(bytes([0x82, 1 + len(text), stream]) + text)
            self.close_connection = True

    return Handler


@contextlib.contextmanager
def serve(count: int) -> Iterator[str]:
    """Moves this process to a namespace of its own for good, and yields a kubeconfig."""
    leave_machine()
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    names = [f"node{number}" for number in range(count)]
    with Server(("127.0.0.1", 0), handler(names)) as server, tempfile.NamedTemporaryFile("w") as file:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        clusters = [{"name": "a", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}]
        contexts = [{"name": "a", "context": {"cluster": "a"}}]
        json.dump({"current-context": "a", "clusters": clusters, "contexts": contexts}, file)
        file.flush()
        yield file.name
        server.shutdown()
