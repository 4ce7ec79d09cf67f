"""Packets that prove a pod works. A namespace of None means the node's."""

import contextlib
import errno
import select
import socket
import struct
import time

from . import Failure, now
from .namespaces import inside
from .scenarios import BURST_BITS, RATE_BITS

NODE_IP, OUTSIDE_IP = "192.0.2.1", "192.0.2.2"
CHECK_TIMEOUT_S = 3


@contextlib.contextmanager
def checking(what):
    """Name a check; yields a function that opens sockets closed when the check ends."""
    with contextlib.ExitStack() as stack:

        def bound(netns, address, port=0, kind=socket.SOCK_DGRAM):
            with inside(netns) if netns else contextlib.nullcontext():
                sock = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, kind)
            stack.enter_context(sock)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            sock.settimeout(CHECK_TIMEOUT_S)
            deadline = now() + CHECK_TIMEOUT_S
            while True:
                try:
                    sock.bind((address, port))
                    return sock
                except OSError as error:  # an IPv6 address may still be tentative
                    if error.errno != errno.EADDRNOTAVAIL or now() > deadline:
                        raise
                    time.sleep(0.001)

        try:
            yield bound
        except OSError as error:
            raise Failure(f"{what}: {error}") from None


def round_trip(client, server):
    """One datagram each way; return the source address the server saw."""
    deadline = now() + CHECK_TIMEOUT_S
    while now() < deadline:
        client.sendto(b"?", server.getsockname())
        if select.select([server], [], [], 0.02)[0]:
            source = server.recvfrom(16)[1]
            server.sendto(b"!", source)
            if select.select([client], [], [], 0.02)[0]:
                return source[0]
    raise TimeoutError("no answer")


def check_tcp(what, client_ns, port, server_ns, server_address, server_port):
    with checking(what) as bound:
        server = bound(server_ns, server_address, server_port, socket.SOCK_STREAM)
        server.listen()
        bound(client_ns, "0.0.0.0", kind=socket.SOCK_STREAM).connect((NODE_IP, port))
        server.accept()[0].close()


def check_shaped(sender, receiver):
    """Offer three bursts' worth at once; no more than the bucket allows may arrive."""
    size, received, start = 1200, 0, now()
    sender.setblocking(False)
    for _ in range(3 * BURST_BITS // 8 // size):
        with contextlib.suppress(BlockingIOError):
            sender.sendto(bytes(size), receiver.getsockname())
    while select.select([receiver], [], [], 0.05)[0]:
        received += 8 * len(receiver.recv(size))
        if received > 1.25 * (BURST_BITS + RATE_BITS * (now() - start)):
            raise OSError("traffic is not limited")
    if not received:
        raise OSError("no traffic passes")
