"""validate: the verdict and its report, which are kept also when a gate fails."""

from pathlib import Path

from pteline.data.sampling import spread
from pteline.device.options import DeviceGates
from pteline.device.results import RESULTS_FILE, DeviceResults
from pteline.device.tuning import TUNING_FILE, Tuning
from pteline.evaluation.answers import SAMPLES
from pteline.evaluation.examples import REPLIES_FILE, Examples, Replies, grade, pass_rate
from pteline.evaluation.figures import FIGURES_FILE, gather_figures, latest_release
from pteline.evaluation.gates import VERDICT_FILE, judge
from pteline.evaluation.golden import golden_of
from pteline.evaluation.measurements import MEASUREMENTS_FILE, Measurements
from pteline.evaluation.report import write_reports
from pteline.evaluation.task_sets import TASKS_FILE, TaskGate, TaskScores
from pteline.model.reader import Checkpoint
from pteline.quant.allocation import Budget
from pteline.quant.encodings import Encodings
from pteline.quant.recipe import Gates
from pteline.quant.windows import WINDOWS_FILE, Windows, overlap
from pteline.store.bundle import GOLDEN_FILE, RECIPE_FILE, Inputs
from pteline.store.margins import Baseline
from pteline.store.releases import ReleaseStore


def apply_gates(
    out: Path,
    gates: Gates,
    device_gates: DeviceGates,
    stable: Baseline | None,
    budget: Budget,
    title: str,
    checkpoint: Checkpoint,
    facts: dict[str, str],
    warnings: list[str],
    measured: Path,
    quantized: Path,
    reference: Path,
    releases: str,
    inputs: Inputs,
    options: dict[str, object],
    origins: dict[str, str],
    validation_text: str,
    task_gates: dict[str, TaskGate],
    examples: Examples | None = None,
    replies: Path | None = None,
    float_replies: Path | None = None,
    task_scores: Path | None = None,
    statistics: Path | None = None,
    on_device: Path | None = None,
    tuned: Path | None = None,
    encoder: Encodings | None = None,
    encoder_max_kl: float | None = None,
    shared_media: int = 0,
) -> None:
    calibration = Windows.read(statistics / WINDOWS_FILE).windows if statistics else []
    measurements = Measurements.read(measured / MEASUREMENTS_FILE)
    measurements = measurements.model_copy(update={"warnings": warnings + measurements.warnings})
    tasks, graded = TaskScores.read(task_scores / TASKS_FILE).scores if task_scores else [], []
    if examples and replies and float_replies:
        both = (Replies.read(folder / REPLIES_FILE) for folder in (replies, float_replies))
        graded = grade(examples, checkpoint.tokenizer(), *both)
        tasks = [pass_rate(examples, graded), *tasks]
        measurements = measurements.model_copy(update={"answers": [each.answer for each in spread(graded, SAMPLES)]})
    (device,) = DeviceResults.read(on_device / RESULTS_FILE).results.values() if on_device else [None]
    tuning = Tuning.read(tuned / TUNING_FILE) if tuned else None
    verdict = judge(
        measurements,
        gates,
        overlap(Windows.read(reference / WINDOWS_FILE), calibration),
        budget.max_bytes,
        stable,
        device,
        device_gates,
        tuning,
        encoder_max_kl,
        shared_media,
        validation_text,
        tasks,
        task_gates,
    ).model_copy(update={"examples": graded})
    answers = [each.answer for each in graded if each.passed] or measurements.answers
    golden_of([(each.question, each) for each in answers if each.question]).write(out / GOLDEN_FILE)
    verdict.write(out / VERDICT_FILE)
    figures = gather_figures(
        checkpoint.spec, quantized, budget, latest_release(ReleaseStore(releases), inputs, options), encoder
    )
    figures.write(out / FIGURES_FILE)
    write_reports(out, title, verdict, figures, facts, origins)
    if (quantized / RECIPE_FILE).exists():
        (out / RECIPE_FILE).write_bytes((quantized / RECIPE_FILE).read_bytes())
