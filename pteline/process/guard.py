"""Stands between pteline and a worker, so that even a pteline killed with SIGKILL leaves nothing behind.

The parent holds the guard's standard input open. When it closes, for whatever reason, the guard kills the worker and
removes the worker's scratch folders. A thread inside the worker could not: native code may never let it run.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading


def main(scratch: list[str]) -> None:
    request = sys.stdin.buffer.readline()
    worker = subprocess.Popen([sys.executable, "-P", "-m", "pteline.process.worker"], stdin=subprocess.PIPE)
    threading.Thread(target=_feed_and_watch, args=(worker, request), daemon=True).start()
    _, status, usage = os.wait4(worker.pid, 0)
    for folder in scratch:
        shutil.rmtree(folder, ignore_errors=True)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    with contextlib.suppress(BrokenPipeError):
        message = {"exit": os.waitstatus_to_exitcode(status), "peak_rss_bytes": peak}
        os.write(1, f"\n{json.dumps(message)}\n".encode())
    os.killpg(os.getpid(), signal.SIGKILL)  # whatever the worker started, and this process


def _feed_and_watch(worker: "subprocess.Popen[bytes]", request: bytes) -> None:
    assert worker.stdin is not None
    with contextlib.suppress(BrokenPipeError), worker.stdin:
        worker.stdin.write(request)
    os.read(0, 1)
    with contextlib.suppress(ProcessLookupError):
        os.kill(worker.pid, signal.SIGKILL)


if __name__ == "__main__":
    main(sys.argv[1:])
