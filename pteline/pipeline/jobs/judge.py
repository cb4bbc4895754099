"""validate: the verdict and its report, which are kept also when a gate fails."""

from pathlib import Path

from pteline.evaluation.gates import VERDICT_FILE, judge
from pteline.evaluation.measurements import MEASUREMENTS_FILE, Measurements
from pteline.evaluation.report import render_report
from pteline.quant.encodings import Precision
from pteline.quant.recipe import Gates
from pteline.store.bundle import REPORT_FILE


def apply_gates(
    out: Path, gates: Gates, title: str, precision: list[Precision], facts: dict[str, str], measured: Path
) -> None:
    verdict = judge(Measurements.read(measured / MEASUREMENTS_FILE), gates)
    verdict.write(out / VERDICT_FILE)
    (out / REPORT_FILE).write_text(render_report(title, verdict, precision, facts), encoding="utf-8")
