"""The parent's side of a child process: its messages, its deadline, and a name for however it died."""

import contextlib
import json
import os
import selectors
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from pteline.deferred import address_of
from pteline.errors import CrashError, DeadlineError, OutOfMemoryError, PtelineError, error_of_kind
from pteline.process.progress import Listener
from pteline.process.warm import WarmStarter
from pteline.process.worker import environment_with

_POLL_SECONDS = 0.2
_STOP_SECONDS = 30


@dataclass(frozen=True)
class Call:
    label: str
    function: Callable[..., Any]
    arguments: Mapping[str, Any]
    log: Path
    deadline_seconds: float
    scratch: Sequence[Path] = ()  # removed when the child ends, however it ends
    environment: Mapping[str, str] = field(default_factory=dict)
    starter: WarmStarter | None = None
    imports: Sequence[str] = ()  # that the starter may as well make, for this call and later ones


@dataclass(frozen=True)
class Finished:
    result: Any
    peak_rss_bytes: int


def run_in_child(call: Call, listener: Listener | None = None, cancelled: threading.Event | None = None) -> Finished:
    with start_child(call, cancelled) as messages:
        seen: dict[str, Any] = {}
        for message in messages:
            seen |= message
            if listener:
                listener(message)
    return Finished(seen["result"], seen["peak_rss_bytes"])


@contextlib.contextmanager
def start_child(call: Call, cancelled: threading.Event | None = None) -> Iterator[Iterator[dict[str, Any]]]:
    """Yields the child's messages, which raise if it fails. Leaving the block kills it."""
    call.log.parent.mkdir(parents=True, exist_ok=True)
    (their_input, to_guard), (from_guard, their_output) = os.pipe(), os.pipe()
    spawned, leaders = None, list[int]()
    try:
        try:
            spawned = _start_guard(call, their_input, their_output)
        finally:
            os.close(their_input)
            os.close(their_output)
        with contextlib.suppress(BrokenPipeError), os.fdopen(to_guard, "wb", closefd=False) as pipe:
            pipe.write(to_json({"function": call.function, "arguments": call.arguments}, fallback=address_of) + b"\n")
        yield _messages(call, from_guard, cancelled or threading.Event(), leaders)
    finally:
        os.close(to_guard)
        _await_end(from_guard)
        os.close(from_guard)
        for leader in [spawned.pid] if spawned else leaders:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(leader, signal.SIGKILL)  # in case the guard itself was killed
        if spawned:
            spawned.wait()


def _start_guard(call: Call, stdin: int, stdout: int) -> "subprocess.Popen[bytes] | None":
    """Gives nothing if the guard is another process's child."""
    scratch, environment = list(map(str, call.scratch)), environment_with(call.environment)
    with call.log.open("ab") as log:
        if call.starter and call.starter.start_guard([stdin, stdout, log.fileno()], scratch, environment, call.imports):
            return None
        command = [sys.executable, "-P", "-m", "pteline.process.guard", *scratch]
        return subprocess.Popen(
            command, stdin=stdin, stdout=stdout, stderr=log, env=environment, start_new_session=True
        )


def _await_end(pipe: int) -> None:
    """The guard holds the other end until it has cleaned up."""
    deadline = time.monotonic() + _STOP_SECONDS
    with selectors.DefaultSelector() as selector:
        selector.register(pipe, selectors.EVENT_READ)
        while selector.select(deadline - time.monotonic()) and os.read(pipe, 1 << 16) and time.monotonic() < deadline:
            pass


def _messages(call: Call, pipe: int, cancelled: threading.Event, leaders: list[int]) -> Iterator[dict[str, Any]]:
    """The first line is the guard's process id, which goes to `leaders`."""
    finished, lines = False, _lines(call, pipe, cancelled)
    leaders += map(int, islice(lines, 1))
    for line in lines:
        try:
            message = json.loads(line)
        except ValueError:
            continue  # a blank line, or one that a kill cut short
        if "error" in message:
            text = message["error"] if message["expected"] else f"{message['error']} (see {call.log})"
            raise error_of_kind(message["kind"], f"{call.label}: {text}", message["passing"])
        finished = finished or "result" in message
        if "exit" in message and not finished:
            raise _death(call, message["exit"], message["peak_rss_bytes"])
        yield message
        if "exit" in message:
            return
    raise CrashError(f"{call.label} was killed from outside. Run again; finished steps are kept.")


def _lines(call: Call, pipe: int, cancelled: threading.Event) -> Iterator[bytes]:
    deadline, pending = time.monotonic() + call.deadline_seconds, b""
    with selectors.DefaultSelector() as selector:
        selector.register(pipe, selectors.EVENT_READ)
        while not cancelled.is_set():
            if time.monotonic() > deadline:
                raise DeadlineError(
                    f"{call.label} passed its deadline of {call.deadline_seconds / 60:.3g} minutes and was stopped "
                    f"(see {call.log}). If a step needs longer, set step_timeout_minutes in the config."
                )
            if selector.select(_POLL_SECONDS):
                received = os.read(pipe, 1 << 16)
                if not received:
                    return
                *lines, pending = (pending + received).split(b"\n")
                yield from lines
    raise PtelineError(f"{call.label} was cancelled.")


def _death(call: Call, code: int, peak: int) -> PtelineError:
    if code == -signal.SIGKILL:
        return OutOfMemoryError(
            f"{call.label} was killed (SIGKILL) while holding {peak / 1e9:.1f} GB, most likely because memory ran out. "
            "Close other programs or pass --jobs 1, and run again; finished steps are kept."
        )
    how = signal.Signals(-code).name if code < 0 else f"exit status {code}"
    error = CrashError(f"{call.label} crashed ({how}); see {call.log}. `pteline doctor` checks the installation.")
    error.is_fault = -code in (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE)
    return error
