"""validate on a device, as a job for a child process. Prefect is imported only if a lab is needed."""

from pathlib import Path

from pteline.checkpoint.tokenizer_files import TOKENIZER_FILE
from pteline.device.agreement import SCRIPT_FILE, Script
from pteline.device.options import Benchmark
from pteline.device.orders import File, Need, Order
from pteline.device.readings import LabReport
from pteline.device.results import RESULTS_FILE, DeviceResults, result_of
from pteline.errors import LabError
from pteline.evaluation.gates import judge
from pteline.evaluation.measurements import MEASUREMENTS_FILE, Measurements
from pteline.lab.config import LabConfig
from pteline.lab.host import host_offer, run_on_host
from pteline.quant.recipe import Gates
from pteline.store.bundle import MODEL_FILE

NO_SERVER = "labs are reached through a Prefect server, and PREFECT_API_URL names none"


def run_on_device(
    out: Path,
    title: str,
    need: Need,
    benchmark: Benchmark,
    labels: list[str],
    models: list[Path],
    script: Path,
    reference: Path,
    remote: str,
    has_server: bool,
    gates: Gates,
    measured: Path | None = None,
    machine: str = "",
) -> None:
    """`machine` only keeps one host's times from being reused on another."""
    written = Script.read(script / SCRIPT_FILE)
    paths = [reference / TOKENIZER_FILE, *(folder / MODEL_FILE for folder in models)]
    tokenizer, *built = described = [File.of(path) for path in paths]
    files = {file.digest: path for file, path in zip(described, paths, strict=True)}
    order = Order(
        title=title,
        **dict(need),
        models=dict(zip(labels, built, strict=True)),
        tokenizer=tokenizer,
        prompts=written.prompts,
        new_tokens=benchmark.new_tokens or 2,
        repeats=benchmark.repeats,
    )
    if measured and not judge(Measurements.read(measured / MEASUREMENTS_FILE), gates).passed:
        report = LabReport(outcome="not_run", message="an earlier rung failed")
    elif need.choice.local:
        report = _here(order, files)
    elif not has_server:
        report = LabReport(outcome="not_run", message=NO_SERVER)
    else:
        from pteline.flows.dispatch import dispatch

        report = dispatch(order, files, remote)
    results = {label: result_of(report, label, written, order.is_emulated, benchmark.note) for label in labels}
    DeviceResults(results=results).write(out / RESULTS_FILE)


def _here(order: Order, files: dict[str, Path]) -> LabReport:
    offer = host_offer("")
    try:
        return LabReport(outcome="ran", device=offer, trials=run_on_host(order, files, LabConfig().cool_timeout))
    except LabError as error:
        return LabReport(outcome="lab_failed", device=offer, message=f"{offer}: {error}")
