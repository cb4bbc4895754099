"""Keeping a server and the deployments up until the command is stopped."""

import contextlib
import fcntl
import math
import os
import signal
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from pteline.deferred import deferred_imports
from pteline.errors import InputError, PtelineError
from pteline.flows.connection import PASSWORD_VARIABLE, Address, connected, has_server
from pteline.flows.server import LOOPBACK_NAMES
from pteline.process.child import Call, start_child
from pteline.store.workspace import Workspace

with deferred_imports():
    from pteline.flows.deployments import run_deployments

_STOP_SECONDS = 20


def check_address(address: Address) -> None:
    if not has_server() and address.host not in LOOPBACK_NAMES and ":" not in os.environ.get(PASSWORD_VARIABLE, ""):
        raise InputError(
            f"--host {address.host} would let others run code on this machine. Set {PASSWORD_VARIABLE} to "
            "USER:PASSWORD, or stay on 127.0.0.1 and use an SSH tunnel."
        )


def serve(
    configs: list[Path], workspace: Workspace, logs: Path, address: Address, on_ready: Callable[[str], None]
) -> None:
    """Ends only by an interrupt or an error. `on_ready` gets the API's address."""
    arguments = {"configs": configs, "owns_server": not has_server()}
    environment = {"PTELINE_WORKSPACE": str(workspace.root), "PYTHONSAFEPATH": "1"}
    call = Call(
        "The runner",
        run_deployments,
        arguments,
        logs / "runs.log",
        math.inf,
        (),
        environment,
    )
    with _sole_server(workspace), connected(workspace, logs, address), start_child(call) as messages:
        runner = psutil.Process(int(next(messages)["text"]))
        try:
            on_ready(os.environ["PREFECT_API_URL"])
            list(messages)
        except KeyboardInterrupt:
            with contextlib.suppress(psutil.Error):
                runner.send_signal(signal.SIGTERM)
                runner.wait(_STOP_SECONDS)
            raise
    raise PtelineError(f"The runner stopped; see {call.log}. Start `pteline serve` again.")


@contextlib.contextmanager
def _sole_server(workspace: Workspace) -> Iterator[None]:
    with (workspace.locks / "serve").open("a") as file:  # not a *.lock, which `gc` removes
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB if has_server() else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"`pteline serve` already runs in {workspace.root}. Give it all configs, or pass --workspace."
            ) from None
        yield
