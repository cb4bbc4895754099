"""Carrying out one order on one of a lab's devices, in a child process that can be stopped at any moment."""

import math
import threading
import uuid
from pathlib import Path

from pteline.device.options import HOST
from pteline.device.orders import Offer, Order
from pteline.device.readings import LabReport, Trial
from pteline.errors import CrashError, PtelineError
from pteline.lab.android import run_on_phone
from pteline.lab.config import LabConfig
from pteline.lab.host import run_on_host
from pteline.lab.staged_files import collect
from pteline.process.child import Call, run_in_child
from pteline.store.workspace import Workspace

_HOST_SECONDS = 3 * 3600  # on a phone, each call has its own deadline


def carry_out(
    order: Order, offer: Offer, lab: LabConfig, workspace: Workspace, log: Path, cancelled: threading.Event
) -> LabReport:
    scratch = workspace.scratch / uuid.uuid4().hex
    scratch.mkdir(parents=True)
    call = Call(
        label=str(offer),
        function=run_order,
        arguments={"order": order, "serial": offer.serial, "lab": lab, "cache": workspace.lab_files},
        log=log,
        deadline_seconds=_HOST_SECONDS if offer.serial == HOST else math.inf,
        scratch=(scratch,),
        environment={"TMPDIR": str(scratch)},
    )
    try:
        return LabReport(outcome="ran", device=offer, trials=run_in_child(call, cancelled=cancelled).result)
    except PtelineError as error:
        if isinstance(error, CrashError) and error.is_fault and offer.serial == HOST:
            trials = dict.fromkeys(order.models, Trial(failure=f"the runtime crashed; see {log} in the lab"))
            return LabReport(outcome="ran", device=offer, trials=trials)
        return LabReport(outcome="lab_failed", device=offer, message=str(error))


def run_order(order: Order, serial: str, lab: LabConfig, cache: Path) -> dict[str, Trial]:
    return run_files(order, serial, lab, collect(order, cache, lab.cache_gb * 1e9))


def run_files(order: Order, serial: str, lab: LabConfig, files: dict[str, Path]) -> dict[str, Trial]:
    return run_on_host(order, files, lab.cool_timeout) if serial == HOST else run_on_phone(order, files, lab, serial)
