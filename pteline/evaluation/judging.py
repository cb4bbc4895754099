"""validate: the verdict and its report, which are kept also when a gate fails."""

from pathlib import Path

from pteline.device.options import DeviceGates
from pteline.device.results import RESULTS_FILE, DeviceResults
from pteline.device.tuning import TUNING_FILE, Tuning
from pteline.evaluation.figures import FIGURES_FILE, gather_figures, latest_release
from pteline.evaluation.gates import VERDICT_FILE, judge
from pteline.evaluation.measurements import MEASUREMENTS_FILE, Measurements
from pteline.evaluation.report import write_reports
from pteline.model.spec import ModelSpec
from pteline.quant.allocation import Budget
from pteline.quant.encodings import Encodings
from pteline.quant.recipe import Gates
from pteline.quant.windows import WINDOWS_FILE, Windows, overlap
from pteline.store.bundle import RECIPE_FILE, Inputs
from pteline.store.margins import Baseline
from pteline.store.releases import ReleaseStore


def apply_gates(
    out: Path,
    gates: Gates,
    device_gates: DeviceGates,
    stable: Baseline | None,
    budget: Budget,
    title: str,
    spec: ModelSpec,
    facts: dict[str, str],
    warnings: list[str],
    measured: Path,
    quantized: Path,
    statistics: Path,
    reference: Path,
    releases: str,
    inputs: Inputs,
    options: dict[str, object],
    on_device: Path | None = None,
    tuned: Path | None = None,
    encoder: Encodings | None = None,
    encoder_max_kl: float | None = None,
    shared_media: int = 0,
) -> None:
    validation, calibration = (Windows.read(folder / WINDOWS_FILE).windows for folder in (reference, statistics))
    measurements = Measurements.read(measured / MEASUREMENTS_FILE)
    measurements = measurements.model_copy(update={"warnings": warnings + measurements.warnings})
    (device,) = DeviceResults.read(on_device / RESULTS_FILE).results.values() if on_device else [None]
    tuning = Tuning.read(tuned / TUNING_FILE) if tuned else None
    verdict = judge(
        measurements,
        gates,
        overlap(validation, calibration),
        budget.max_bytes,
        stable,
        device,
        device_gates,
        tuning,
        encoder_max_kl,
        shared_media,
    )
    verdict.write(out / VERDICT_FILE)
    figures = gather_figures(spec, quantized, budget, latest_release(ReleaseStore(releases), inputs, options), encoder)
    figures.write(out / FIGURES_FILE)
    write_reports(out, title, verdict, figures, facts)
    if (quantized / RECIPE_FILE).exists():
        (out / RECIPE_FILE).write_bytes((quantized / RECIPE_FILE).read_bytes())
