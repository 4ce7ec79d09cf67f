"""Making and entering network and mount namespaces."""

import contextlib
import ctypes
import os
import socket
import subprocess

CLONE_FS, CLONE_NEWNS, CLONE_NEWNET = 0x200, 0x20000, 0x40000000
MS_BIND, MS_REC, MS_PRIVATE = 0x1000, 0x4000, 0x40000
PATH = os.environ.get("PATH", "") + ":/usr/sbin:/usr/bin:/sbin:/bin"

libc = ctypes.CDLL(None, use_errno=True)


def syscall(name, *args):
    if getattr(libc, name)(*args) != 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{name}: {os.strerror(code)}")


def mount(source, target, fstype="", flags=0):
    syscall("mount", source.encode(), target.encode(), fstype.encode(), ctypes.c_ulong(flags), None)


def leave_machine():
    """Move to new namespaces, from which no link and no mount reaches the machine."""
    syscall("unshare", CLONE_NEWNET | CLONE_NEWNS)
    mount("none", "/", flags=MS_REC | MS_PRIVATE)


def current_ns(kind):
    return os.open(f"/proc/thread-self/ns/{kind}", os.O_RDONLY)


def enter_mount_ns(fd):
    syscall("unshare", CLONE_FS)  # setns refuses while a finished thread still shares it
    syscall("setns", fd, CLONE_NEWNS)


@contextlib.contextmanager
def inside(netns=None):
    """Run the body in the network namespace at path `netns`, or in a new one."""
    home = current_ns("net")
    try:
        if netns is None:
            syscall("unshare", CLONE_NEWNET)
        else:
            with open(netns) as target:
                syscall("setns", target.fileno(), CLONE_NEWNET)
        yield
    finally:
        syscall("setns", home, CLONE_NEWNET)
        os.close(home)


def new_netns(name):
    path = f"/run/netns/{name}"
    open(path, "x").close()
    with inside():
        mount("/proc/thread-self/ns/net", path, flags=MS_BIND)
    return path


def ip(*commands):
    script = "\n".join(commands)
    subprocess.run(["ip", "-batch", "-"], input=script, text=True, check=True, env={"PATH": PATH})


def links():
    return {name for _, name in socket.if_nameindex()}
