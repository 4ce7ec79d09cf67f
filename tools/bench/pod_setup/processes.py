"""Running a plugin and accounting for what it used."""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import tempfile
import threading
import time
from dataclasses import dataclass, field

from . import Failure, now
from .namespaces import libc, syscall

PR_SET_CHILD_SUBREAPER, PIPE_BYTES = 36, 65536
PLUGIN_TIMEOUT_S, DETACHED_TIMEOUT_S = 60, 3


@dataclass
class Cost:
    wall: float = 0.0
    cpu: float = 0.0
    rss_kib: int = 0
    by_plugin: dict = field(default_factory=dict)


def spawn(path, env, stdio):
    """os.posix_spawn, except that it lets other threads run, which a burst needs."""
    argv = (ctypes.c_char_p * 2)(path.encode())
    envp = (ctypes.c_char_p * (len(env) + 1))(*(f"{k}={v}".encode() for k, v in env.items()))
    pid, actions = ctypes.c_int(), (ctypes.c_void_p * 32)()
    libc.posix_spawn_file_actions_init(actions)
    for number, fd in enumerate(stdio):
        libc.posix_spawn_file_actions_adddup2(actions, fd, number)
    code = libc.posix_spawn(ctypes.byref(pid), path.encode(), actions, None, argv, envp)
    libc.posix_spawn_file_actions_destroy(actions)
    if code:
        raise Failure(f"cannot run {path}: {os.strerror(code)}")
    return pid.value


def feed(pipe, data):
    """Write to a pipe and close it. What does not fit takes a thread, since the reader may not have started."""

    def write():
        with contextlib.suppress(BrokenPipeError):
            os.write(pipe, data)
        os.close(pipe)

    if len(data) <= PIPE_BYTES:
        write()
    else:
        threading.Thread(target=write).start()


def execute(path, env, stdin, measure_rss=False):
    """Run one program to the end; return (status, stdout, stderr, rusage)."""
    (in_r, in_w), (out_r, out_w), (err_r, err_w) = os.pipe(), os.pipe(), os.pipe()
    if measure_rss:
        # A child's peak RSS starts from its parent's. Let a small shell be the parent
        # and adopt the plugin, which waits for its input until the shell has gone.
        with tempfile.NamedTemporaryFile("r", dir="/run") as pid_file:
            script = 'exec 3<&0; "$0" <&3 3<&- & echo $! >"$1"'
            argv = ["/bin/sh", "-c", script, path, pid_file.name]
            subprocess.run(argv, env=env, stdin=in_r, stdout=out_w, stderr=err_w, check=True)
            pid = int(pid_file.read())
        feed(in_w, stdin)
    else:
        feed(in_w, stdin)
        pid = spawn(path, env, (in_r, out_w, err_w))
    for fd in (in_r, out_w, err_w):
        os.close(fd)
    output, pending, poller = {out_r: b"", err_r: b""}, 2, select.poll()
    for fd in output:
        poller.register(fd, select.POLLIN)
    while pending:
        events = poller.poll(PLUGIN_TIMEOUT_S * 1000)
        if not events:
            os.kill(pid, signal.SIGKILL)
            output[err_r] += b" (timed out)"
            break
        for fd, _ in events:
            chunk = os.read(fd, 65536)
            output[fd] += chunk
            if not chunk:
                poller.unregister(fd)
                pending -= 1
    _, status, usage = os.wait4(pid, 0)
    for fd in output:
        os.close(fd)
    return status if not pending else -1, output[out_r], output[err_r], usage


def adopt_detached():
    """Become the parent of whatever a plugin leaves behind, so that it is charged for it."""
    syscall("prctl", PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def reap_detached():
    """Wait for processes that plugins left behind; return the CPU time of each."""
    cpus, deadline = [], now() + DETACHED_TIMEOUT_S
    while now() < deadline:
        try:
            pid, _, usage = os.wait4(-1, os.WNOHANG)
        except ChildProcessError:
            return cpus
        if pid:
            cpus.append(usage.ru_utime + usage.ru_stime)
        else:
            time.sleep(0.001)
    raise Failure("a plugin left a process running")
