"""What a run has to tell those who were not watching."""

from typing import Any, Literal

from pteline.config import Config
from pteline.errors import InputError, PtelineError, UnreachableError
from pteline.pipeline.execution import Execution
from pteline.pipeline.summary import Summary, TargetSummary
from pteline.records import Record
from pteline.store.entries import LATEST

Status = Literal["published", "rejected", "failed"]


class ReleaseEvent(Record):
    """`rejected` is the fault of the checkpoint or the config, so another try would end alike. `failed` may not."""

    name: str
    target: str
    channel: str  # that the run was to move
    status: Status
    is_news: bool = True
    details: dict[str, Any]


def events_of(execution: Execution, summary: Summary) -> list[ReleaseEvent]:
    request = execution.request
    origin = {
        "source": request.config.model.source,
        "revision": request.commit,
        "checkpoint": request.checkpoint.digest,
    }
    # A checkpoint that changed under the run has not been judged.
    was_disturbed = any(target.error for target in summary.targets.values()) and _has_changed(execution)
    return [
        ReleaseEvent(
            name=summary.name,
            target=name,
            channel=request.channel,
            status=_status_of(target),
            is_news=not (was_disturbed if target.error else target.stages["publish"].cached),
            details=origin
            | target.model_dump(mode="json", include={"version", "bundle", "remote", "report", "metrics", "cause"})
            | {"message": target.error and target.error.message},
        )
        for name, target in summary.targets.items()
    ]


def events_of_refusal(config: Config, targets: list[str], error: PtelineError) -> list[ReleaseEvent]:
    """For a run that never began."""
    details = {"source": config.model.source, "cause": error.kind, "message": str(error)}
    status: Status = "rejected" if is_rejection(error) else "failed"
    return [
        ReleaseEvent(
            name=config.name, target=name, channel=config.publish.channel or LATEST, status=status, details=details
        )
        for name in targets or config.targets
    ]


def is_rejection(error: PtelineError) -> bool:
    return isinstance(error, InputError) and not isinstance(error, UnreachableError)


def _status_of(target: TargetSummary) -> Status:
    if not target.error:
        return "published"
    if target.cause in ("lab", "no_device"):
        return "failed"
    is_unreadable = target.error.kind == InputError.kind and target.cause != "publish"
    return "rejected" if target.status == "rejected" or is_unreadable else "failed"


def _has_changed(execution: Execution) -> bool:
    try:
        execution.request.checkpoint.watch.check()
    except InputError:
        return True
    return False
