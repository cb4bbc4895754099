"""What the stages' tasks share. The content store alone decides reuse, and a task that reused everything is Cached."""

from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from prefect import Task, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.runtime import task_run
from prefect.states import Completed

from pteline.cache.step import Result, Step
from pteline.errors import PtelineError
from pteline.pipeline.execution import Execution
from pteline.stages.run import Run
from pteline.tasks.artifacts import attach_report

P = ParamSpec("P")
R = TypeVar("R")


def is_passing(_task: Any, _run: Any, state: Any) -> bool:
    return getattr(state.data, "is_passing", False)


retried = task(
    cache_policy=NO_CACHE, persist_result=False, retries=2, retry_delay_seconds=[2, 20], retry_condition_fn=is_passing
)


def stage_task(stage: str, run_name: str) -> Callable[[Callable[Concatenate[Run, P], R]], Task[..., R]]:
    """`run_name` is a template over the task's parameters."""

    def decorate(function: Callable[Concatenate[Run, P], R]) -> Task[..., R]:
        @wraps(function)
        def body(run: Execution, *arguments: P.args, **named: P.kwargs) -> Any:
            result = function(noting := _Noting(run), *arguments, **named)
            # The message names the task in Prefect's own line of the log.
            return Completed(
                name="Cached" if noting.has_reused_all else "Completed", message=task_run.name, data=result
            )

        return retried(body).with_options(name=stage, task_run_name=run_name)

    return decorate


class _Noting:
    def __init__(self, execution: Execution) -> None:
        self._execution, self.request, self.dispatch = execution, execution.request, execution.dispatch
        self.has_reused_all = True

    def build(self, step: Step) -> Result:
        log = get_run_logger()
        log.info("%s: starting", step.label)
        try:
            result = self._execution.build(step)
        except PtelineError as error:
            log.error("%s: %s", step.label, str(error).removeprefix(f"{step.label}: "))
            raise
        finally:  # a rejection has a report too
            attach_report(self._execution, step)
        outcome = self._execution.outcomes[step.label]
        log.info("%s: %s", step.label, "reused" if outcome.cached else f"built in {outcome.seconds:.0f} s")
        self.has_reused_all &= outcome.cached
        return result
