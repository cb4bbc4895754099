"""What the stages' tasks share. The content store alone decides reuse, and a task that reused everything is Cached."""

from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from prefect import Task, task
from prefect.cache_policies import NO_CACHE
from prefect.states import Completed

from pteline.cache.step import Result, Step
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
            return Completed(name="Cached", data=result) if noting.has_reused_all else result

        return retried(body).with_options(name=stage, task_run_name=run_name)

    return decorate


class _Noting:
    def __init__(self, execution: Execution) -> None:
        self._execution, self.request, self.dispatch = execution, execution.request, execution.dispatch
        self.has_reused_all = True

    def build(self, step: Step) -> Result:
        try:
            result = self._execution.build(step)
        finally:  # a rejection has a report too
            attach_report(self._execution, step)
        self.has_reused_all &= self._execution.outcomes[step.label].cached
        return result
