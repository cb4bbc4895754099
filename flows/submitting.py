"""Submitting a run's tasks, and waiting for all of them."""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar

from prefect import Task
from prefect.futures import PrefectFuture

from pteline.flows.cluster import with_cluster
from pteline.pipeline.execution import Execution

R = TypeVar("R")


class Submit:
    def __init__(self, execution: Execution) -> None:
        self._execution, self.futures = execution, list[PrefectFuture[Any]]()

    def __call__(self, task: Task[..., R], *arguments: Any, **options: Any) -> PrefectFuture[R]:
        self.futures.append(task.submit(self._execution, *arguments, **options))
        return self.futures[-1]


@contextlib.contextmanager
def submitting(execution: Execution) -> Iterator[Submit]:
    """A step's error stays in `execution`. Any other error of a task is raised."""
    with with_cluster(execution):
        try:
            yield (submit := Submit(execution))
            for future in submit.futures:
                future.wait()
        finally:
            execution.cancelled.set()  # on an interrupt, Prefect would otherwise wait for the children
    ended = [future for future in submit.futures if future.state.is_final()]
    for future in ended:
        if not future.state.is_completed() and future.result(raise_on_failure=False) not in execution.failures.values():
            future.result()
    execution.ended_tasks = len(ended)
