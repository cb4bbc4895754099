"""Sending steps to the workers of a Dask cluster, through Prefect's task runner for it."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

from prefect.context import FlowRunContext, TaskRunContext

from pteline.errors import CrashError, InputError, PtelineError
from pteline.pipeline.execution import Execution
from pteline.pipeline.remote_jobs import Done, RemoteJob
from pteline.tasks.remote_jobs import on_worker

_CONNECT_SECONDS = 10
_POLL_SECONDS = 0.5


@contextlib.contextmanager
def with_cluster(execution: Execution) -> Iterator[None]:
    """If the config names one. Dask gives a lost worker's step to another."""
    if not (address := execution.request.config.dask):
        yield
        return
    from prefect_dask import DaskTaskRunner

    with DaskTaskRunner(address=address, client_kwargs={"timeout": _CONNECT_SECONDS}) as runner:
        try:
            workers = runner.client.nthreads()
        except OSError:
            raise InputError(f"dask: no scheduler answers at {address}. Start `dask scheduler` there.") from None
        if not workers:
            raise InputError(f"dask: the scheduler has no workers. Start one with `dask worker {address}`.")
        execution.send = partial(_send, runner, execution)
        yield


def _send(runner: Any, execution: Execution, job: RemoteJob) -> Done:
    from distributed import KilledWorker

    label = job.work.label
    task = on_worker.with_options(task_run_name=f"{label}, on a worker")
    with contextlib.ExitStack() as stack:
        # Prefect sends the parameters of the flow and of the calling task along, and ours hold locks.
        for context in filter(None, (FlowRunContext.get(), TaskRunContext.get())):
            stack.enter_context(context.model_copy(update={"parameters": {}}))
        future = runner.submit(task, {"job": job.model_dump_json()})
    while not future.wrapped_future.done():
        if execution.cancelled.wait(_POLL_SECONDS):
            raise PtelineError(f"{label} was cancelled.")
    try:
        return Done.model_validate_json(future.result())
    except KilledWorker:
        message = f"{label}: every Dask worker that took it died. See their logs, and run again."
        raise CrashError(message, is_passing=True) from None
