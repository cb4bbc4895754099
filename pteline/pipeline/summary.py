"""How a run ended, for each target and stage."""

from pathlib import Path
from typing import Literal

from pteline.cache.step import STAGES, Step
from pteline.device.results import DeviceResult
from pteline.device.tuning import Tuning
from pteline.errors import GateError, PtelineError, error_of_kind
from pteline.evaluation.gates import VERDICT_FILE, Verdict
from pteline.evaluation.measurements import FileRun
from pteline.pipeline.execution import Execution
from pteline.records import Record
from pteline.request.resolving import Target
from pteline.store.bundle import MANIFEST_FILE, RECIPE_FILE, REPORT_FILE, Manifest, task_figures
from pteline.store.publishing import RECEIPT_FILE, Receipt


class Failure(Record):
    kind: str
    message: str

    @classmethod
    def of(cls, error: PtelineError) -> "Failure":
        return cls(kind=error.kind, message=str(error))


class StageSummary(Record):
    status: Literal["done", "failed", "not run"]
    cached: bool
    seconds: float
    peak_rss_bytes: int


class Metrics(Record):
    kl: float
    kl_standard_error: float
    perplexity: float
    ppl_ratio: float
    top1: float
    size_bytes: int
    simulated: bool = False
    pass_rate: float | None = None
    float_pass_rate: float | None = None
    tasks: dict[str, dict[str, float]] = {}  # each lm-eval task's metric, and the float model's as float_METRIC


class TargetSummary(Record):
    status: Literal["published", "rejected", "failed", "done"]  # `done` is for a stage short of publish
    bundle: Path | None
    version: int | None
    channel: str | None  # that the run moved
    remote: str | None  # where the release is, if that is not `bundle`
    report: Path | None
    recipe: Path | None  # the one that max_size_mb chose
    metrics: Metrics | None
    runs: list[FileRun]  # which file ran where
    what_ran: str | None  # the same in words
    device: DeviceResult | None
    tuning: Tuning | None
    cause: str | None
    error: Failure | None
    warnings: list[str]
    stages: dict[str, StageSummary]


class Summary(Record):
    name: str
    logs: Path
    targets: dict[str, TargetSummary]
    dvc_files: list[Path]
    dvc_error: Failure | None

    def raise_for_status(self) -> None:
        """Raise the error that the command's exit code stands for, if there is one."""
        failures = [*((f"{name}: ", t.error) for name, t in self.targets.items()), ("", self.dvc_error)]
        if errors := [error_of_kind(failure.kind, whose + failure.message) for whose, failure in failures if failure]:
            error = type(min(errors, key=lambda error: error.exit_code))(" ".join(map(str, errors)))
            error.summary = self
            raise error


def summarize(execution: Execution, *, publishing: bool = True) -> Summary:
    steps = execution.steps()
    targets = {target.name: _summarize_target(execution, target, steps) for target in execution.request.targets}
    culprit = next((name for name, target in targets.items() if target.error), None)
    if publishing and culprit and execution.request.config.publish.all_or_nothing:
        targets = {name: _held_back(target, culprit, targets[culprit]) for name, target in targets.items()}
    recorded = execution.recorded
    return Summary(
        name=execution.request.config.name,
        logs=execution.logs,
        targets=targets,
        dvc_files=recorded if isinstance(recorded, list) else [],
        dvc_error=None if isinstance(recorded, list) else Failure.of(recorded),
    )


def exit_code(execution: Execution) -> int:
    """A target that could not be judged outweighs one that was rejected."""
    errors = [*execution.failures.values(), *(target.unavailable for target in execution.request.targets)]
    return min(
        (error.exit_code for error in (*errors, execution.recorded) if isinstance(error, PtelineError)), default=0
    )


def _held_back(target: TargetSummary, name: str, culprit: TargetSummary) -> TargetSummary:
    if target.status != "done" or not culprit.error:
        return target
    error = Failure(kind=culprit.error.kind, message=f"It is held back with {name}, by publish.all_or_nothing.")
    return target.model_copy(update={"status": culprit.status, "cause": "held_back", "error": error})


def _summarize_target(execution: Execution, target: Target, every: list[Step]) -> TargetSummary:
    steps = [step for step in every if step.target in (None, target.name) and not target.unavailable]
    artifacts = [execution.outcomes[step.label].artifact for step in steps if step.label in execution.outcomes]
    files = {name: artifact.folder / name for artifact in artifacts for name in artifact.files}
    verdict = Verdict.read(files[VERDICT_FILE]) if VERDICT_FILE in files else None
    store, warnings = target.releases, list(verdict.warnings) if verdict else execution.request.warnings(target)
    warnings += [*execution.request.local_warnings(target), *filter(None, [execution.cache_warning])]
    release = Receipt.read(files[RECEIPT_FILE]) if RECEIPT_FILE in files else None
    bundle = (store.folder or files[RECEIPT_FILE].parent) / release.folder_name if release else None
    if release and not release.is_latest:
        warnings.append(
            f"`{release.channel}` is not version {release.version}, which was rolled back, overtaken or only repaired. "
            f"To move it there, run `pteline releases promote` with --channel {release.channel} --version "
            f"{release.version}."
        )
    report = bundle / REPORT_FILE if bundle else files.get(REPORT_FILE)
    if bundle and verdict and verdict.device and _device_in(bundle) != verdict.device.model_dump(mode="json"):
        report = files[REPORT_FILE]
        warnings.append("These bytes were released before, and a release keeps its first report. The one below is new.")
    if (
        bundle
        and (note := execution.request.config.publish.note)
        and Manifest.read(bundle / MANIFEST_FILE).note != note
    ):
        warnings.append("These bytes were released before, and a release keeps its first note.")
    failed = next((step for step in steps if step.label in execution.failures), None)
    error = execution.failures[failed.label] if failed else target.unavailable
    rejected = isinstance(error, GateError)
    recipes = [bundle and bundle / RECIPE_FILE, files[RECIPE_FILE]] if RECIPE_FILE in files else []
    return TargetSummary(
        status="rejected" if rejected else "failed" if error else "published" if release else "done",
        bundle=bundle,
        version=release.version if release else None,
        channel=release.channel if release and release.is_latest else None,
        remote=f"{store.location}/{release.folder_name}" if release and not store.folder else None,
        report=report,
        recipe=next((path for path in recipes if path and path.exists()), None),
        metrics=_metrics(verdict) if verdict else None,
        runs=verdict.runs if verdict else [],
        what_ran=verdict and verdict.what_ran,
        device=verdict and verdict.device,
        tuning=verdict and verdict.tuning,
        cause=verdict.cause if verdict and rejected else failed.stage if failed else None,
        error=Failure.of(error) if error else None,
        warnings=warnings,
        stages={stage: _summarize_stage(execution, [s for s in steps if s.stage == stage]) for stage in STAGES},
    )


def _device_in(bundle: Path) -> object:
    return Manifest.read(bundle / MANIFEST_FILE).measurements.get("device")


def _summarize_stage(execution: Execution, steps: list[Step]) -> StageSummary:
    outcomes = [execution.outcomes[step.label] for step in steps if step.label in execution.outcomes]
    complete = len(outcomes) == len(steps) > 0
    return StageSummary(
        status="failed"
        if any(step.label in execution.failures for step in steps)
        else "done"
        if complete
        else "not run",
        cached=complete and all(outcome.cached for outcome in outcomes),
        seconds=round(sum(outcome.seconds for outcome in outcomes), 2),
        peak_rss_bytes=max((outcome.peak_rss_bytes for outcome in outcomes), default=0),
    )


def _metrics(verdict: Verdict) -> Metrics:
    measured = verdict.measurements
    figures = measured.quality.model_dump() | task_figures(verdict.tasks)
    return Metrics(**figures, size_bytes=measured.program.size_bytes, simulated=not measured.host)
