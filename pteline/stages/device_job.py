"""validate on a device, as a job for a child process."""

from pathlib import Path

from pteline.checkpoint.tokenizer_files import TOKENIZER_FILE
from pteline.deferred import Function
from pteline.device.options import Benchmark
from pteline.device.orders import SCRIPT_FILE, File, Need, Order, Script
from pteline.device.readings import LabReport
from pteline.device.results import RESULTS_FILE, DeviceResults, result_of
from pteline.errors import LabError
from pteline.evaluation.device_answers import judge_trials
from pteline.evaluation.gates import judge
from pteline.evaluation.measurements import MEASUREMENTS_FILE, Measurements, Simulation, Subject
from pteline.evaluation.parity import near_tie
from pteline.lab.config import LabConfig
from pteline.lab.host import host_offer, run_on_host
from pteline.model.reader import Checkpoint
from pteline.quant.recipe import Gates
from pteline.store.bundle import MODEL_FILE

NO_SERVER = "labs are reached through a Prefect server, and PREFECT_API_URL names none"


def run_on_device(
    out: Path,
    title: str,
    checkpoint: Checkpoint,
    need: Need,
    benchmark: Benchmark,
    labels: list[str],
    flags: dict[str, dict[str, str]],
    models: list[Path],
    script: Path,
    reference: Path,
    quantized: Path,
    simulate: Function | None,
    context: int,
    remote: str,
    dispatch: Function | None,
    gates: Gates,
    measured: Path | None = None,
) -> None:
    """Where the host only emulates the file, `simulate` scores the answers in its place."""
    written = Script.read(script / SCRIPT_FILE)
    paths = [reference / TOKENIZER_FILE, *(folder / MODEL_FILE for folder in models)]
    tokenizer, *built = described = [File.of(path) for path in paths]
    files = {file.digest: path for file, path in zip(described, paths, strict=True)}
    order = Order(
        title=title,
        **dict(need),
        models=dict(zip(labels, built, strict=True)),
        flags=flags,
        tokenizer=tokenizer,
        prompts=written.prompts,
        new_tokens=benchmark.new_tokens or 2,
        repeats=benchmark.repeats,
    )
    ladder = Measurements.read(measured / MEASUREMENTS_FILE) if measured else None
    if ladder and not judge(ladder, gates).passed:
        report = LabReport(outcome="not_run", message="an earlier rung failed")
    elif need.choice.local:
        report = _here(order, files)
    elif not dispatch:
        report = LabReport(outcome="not_run", message=NO_SERVER)
    else:
        report = dispatch(order, files, remote)
    simulation = Simulation(function=simulate, quantized=quantized, context=context) if simulate else None
    subject, tie = Subject(model=paths[1], simulation=simulation), near_tie(ladder.parity_kl if ladder else 0)
    agreements = judge_trials(report.trials, order, checkpoint, subject, paths[0], tie)
    results = {
        label: result_of(report, label, order.prompts, agreements.get(label), order.is_emulated, benchmark.note)
        for label in labels
    }
    DeviceResults(results=results).write(out / RESULTS_FILE)


def _here(order: Order, files: dict[str, Path]) -> LabReport:
    offer = host_offer("")
    try:
        return LabReport(outcome="ran", device=offer, trials=run_on_host(order, files, LabConfig().cool_timeout))
    except LabError as error:
        return LabReport(outcome="lab_failed", device=offer, message=f"{offer}: {error}")
