"""Building a target at several prefill lengths, and timing them on its device."""

from typing import Any

from prefect import State, flow
from prefect.states import Completed, Failed

from pteline.device.tuning import TUNING_FILE, Tuning
from pteline.flows.export import run_steps
from pteline.pipeline.execution import Execution


@flow(name="pteline-tune", flow_run_name="{name}", validate_parameters=False, persist_result=False)
def tune(name: str, execution: Execution) -> State[Any]:
    run_steps(execution)
    if execution.failures:
        return Failed(message=" ".join(map(str, execution.failures.values())))
    tuning = Tuning.read(execution.artifacts[execution.steps[-1]].folder / TUNING_FILE)
    return Completed(message=tuning.message) if tuning.best else Failed(message=tuning.message)
