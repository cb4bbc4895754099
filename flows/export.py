"""calibrate, quantize, shard, lower, validate, publish: each step starts as soon as its inputs are there."""

import contextlib
from typing import Any

from prefect import State, flow
from prefect.futures import PrefectFuture, as_completed
from prefect.states import Completed, Failed

from pteline.errors import GateError
from pteline.flows.cluster import with_cluster
from pteline.pipeline.events import events_of
from pteline.pipeline.execution import Execution
from pteline.pipeline.recording import is_to_record
from pteline.pipeline.step import Step
from pteline.pipeline.summary import summarize
from pteline.tasks.artifacts import attach_figures, attach_report
from pteline.tasks.events import announce
from pteline.tasks.stages import StepRun, record_in_dvc, submit

EXPORT_FLOW = "pteline-export"


@flow(name=EXPORT_FLOW, flow_run_name="{name}", validate_parameters=False, persist_result=False)
def export(name: str, execution: Execution) -> State[Any]:
    return carry_out(execution)


def carry_out(execution: Execution) -> State[Any]:
    """The body of an export. It leaves each step's outcome in `execution`."""
    run_steps(execution)
    if is_to_record(execution):
        record_in_dvc(execution)
    summary = summarize(execution)
    attach_figures(summary)
    announce(events_of(execution, summary))
    targets = summary.targets.items()
    problems = [f"{name}: {target.error.message}" for name, target in targets if target.error]
    problems += [summary.dvc_error.message] if summary.dvc_error else []
    if not problems:
        return Completed(message=f"Published {', '.join(f'{name} as version {t.version}' for name, t in targets)}.")
    is_rejected = {target.status for _, target in targets} - {"published"} == {"rejected"}
    return Failed(name="Rejected" if is_rejected else "Failed", message=" ".join(problems))


def run_steps(execution: Execution) -> None:
    """A step that fails stops only the steps that need it."""
    with with_cluster(execution):
        _submit_all(execution)


def _submit_all(execution: Execution) -> None:
    futures: dict[Step, PrefectFuture[str]] = {}
    running: dict[PrefectFuture[str], StepRun] = {}
    try:
        while True:
            for step in execution.ready():
                if step not in futures:
                    piece = StepRun(execution, step)
                    futures[step] = submit(piece, after=[futures[parent] for parent in execution.parents_of(step)])
                    running[futures[step]] = piece
            if not running:
                break
            future = next(as_completed(list(running)))
            piece = running.pop(future)
            try:
                with contextlib.suppress(GateError) if piece.built else contextlib.nullcontext():
                    future.result()  # a rejection has an outcome too: its verdict and report
                assert piece.outcome is not None
                execution.succeed(piece.step, piece.outcome)
                attach_report(execution, piece.step)
            except Exception as error:
                execution.fail(piece.step, error)
    finally:
        execution.cancelled.set()  # on an interrupt, Prefect would otherwise wait for the children
