"""The six tasks. The content store decides reuse; Prefect's cache follows it."""

import json
from dataclasses import dataclass
from typing import Any

from prefect import Task, task
from prefect.cache_policies import NO_CACHE, CachePolicy
from prefect.futures import PrefectFuture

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
    def outcome(self) -> Outcome:
        """After the task has completed. A cache hit skips its body, and happens only if the artifact is stored."""
        if self.built:
            return self.built
        assert self.stored is not None
        return Outcome(self.stored, cached=True)

    def run(self) -> str:
        self.built = Outcome(self.stored, cached=True) if self.stored else self.execution.build(self.step)
        return self.built.artifact.digest


@dataclass
class ContentKey(CachePolicy):
    def compute_key(self, task_ctx: Any, inputs: dict[str, Any], flow_parameters: Any, **kwargs: Any) -> str:
        piece: StepRun = inputs["piece"]
        return piece.step.key(piece.execution.artifacts)


_stage = task(cache_policy=ContentKey(), persist_result=True, result_serializer="json")


@_stage
def calibrate(piece: StepRun) -> str:
    """Token windows, the float model's statistics, and reference scores from transformers."""
    return piece.run()


@_stage
def quantize(piece: StepRun) -> str:
    """Integer weights and the table of encodings."""
    return piece.run()


@_stage
def shard(piece: StepRun) -> str:
    """The weights of one run of layers."""
    return piece.run()


@_stage
def lower(piece: StepRun) -> str:
    """One shard's delegates, or the assembled model.pte."""
    return piece.run()


@_stage
def validate(piece: StepRun) -> str:
    """The ladder's measurements, or the verdict on them."""
    return piece.run()


@_stage
def publish(piece: StepRun) -> str:
    """The bundle, as the latest release."""
    return piece.run()


@task(name="record", task_run_name="record in DVC", cache_policy=NO_CACHE)
def record_in_dvc(execution: Execution) -> None:
    """The bundles, as DVC's outputs."""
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
