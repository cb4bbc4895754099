"""The Prefect server to use: the user's, or one of our own that lives as long as the command.

Prefect reads its settings when it is imported, so nothing here imports it before they are set.
"""

import contextlib
import os
import secrets
import shutil
import sqlite3
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pteline.deferred import deferred_imports
from pteline.errors import InputError, PtelineError
from pteline.process.child import Call, start_child
from pteline.store.workspace import Workspace

with deferred_imports():
    from pteline.flows.server import serve

PASSWORD_VARIABLE = "PREFECT_SERVER_API_AUTH_STRING"
_START_SECONDS = 300
_NO_ANALYTICS = {"PREFECT_SERVER_ANALYTICS_ENABLED": "false", "DO_NOT_TRACK": "1"}
_OWN_SETTINGS = {
    "PREFECT_SERVER_DATABASE_TIMEOUT": "60",  # runs in one workspace share the database
    "PREFECT_LOGGING_COLORS": "false",
}
_EMBEDDED_SETTINGS = {
    "PREFECT_UI_ENABLED": "false",
    "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
    "PREFECT_CLIENT_MAX_RETRIES": "3",  # the pauses double, and with more a full disk takes minutes to be reported
}
_UI_SETTINGS = {
    "PREFECT_UI_API_URL": "/api",
    "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": "",  # the default lets any web page call the API
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "20",
}


@dataclass(frozen=True)
class Address:
    host: str
    port: int


def has_server() -> bool:
    return bool(os.environ.get("PREFECT_API_URL"))


def is_in_a_flow() -> bool:
    """Whether the caller is a flow or a task of the user's own, whose server is then the one to use."""
    context = sys.modules.get("prefect.context")
    return bool(context and (context.FlowRunContext.get() or context.TaskRunContext.get()))


@contextlib.contextmanager
def connected(
    workspace: Workspace, logs: Path, ui: Address | None = None, meanwhile: Callable[[], Any] = lambda: None
) -> Iterator[None]:
    """Without `ui`, a server of our own has only the API, on a free port and behind a random password."""
    is_joining, password = has_server(), os.environ.get(PASSWORD_VARIABLE) if ui else f"pteline:{secrets.token_hex(16)}"
    if not is_joining:
        for name in [name for name in os.environ if name.startswith("PREFECT_")]:
            del os.environ[name]  # they describe some other server, and its database
    os.environ.update(_NO_ANALYTICS, PREFECT_LOCAL_STORAGE_PATH=str(workspace.prefect / "results"))
    if is_joining:
        _check_reachable()
        yield
        return
    os.environ.update(_OWN_SETTINGS | (_UI_SETTINGS if ui else _EMBEDDED_SETTINGS))
    if password:
        os.environ.update({"PREFECT_API_AUTH_STRING": password, PASSWORD_VARIABLE: password})
    with _own_server(workspace, logs, ui, meanwhile):
        yield


def join() -> None:
    """For what only makes sense on a shared server."""
    if not has_server():
        raise InputError(
            "Labs meet on a Prefect server. Start one with `pteline serve`, and set PREFECT_API_URL to its address, "
            "such as http://127.0.0.1:4200/api."
        )
    os.environ.update(_NO_ANALYTICS)
    _check_reachable()


@contextlib.contextmanager
def _own_server(workspace: Workspace, logs: Path, ui: Address | None, meanwhile: Callable[[], Any]) -> Iterator[None]:
    home, address = workspace.prefect / "server", ui or Address("127.0.0.1", 0)
    host = "127.0.0.1" if address.host == "0.0.0.0" else address.host
    os.environ.update(PREFECT_HOME=str(home), PREFECT_UI_STATIC_DIRECTORY=str(home / "ui"))
    for name in ("NO_PROXY", "no_proxy"):
        os.environ[name] = ",".join(filter(None, [os.environ.get(name), host]))
    arguments = {"host": address.host, "port": address.port, "with_ui": bool(ui)}
    call = Call("Prefect's server", serve, arguments, logs / "prefect-server.log", _START_SECONDS)
    with contextlib.ExitStack() as stack:
        with workspace.lock("prefect"):  # two servers must not create the database at once
            started = home / "started"
            # SQLite cannot resume a first start that was cut off. All that is lost here is Prefect's own history.
            if not started.exists() or _is_damaged(home / "prefect.db"):
                shutil.rmtree(home, ignore_errors=True)
            home.mkdir(parents=True, exist_ok=True)
            messages = stack.enter_context(start_child(call))
            try:
                os.environ["PREFECT_API_URL"] = f"http://{host}:{next(messages)['text']}/api"
                meanwhile()
                next(messages)
            except InputError:
                raise
            except PtelineError as error:
                raise PtelineError(f"{error} If this persists, delete {home}, which holds no release.") from None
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

    try:
        with get_client(sync_client=True) as client:
            client.hello()  # unlike the health check, it needs the password
    except Exception as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403):
            advice = "Set PREFECT_API_AUTH_STRING, or PREFECT_API_KEY."
            raise InputError(f"The Prefect server in PREFECT_API_URL refused access. {advice}") from None
        raise PtelineError(
            f"The Prefect server in PREFECT_API_URL does not answer ({status or type(error).__name__}). "
            "Start it, or unset the variable to let pteline start its own."
        ) from None
