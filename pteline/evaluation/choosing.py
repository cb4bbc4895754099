"""lower: which of the candidates that a device has timed is built on."""

from pathlib import Path

from pteline.device.results import RESULTS_FILE, DeviceResults
from pteline.device.tuning import TUNING_FILE, Setting, choose
from pteline.evaluation.report import write_tuning_reports


def choose_candidate(out: Path, title: str, settings: list[Setting], measured: Path) -> None:
    tuning = choose(settings, DeviceResults.read(measured / RESULTS_FILE))
    tuning.write(out / TUNING_FILE)
    write_tuning_reports(out, title, tuning)
