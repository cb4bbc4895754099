"""Running the export flow against the user's Prefect server, or an embedded one that lives as long as the run.

Prefect reads its settings when it is imported, so nothing here imports it before they are set.
"""

import contextlib
import os
import secrets
import shutil
import sqlite3
import time
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

from pteline.errors import PtelineError
from pteline.pipeline.execution import Execution
from pteline.process.child import Call, start_child

_START_SECONDS = 300
_RECORDING_SECONDS = 15
_EMBEDDED_SETTINGS = {
    "PREFECT_UI_ENABLED": "false",
    "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
    "PREFECT_SERVER_DATABASE_TIMEOUT": "60",  # runs in one workspace share the database
    "PREFECT_LOGGING_COLORS": "false",
}
_NO_ANALYTICS = {"PREFECT_SERVER_ANALYTICS_ENABLED": "false", "DO_NOT_TRACK": "1"}


def run_export(execution: Execution) -> None:
    workspace = execution.request.workspace
    with contextlib.ExitStack() as stack:
        has_server = bool(os.environ.get("PREFECT_API_URL"))
        if not has_server:
            for name in [name for name in os.environ if name.startswith("PREFECT_")]:
                del os.environ[name]  # they describe some other server, and its database
        os.environ.update(_NO_ANALYTICS, PREFECT_LOCAL_STORAGE_PATH=str(workspace.prefect_results))
        if has_server:
            _check_reachable()
        else:
            stack.enter_context(_embedded_server(execution))
        from pteline.flows.export import export

        state = export(execution.request.config.name, execution, return_state=True)
        _await_recording(state.state_details.flow_run_id, len(execution.outcomes.keys() | execution.failures.keys()))
        if execution.ready():
            state.result()  # the flow itself broke


@contextlib.contextmanager
def _embedded_server(execution: Execution) -> Iterator[None]:
    workspace = execution.request.workspace
    home, password = workspace.prefect / "server", f"pteline:{secrets.token_hex(16)}"
    os.environ.update(
        _EMBEDDED_SETTINGS,
        PREFECT_HOME=str(home),
        PREFECT_API_AUTH_STRING=password,
        PREFECT_SERVER_API_AUTH_STRING=password,
    )
    for name in ("NO_PROXY", "no_proxy"):
        os.environ[name] = ",".join(filter(None, [os.environ.get(name), "127.0.0.1"]))
    call = Call(
        "Prefect's server", "pteline.flows.server:serve", {}, execution.logs / "prefect-server.log", _START_SECONDS
    )
    with contextlib.ExitStack() as stack:
        with workspace.lock("prefect"):  # two servers must not create the database at once
            started = home / "started"
            # SQLite cannot resume a first start that was cut off. All that is lost here is the history of runs.
            if not started.exists() or _is_damaged(home / "prefect.db"):
                shutil.rmtree(workspace.prefect, ignore_errors=True)
            home.mkdir(parents=True, exist_ok=True)
            messages = stack.enter_context(start_child(call))
            try:
                os.environ["PREFECT_API_URL"] = f"http://127.0.0.1:{next(messages)['text']}/api"
                import_module("pteline.flows.export")
                next(messages)
            except PtelineError as error:
                raise PtelineError(f"{error} If this persists, delete {home}, which holds only run history.") from None
            started.touch()
        yield


def _is_damaged(database: Path) -> bool:
    try:
        with contextlib.closing(sqlite3.connect(database)) as connection:
            return connection.execute("pragma quick_check").fetchone() != ("ok",)
    except sqlite3.OperationalError:
        return False  # busy, or out of space
    except sqlite3.DatabaseError:
        return True


def _check_reachable() -> None:
    from prefect import get_client

    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            raise PtelineError(
                f"The Prefect server in PREFECT_API_URL does not answer ({type(error).__name__}). "
                "Start it, or unset the variable to use the embedded server."
            )


def _await_recording(flow_run_id: Any, tasks: int) -> None:
    """Task runs reach the database as events, which are lost if the server stops first."""
    from prefect import get_client
    from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    this_run = FlowRunFilter(id=FlowRunFilterId(any_=[flow_run_id]))
    deadline = time.monotonic() + _RECORDING_SECONDS
    # The release is already safe; a gap in the history must not fail the run.
    with contextlib.suppress(Exception), get_client(sync_client=True) as client:
        while time.monotonic() < deadline:
            runs = client.read_task_runs(flow_run_filter=this_run)
            if sum(bool(run.state and run.state.is_final()) for run in runs) >= min(tasks, 200):
                break
            time.sleep(0.1)
    for worker in (APILogWorker, EventsWorker):
        worker.drain_all(timeout=_RECORDING_SECONDS)
