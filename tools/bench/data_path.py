"""Datagrams between two pods. One thread plays both ends."""

import socket
import subprocess
import time

from pod_setup.namespaces import inside


class Path:
    """Sockets between two pods, given by the paths of their namespaces, with the addresses 10.0.1.2 and 10.0.2.2."""

    def __init__(self, near, far):
        with inside(far):
            self.far_udp = socket.socket(type=socket.SOCK_DGRAM)
        with inside(near):
            self.near_udp = socket.socket(type=socket.SOCK_DGRAM)
        self.far_udp.bind(("10.0.2.2", 0))
        self.near_udp.connect(self.far_udp.getsockname())
        self.far_udp.connect(self.near_udp.getsockname())
        for end in (self.near_udp, self.far_udp):
            end.setblocking(False)

    def bounce(self, patience_s=1):
        """One datagram there, and one back. Returns whether they arrived."""
        for sender, receiver in ((self.near_udp, self.far_udp), (self.far_udp, self.near_udp)):
            sender.send(b"x")
            deadline = None
            while True:
                try:
                    receiver.recv(1)
                    break
                except BlockingIOError:
                    deadline = deadline or time.perf_counter() + patience_s
                    if time.perf_counter() > deadline:
                        return False
        return True


def run(argv, script):
    return subprocess.run([*argv, "sh", "-ec", script], check=True, stdout=subprocess.PIPE, text=True).stdout
