"""Stands between pteline and a worker, so that even a pteline killed with SIGKILL leaves no process or scratch.

The parent holds the guard's standard input open. When it closes, for whatever reason, the guard kills the worker and
removes the worker's scratch folders. A thread inside the worker could not: native code may never let it run.
"""

import contextlib
import json
import os
import shutil
import signal
import sys
import threading
from collections.abc import Callable


def watch(scratch: list[str], start_worker: Callable[[bytes], int]) -> None:
    """It leads a session of its own. `start_worker` takes the call, and gives a process id."""
    os.write(1, f"{os.getpid()}\n".encode())
    worker = start_worker(sys.stdin.buffer.readline())
    threading.Thread(target=_kill_when_orphaned, args=(worker,), daemon=True).start()
    _, status, usage = os.wait4(worker, 0)
    for folder in scratch:
        shutil.rmtree(folder, ignore_errors=True)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    with contextlib.suppress(BrokenPipeError):
        message = {"exit": os.waitstatus_to_exitcode(status), "peak_rss_bytes": peak}
        os.write(1, f"\n{json.dumps(message)}\n".encode())
    os.killpg(os.getpid(), signal.SIGKILL)  # whatever the worker started, and this process


def _spawn_worker(request: bytes) -> int:
    theirs, ours = os.pipe()
    command = [sys.executable, "-P", "-m", "pteline.process.worker"]
    pid = os.posix_spawn(sys.executable, command, os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, theirs, 0)])
    os.close(theirs)
    with contextlib.suppress(BrokenPipeError), os.fdopen(ours, "wb") as pipe:
        pipe.write(request)
    return pid


def _kill_when_orphaned(worker: int) -> None:
    os.read(0, 1)
    with contextlib.suppress(ProcessLookupError):
        os.kill(worker, signal.SIGKILL)


if __name__ == "__main__":
    watch(sys.argv[1:], _spawn_worker)
