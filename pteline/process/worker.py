"""Runs one function. The call arrives as JSON on standard input; messages leave as JSON lines on standard output."""

import contextlib
import faulthandler
import gc
import json
import os
import sys
import traceback
from collections.abc import Mapping
from functools import wraps
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NoReturn

from pydantic import validate_call
from pydantic_core import to_jsonable_python

from pteline.errors import PtelineError, as_named_error
from pteline.process.progress import add_listener


def call(function: str, arguments: dict[str, Any]) -> Any:
    """Call `module:name`, turning JSON values into the types that it declares.

    An argument with a `watch` names files. If one of them changes during the call, the call fails.
    """
    job = resolve_name(function)

    @wraps(job)
    def watched(**typed: Any) -> Any:
        watches = [value.watch for value in typed.values() if hasattr(value, "watch")]
        try:
            return job(**typed)
        finally:  # also the likely cause of any other error
            for watch in watches:
                watch.check()

    return validate_call(watched)(**arguments)


def environment_with(changes: Mapping[str, str]) -> dict[str, str]:
    defaults = {
        # By default torch's idle threads spin for so long that a busy machine makes a step several times slower.
        "GOMP_SPINCOUNT": "2000",
        # Without huge pages, the kernel takes an eighth of a run's time to supply large tensors.
        "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
    }
    return {**defaults, **os.environ, **changes}


def serve(request: bytes) -> NoReturn:
    channel = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # from here on, whatever a library prints goes to the log

    def send(message: dict[str, Any]) -> None:
        print(json.dumps(to_jsonable_python(message)), file=channel, flush=True)

    add_listener(send)
    faulthandler.enable()  # so that the log says where a native crash happened
    with contextlib.suppress(OSError):
        # When memory runs out, Linux should kill this process and spare the one that can explain it.
        Path("/proc/self/oom_score_adj").write_text("800")
    # Imports and tracing make millions of objects that stay; scanning them at the default rate is a third of the time.
    gc.set_threshold(200_000, 20, 20)
    try:
        send({"result": call(**json.loads(request))})
    except Exception as error:
        named = as_named_error(error)
        first_line = str(error).strip().partition("\n")[0][:300]
        failure = named or PtelineError(f"{type(error).__name__}: {first_line}")
        with contextlib.suppress(OSError):
            traceback.print_exc()
        send({"error": str(failure), "kind": failure.kind, "expected": bool(named), "passing": failure.is_passing})
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(0)  # native libraries are slow to unload, and some crash doing it


if __name__ == "__main__":
    serve(sys.stdin.buffer.readline())
