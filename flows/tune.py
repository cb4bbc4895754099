"""Building a target at several prefill lengths, and timing them on its device."""

from typing import Any

from prefect import State, flow
from prefect.states import Completed, Failed

from pteline.device.tuning import TUNING_FILE, Tuning
from pteline.flows.export import tuning
from pteline.flows.submitting import submitting
from pteline.pipeline.execution import Execution
from pteline.tasks.calibrate import calibrate, take_reference
from pteline.tasks.quantize import quantize


@flow(name="pteline-tune", flow_run_name="{name}", validate_parameters=False, persist_result=False)
def tune(name: str, execution: Execution) -> State[Any]:
    (target,) = execution.request.targets
    with submitting(execution) as submit:
        choice = tuning(submit, target, submit(quantize, target, submit(calibrate)), submit(take_reference))
    if execution.failures or not choice:
        return Failed(message=" ".join(map(str, execution.failures.values())))
    result = Tuning.read(choice.result().stored.folder / TUNING_FILE)
    return Completed(message=result.message) if result.best else Failed(message=result.message)
