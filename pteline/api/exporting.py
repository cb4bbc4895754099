"""`pteline.plan` and `pteline.run`."""

import contextlib
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pteline.addresses import PathLike
from pteline.api.arguments import Overrides, as_json, as_settings, configured, listed
from pteline.cache.slots import available_cores
from pteline.deferred import deferred_imports
from pteline.errors import InputError, PtelineError
from pteline.flows.connection import is_in_a_flow
from pteline.flows.launch import launch
from pteline.pipeline.execution import Event, Execution, executing
from pteline.pipeline.planning import Plan, check_room, make_plan
from pteline.pipeline.summary import Summary, summarize
from pteline.process.isolated import run_isolated
from pteline.process.progress import report
from pteline.records import Record
from pteline.request.resolving import Request, prepare
from pteline.store.workspace import Workspace, root_or_default

with deferred_imports():
    from pteline.flows.dispatch import dispatch
    from pteline.flows.export import export

__all__ = ["Plan", "Progress", "Summary", "plan", "run"]


class Progress(Record):
    step: str
    state: str  # waiting, running, built, reused or failed
    fraction: float | None


def plan(
    config: PathLike | Mapping[str, Any],
    *,
    targets: Sequence[str] | None = None,
    overrides: Overrides = (),
    jobs: int | None = None,
    workspace: PathLike | None = None,
) -> Plan:
    """Check a config, its checkpoint and its data, and return what a run would do."""
    return make_plan(_request(config, as_settings(overrides), targets, workspace), _checked(jobs))


def run(
    config: PathLike | Mapping[str, Any],
    *,
    targets: Sequence[str] | None = None,
    overrides: Overrides = (),
    channel: str | None = None,
    note: str | None = None,
    jobs: int | None = None,
    workspace: PathLike | None = None,
    on_progress: Callable[[Progress], None] | None = None,
) -> Summary:
    """Export, validate and publish. Bad input raises; a target that is rejected or fails says so in the result."""
    settings, tell = as_settings(overrides, channel, note), on_progress or (lambda progress: None)
    if is_in_a_flow():
        return _run(_request(config, settings, targets, workspace), _checked(jobs), tell)

    def listen(message: dict[str, Any]) -> None:
        if "progress" in message:
            tell(Progress.model_validate(message["progress"]))

    # Prefect reads its settings once, when it is imported. Those of our own server must not become the caller's.
    configured(config, settings)
    arguments = {"config": as_json(config), "settings": settings, "targets": listed(targets), "jobs": _checked(jobs)}
    return Summary.model_validate(
        run_isolated("run", _run_apart, arguments | {"workspace": root_or_default(workspace)}, listen)
    )


def run_export(execution: Execution) -> Summary:
    """Run the export flow. Every failure ends up in the summary."""
    try:
        if execution.request.buildable:
            launch(export, execution)
            if execution.ended_tasks is None:
                raise PtelineError("Interrupted. Finished steps are kept.")
    except Exception as error:
        with contextlib.suppress(OSError):
            traceback.print_exc()
        execution.fail_unfinished(error)
    return summarize(execution)


def _request(
    config: PathLike | Mapping[str, Any], settings: list[str], targets: Sequence[str] | None, workspace: PathLike | None
) -> Request:
    return prepare(configured(config, settings), Workspace(root_or_default(workspace)), listed(targets))


def _checked(jobs: int | None) -> int | None:
    if jobs is not None and not (isinstance(jobs, int) and jobs > 0):
        raise InputError(f"jobs should be a number above 0, got {jobs!r}.")
    return jobs


def _run(request: Request, jobs: int | None, tell: Callable[[Progress], None]) -> Summary:
    one_at_a_time = threading.Lock()

    def on_event(event: Event) -> None:
        with one_at_a_time:
            tell(Progress(step=event.step.label, state=event.state, fraction=event.fraction))

    check_room(request)
    with executing(request, jobs or available_cores(), on_event, dispatch) as execution:
        return run_export(execution)


def _run_apart(
    config: str | dict[str, Any], settings: list[str], targets: list[str], jobs: int | None, workspace: Path
) -> Summary:
    return _run(_request(config, settings, targets, workspace), jobs, lambda progress: report({"progress": progress}))
