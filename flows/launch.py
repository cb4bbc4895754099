"""Running one export or tuning as a flow. Prefect is imported only once the connection has set its settings."""

import contextlib
import time
from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name
from typing import Any

from pteline.deferred import address_of
from pteline.flows.connection import connected, is_in_a_flow
from pteline.pipeline.execution import Execution

_RECORDING_SECONDS = 15


def launch(flow: Callable[..., Any], execution: Execution) -> None:
    """`flow` is deferred."""
    is_subflow, importing = is_in_a_flow(), partial(resolve_name, address_of(flow))
    own = connected(execution.request.workspace, execution.logs, meanwhile=importing)
    with contextlib.nullcontext() if is_subflow else own:
        state = flow(execution.request.config.name, execution, return_state=True)
        if not is_subflow:
            _await_recording(state.state_details.flow_run_id, (execution.ended_tasks or 0) + bool(execution.recorded))
        if execution.ended_tasks is None:
            state.result()  # the flow itself broke


def _await_recording(flow_run_id: Any, tasks: int) -> None:
    """Task runs reach the database as events, which are lost if the server stops first."""
    from prefect import get_client
    from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    this_run = FlowRunFilter(id=FlowRunFilterId(any_=[flow_run_id]))
    deadline = time.monotonic() + _RECORDING_SECONDS
    # The release is already safe; a gap in the history must not fail the run.
    with contextlib.suppress(Exception), get_client(sync_client=True) as client:
        while time.monotonic() < deadline:
            runs = client.read_task_runs(flow_run_filter=this_run)
            if sum(bool(run.state and run.state.is_final()) for run in runs) >= min(tasks, 200):
                break
            time.sleep(0.1)
    for worker in (APILogWorker, EventsWorker):
        worker.drain_all(timeout=_RECORDING_SECONDS)
