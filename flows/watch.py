"""The watch flow: export when the source or the config has changed."""

from pathlib import Path
from typing import Annotated, Any

from filelock import Timeout
from prefect import State, flow, get_run_logger
from prefect.states import Completed, Failed
from prefect.variables import Variable
from pydantic import Field

from pteline.config import Config, load_config
from pteline.errors import PtelineError
from pteline.files import value_digest
from pteline.flows.export import export
from pteline.flows.form import checked, refused, running
from pteline.pipeline.events import Status, events_of, is_rejection
from pteline.pipeline.summary import summarize
from pteline.pipeline.watching import Sighting, Watched, settled, sight
from pteline.request.resolving import Request
from pteline.schedule import SETTLE_SECONDS
from pteline.store.workspace import Workspace, default_root
from pteline.tasks.artifacts import key_from

_PATIENCE = 4  # a checkpoint that cannot be read may lack only its next file, so it gets this many times as long


@flow(name="pteline-watch", persist_result=False)
def watch(config: Annotated[str, Field(description="The pipeline's YAML file.")]) -> State[Any]:
    """Looks at the source without downloading it, and exports it if it has changed."""
    try:
        loaded, workspace = load_config(Path(config)), Workspace(default_root())
        with workspace.in_use(), workspace.lock(f"watch-{loaded.name}").acquire(blocking=False):
            return _look(loaded)
    except Timeout:
        return Completed(name="Busy", message="An earlier run is still at work.")
    except PtelineError as error:
        return Failed(message=str(error))


def _look(config: Config) -> State[Any]:
    # On the server, so that a worker which starts afresh each time remembers too.
    variable = f"pteline-watch-{key_from(config.name)}-{value_digest(config.name)[:6]}"
    before = Watched.model_validate(Variable.get(variable, default={}))
    try:
        state, now = _export_if_due(config, before.model_copy(update={"trouble": None}))
    except PtelineError as error:
        state = Failed(message=str(error)) if before.trouble == str(error)[:1000] else refused(config, [], error)
        now = before.model_copy(update={"trouble": str(error)[:1000]})
    if now != before:
        Variable.set(variable, now.model_dump(mode="json"), overwrite=True)
    return state


def _export_if_due(config: Config, watched: Watched) -> tuple[State[Any], Watched]:
    seconds, sighting = config.schedule.settle if config.schedule else SETTLE_SECONDS, sight(config)
    while watched.is_due(sighting.version) and not sighting.is_empty:
        get_run_logger().info("Found a version to export. Waiting until it stops changing.")
        if (sighting := settled(config, sighting, seconds)).is_empty or not watched.is_due(sighting.version):
            break
        try:
            request = checked(config, [])
        except PtelineError as error:
            doubted, sighting = sighting, settled(config, sighting, _PATIENCE * seconds)
            if sighting == doubted:
                status: Status = "rejected" if is_rejection(error) else "failed"
                return refused(config, [], error), watched.after(sighting.version, status)
            continue
        read, sighting = sighting, sight(config)
        if sighting.version == read.version:  # or else a copy went on while it was read
            return _export(request, sighting, watched)
    if sighting.is_empty:
        return Completed(name="Waiting", message="There is no checkpoint at the source yet."), watched
    retry = f" It is tried again after {watched.retry_at:%Y-%m-%d %H:%M} UTC." if watched.retry_at else ""
    return Completed(name="Unchanged", message=f"This version's export ended as {watched.status}.{retry}"), watched


def _export(request: Request, sighting: Sighting, watched: Watched) -> tuple[State[Any], Watched]:
    with running(request) as execution:
        ended = export(request.config.name, execution, return_state=True)
        summary = summarize(execution)
        statuses = {event.status for event in events_of(execution, summary)}
    if ended.is_completed():
        return Completed(name="Published", message=ended.message), watched.after(sighting.version, "published")
    is_final = not summary.dvc_error and statuses - {"published"} == {"rejected"}
    state: State[Any] = Failed(name="Rejected" if is_final else "Failed", message=ended.message)
    return state, watched.after(sighting.version, "rejected" if is_final else "failed")
