"""The export flow as a deployment runs it: from parameters that the UI shows as a form."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from prefect import State, flow, get_run_logger
from prefect.states import Failed
from pydantic import Field

from pteline.cache.slots import available_cores
from pteline.config import Config, load_config, setting
from pteline.errors import PtelineError
from pteline.flows.dispatch import dispatch
from pteline.flows.export import EXPORT_FLOW, carry_out
from pteline.pipeline.events import events_of_refusal, is_rejection
from pteline.pipeline.execution import Execution, executing
from pteline.pipeline.planning import check_room
from pteline.quant.effort import Effort
from pteline.request.resolving import Request, prepare
from pteline.store.entries import TRIAL
from pteline.store.workspace import Workspace, default_root
from pteline.tasks.events import announce


@flow(name=EXPORT_FLOW, persist_result=True)
def export_config(
    config: Annotated[str, Field(description="The pipeline's YAML file.")],
    targets: Annotated[list[str], Field(description="Leave it empty for all.")] = [],  # noqa: B006 - never changed
    source: Annotated[str, Field(description="Another checkpoint than the config's.")] = "",
    revision: Annotated[str, Field(description="A branch, tag or commit, on the hub or in DVC.")] = "",
    effort: Annotated[
        Literal["as configured", Effort], Field(description="How long quantize works.")
    ] = "as configured",
    overrides: Annotated[list[str], Field(description="KEY=VALUE, as for --set.")] = [],  # noqa: B006
    adapter: Annotated[str, Field(description="Another PEFT adapter than the config's.")] = "",
    channel: Annotated[str, Field(description="The one to move. Default: trial if anything above is changed.")] = "",
    note: Annotated[str, Field(description="Kept with the release, and in the channel's history.")] = "",
) -> State[Any]:
    """Calibrates, quantizes, shards, lowers, validates and publishes."""
    try:
        values = {"model.source": source.strip(), "model.revision": revision.strip(), "model.adapter": adapter.strip()}
        if effort != "as configured":
            values |= {f"targets.{name}.effort": effort for name in load_config(Path(config), overrides).targets}
        changes = [*overrides, *_settings(values)]
        trial = setting("publish.channel", TRIAL if changes else None)
        chosen = _settings({"publish.channel": channel.strip(), "publish.note": note.strip()})
        loaded = load_config(Path(config), [*changes, *trial, *chosen])
    except PtelineError as error:
        return Failed(message=str(error), data=error)
    try:
        request = checked(loaded, targets)
    except PtelineError as error:
        return refused(loaded, targets, error)
    with running(request) as execution:
        return carry_out(execution)


def _settings(values: dict[str, str]) -> list[str]:
    return [each for key, value in values.items() for each in setting(key, value or None)]


def checked(config: Config, targets: list[str]) -> Request:
    request = prepare(config, Workspace(default_root()), targets)
    check_room(request)
    return request


def refused(config: Config, targets: list[str], error: PtelineError) -> State[Any]:
    announce(events_of_refusal(config, targets, error))
    return Failed(name="Rejected" if is_rejection(error) else "Failed", message=str(error), data=error)


@contextlib.contextmanager
def running(request: Request) -> Iterator[Execution]:
    with executing(request, available_cores(), lambda event: None, dispatch) as execution:
        get_run_logger().info("Each step's log is in %s.", execution.logs)
        yield execution
