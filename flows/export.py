"""calibrate → quantize → shard → lower → validate → publish. Prefect starts each task once its inputs are there."""

from collections.abc import Iterator
from typing import Any

from prefect import State, flow
from prefect.futures import PrefectFuture
from prefect.states import Completed, Failed

from pteline.cache.step import Result
from pteline.errors import PtelineError
from pteline.flows.submitting import Submit, submitting
from pteline.pipeline.events import events_of
from pteline.pipeline.execution import Execution
from pteline.pipeline.recording import is_to_record
from pteline.pipeline.summary import summarize
from pteline.request.resolving import Request, Target
from pteline.stages.calibrate import FloatScores
from pteline.stages.devices import chosen
from pteline.stages.lower import Lowered
from pteline.stages.quantize import Quantized
from pteline.stages.shard import Sharded
from pteline.stages.validate import Validated
from pteline.store.entries import LATEST
from pteline.tasks.artifacts import attach_figures
from pteline.tasks.calibrate import calibrate, take_reference
from pteline.tasks.events import announce
from pteline.tasks.lower import assemble, choose, lower_shard
from pteline.tasks.publish import publish
from pteline.tasks.quantize import quantize
from pteline.tasks.record import record_in_dvc
from pteline.tasks.shard import shard
from pteline.tasks.validate import validate

EXPORT_FLOW = "pteline-export"


@flow(name=EXPORT_FLOW, flow_run_name="{name}", validate_parameters=False, persist_result=False)
def export(name: str, execution: Execution) -> State[Any]:
    return carry_out(execution)


def carry_out(execution: Execution) -> State[Any]:
    """Run an export. A task that fails stops only those that need it."""
    with submitting(execution) as submit:
        files = validated_files(submit, execution.request)
        together = list(files) if execution.request.config.publish.all_or_nothing else []
        for target, validated in together or files:
            submit(publish, target, validated, wait_for=[other for _, other in together])
    if is_to_record(execution):
        record_in_dvc(execution)
    return _ending(execution)


def validated_files(submit: Submit, request: Request) -> Iterator[tuple[Target, PrefectFuture[Validated]]]:
    if not (targets := request.buildable):
        return
    calibration, reference = submit(calibrate), submit(take_reference)
    weights = [(target, submit(quantize, target, calibration)) for target in targets]
    for target, quantized in sorted(weights, key=lambda each: bool(each[0].candidates)):
        if choice := tuning(submit, target, quantized, reference):
            choice.wait()  # it decides how many shards there are
            target = chosen(target, choice.result() if choice.state.is_completed() else None)
        sharded = submit(shard, target, quantized, wait_for=[choice])
        file, twin = lower(submit, target, sharded), target.twin and lower(submit, target.twin, sharded)
        yield target, submit(validate, target, reference, file, twin, choice)


def lower(submit: Submit, target: Target, sharded: PrefectFuture[Sharded]) -> PrefectFuture[Lowered]:
    parts = [submit(lower_shard, target, sharded, number) for number, _ in enumerate(target.shards, start=1)]
    return submit(assemble, target, sharded, parts)


def tuning(
    submit: Submit, target: Target, quantized: PrefectFuture[Quantized], reference: PrefectFuture[FloatScores]
) -> PrefectFuture[Result] | None:
    """Build each candidate of a target that has some, and let a device choose."""
    files = [lower(submit, candidate, submit(shard, candidate, quantized)) for candidate in target.candidates]
    return submit(choose, target, reference, files) if files else None


def _ending(execution: Execution) -> State[Any]:
    summary = summarize(execution)
    attach_figures(summary)
    announce(events_of(execution, summary))
    targets = summary.targets.items()
    try:
        summary.raise_for_status()
    except PtelineError as error:
        is_rejected = {target.status for _, target in targets} - {"published"} == {"rejected"}
        return Failed(name="Rejected" if is_rejected else "Failed", message=str(error), data=error)
    versions = ", ".join(f"{name} as version {target.version}" for name, target in targets)
    channel = f", on the channel {execution.request.channel}" * (execution.request.channel != LATEST)
    return Completed(message=f"Published {versions}{channel}.", data=summary)
