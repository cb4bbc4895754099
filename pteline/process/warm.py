"""A process that imports the slow libraries once, and forks a guard for each job. It computes nothing itself.

It ends when its parent closes the socket, for whatever reason.
"""

import contextlib
import gc
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any, NoReturn

from pteline.process import guard, worker

_LONGEST_MESSAGE = 1 << 20


class WarmStarter:
    """The parent's side. The process starts with the first job."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._socket: socket.socket | None = None

    def start_guard(
        self, streams: Sequence[int], scratch: list[str], environment: Mapping[str, str], imports: Sequence[str]
    ) -> bool:
        """Says whether it could. Only on Linux is a fork safe once these libraries are loaded."""
        if sys.platform != "linux":
            return False
        message = json.dumps({"scratch": scratch, "environment": environment, "imports": imports}).encode()
        with self._lock, contextlib.suppress(OSError):
            if self._socket is None:
                self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
                with theirs:
                    self._process = subprocess.Popen(
                        [sys.executable, "-P", "-m", __name__],
                        stdin=theirs.fileno(),
                        stdout=subprocess.DEVNULL,
                        stderr=subprocess.DEVNULL,
                        env=worker.environment_with({}),
                        start_new_session=True,
                    )
            return bool(socket.send_fds(self._socket, [message], streams))
        return False

    def close(self) -> None:
        if self._socket:
            self._socket.close()
        if self._process:
            try:
                self._process.wait(1)
            except subprocess.TimeoutExpired:  # it is importing for a job that was cancelled
                self._process.kill()
                self._process.wait()


def main() -> NoReturn:
    gc.disable()  # nothing that is imported becomes garbage
    parent = socket.socket(fileno=0)
    while (received := socket.recv_fds(parent, _LONGEST_MESSAGE, 3))[0]:
        order, streams = json.loads(received[0]), received[1]
        for name in order["imports"]:
            with contextlib.suppress(Exception):  # the worker will meet it again, and report it
                import_module(name)
        gc.freeze()  # a collection in a worker would copy every page that it shares
        if os.fork() == 0:
            parent.detach()
            _become_guard(order, streams)
        for stream in streams:
            os.close(stream)
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
    os._exit(0)


def _become_guard(order: dict[str, Any], streams: list[int]) -> NoReturn:
    try:
        os.setsid()
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        os.environ.update(order["environment"])
        tempfile.tempdir = None
        guard.watch(order["scratch"], _fork_worker)
    finally:
        os._exit(1)


def _fork_worker(request: bytes) -> int:
    if not (pid := os.fork()):
        _become_worker(request)
    return pid


def _become_worker(request: bytes) -> NoReturn:
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(threads) and "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(int(threads))  # it has read the variable already
    gc.enable()
    worker.serve(request)


if __name__ == "__main__":
    main()
