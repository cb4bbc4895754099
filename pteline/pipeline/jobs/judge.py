"""validate: the verdict and its report, which are kept also when a gate fails."""

from pathlib import Path

from pteline.evaluation.gates import VERDICT_FILE, judge
from pteline.evaluation.measurements import MEASUREMENTS_FILE, Measurements
from pteline.evaluation.report import render_report
from pteline.quant.encodings import LAYER_ERRORS_FILE, LayerErrors, Precision
from pteline.quant.recipe import Gates
from pteline.quant.windows import WINDOWS_FILE, Windows, overlap
from pteline.store.bundle import REPORT_FILE


def apply_gates(
    out: Path,
    gates: Gates,
    title: str,
    precision: list[Precision],
    facts: dict[str, str],
    measured: Path,
    quantized: Path,
    statistics: Path,
    reference: Path,
) -> None:
    validation, calibration = (Windows.read(folder / WINDOWS_FILE).windows for folder in (reference, statistics))
    verdict = judge(Measurements.read(measured / MEASUREMENTS_FILE), gates, overlap(validation, calibration))
    verdict.write(out / VERDICT_FILE)
    errors = LayerErrors.read(quantized / LAYER_ERRORS_FILE).errors
    (out / REPORT_FILE).write_text(render_report(title, verdict, precision, facts, errors), encoding="utf-8")
