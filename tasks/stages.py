"""The six tasks. The content store decides reuse; Prefect's cache follows it."""

import json
from dataclasses import dataclass
from typing import Any

from prefect import Task, task
from prefect.cache_policies import NO_CACHE, CachePolicy
from prefect.futures import PrefectFuture

from pteline.errors import GateError
from pteline.pipeline.building import Outcome
from pteline.pipeline.execution import Execution
from pteline.pipeline.recording import record
from pteline.pipeline.step import Step
from pteline.store.artifacts import Artifact


class StepRun:
    """A step on its way through Prefect, which records this parameter by name only."""

    __slots__ = ("built", "execution", "step", "stored")

    def __init__(self, execution: Execution, step: Step) -> None:
        self.execution = execution
        self.step = step
        self.stored: Artifact | None = execution.stored(step)
        self.built: Outcome | None = None

    @property
    def outcome(self) -> Outcome | None:
        """A cache hit skips the task's body, and happens only if the artifact is stored."""
        return self.built or (Outcome(self.stored, cached=True) if self.stored else None)

    def run(self) -> str:
        self.built = self.outcome or self.execution.build(self.step)
        if reason := self.step.rejection(self.built.artifact):
            raise GateError(reason)
        return self.built.artifact.digest


@dataclass
class ContentKey(CachePolicy):
    def compute_key(self, task_ctx: Any, inputs: dict[str, Any], flow_parameters: Any, **kwargs: Any) -> str:
        piece: StepRun = inputs["piece"]
        return piece.step.key(piece.execution.artifacts)


def _is_passing(_task: Any, _run: Any, state: Any) -> bool:
    return getattr(state.data, "is_passing", False)


_stage = task(
    cache_policy=ContentKey(),
    persist_result=True,
    result_serializer="json",
    retries=2,
    retry_delay_seconds=[2, 20],
    retry_condition_fn=_is_passing,
)


@_stage
def calibrate(piece: StepRun) -> str:
    """Cut the text into windows, measure the float model on them, and take reference scores from transformers."""
    return piece.run()


@_stage
def quantize(piece: StepRun) -> str:
    """Round the weights, and write the table of encodings."""
    return piece.run()


@_stage
def shard(piece: StepRun) -> str:
    """Cut out the weights of one run of layers."""
    return piece.run()


@_stage
def lower(piece: StepRun) -> str:
    """Compile one shard's delegates, or assemble model.pte."""
    return piece.run()


@_stage
def validate(piece: StepRun) -> str:
    """Measure the file, or apply the gates. A rejected file fails this task."""
    return piece.run()


@_stage
def publish(piece: StepRun) -> str:
    """Store the bundle as the latest release."""
    return piece.run()


@task(name="record", task_run_name="record in DVC", cache_policy=NO_CACHE)
def record_in_dvc(execution: Execution) -> None:
    """Add the bundles to the DVC project."""
    record(execution)


_TASKS: dict[str, Task[[StepRun], str]] = {t.name: t for t in (calibrate, quantize, shard, lower, validate, publish)}


def _has_readable_record(piece: StepRun) -> bool:
    """Prefect fails a task whose cache record is damaged, as one is if the disk filled while it was written."""
    key = piece.step.key(piece.execution.artifacts)
    try:
        json.loads((piece.execution.request.workspace.prefect_results / key).read_bytes())
    except (OSError, ValueError):
        return False
    return True


def submit(piece: StepRun, after: list[PrefectFuture[str]]) -> PrefectFuture[str]:
    # A hit never runs the body, so the artifact is verified before, and a damaged one forces a refresh.
    refresh = not (piece.stored and _has_readable_record(piece))
    configured = _TASKS[piece.step.stage].with_options(task_run_name=piece.step.label, refresh_cache=refresh)
    return configured.submit(piece, wait_for=after, return_state=False)
