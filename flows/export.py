"""calibrate, quantize, shard, lower, validate, publish: each step starts as soon as its inputs are there."""

from typing import Any

from prefect import State, flow
from prefect.futures import PrefectFuture, as_completed
from prefect.states import Completed, Failed

from pteline.pipeline.execution import Execution
from pteline.pipeline.step import Step
from pteline.tasks.artifacts import attach_report
from pteline.tasks.stages import Piece, submit


@flow(name="pteline-export", flow_run_name="{name}", validate_parameters=False, persist_result=False)
def export(name: str, execution: Execution) -> State[Any]:
    """Leaves each step's outcome in `execution`. A step that fails stops only the steps that need it."""
    futures: dict[Step, PrefectFuture[str]] = {}
    running: dict[PrefectFuture[str], Piece] = {}
    try:
        while True:
            for step in execution.ready():
                if step not in futures:
                    piece = Piece(execution, step)
                    futures[step] = submit(piece, after=[futures[parent] for parent in step.parents])
                    running[futures[step]] = piece
            if not running:
                break
            future = next(as_completed(list(running)))
            piece = running.pop(future)
            try:
                future.result()
                execution.succeed(piece.step, piece.outcome)
                attach_report(piece)
            except Exception as error:
                execution.fail(piece.step, error)
    finally:
        execution.cancelled.set()  # on an interrupt, Prefect would otherwise wait for the children
    problems = [str(error) for error in execution.failures.values()]
    return Failed(message=" ".join(problems)) if problems else Completed(message="Every target is published.")
