"""How a run ended, for each target and stage."""

from pathlib import Path
from typing import Literal

from pteline.errors import GateError, PtelineError
from pteline.evaluation.gates import VERDICT_FILE, Verdict
from pteline.pipeline.execution import Execution
from pteline.pipeline.jobs.publish import RECEIPT_FILE
from pteline.pipeline.request import Target
from pteline.pipeline.step import STAGES, Step
from pteline.records import Record
from pteline.store.bundle import RECIPE_FILE, REPORT_FILE
from pteline.store.releases import Release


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


class TargetSummary(Record):
    status: Literal["published", "rejected", "failed", "done"]  # `done` is for a stage short of publish
    bundle: Path | None
    version: int | None
    report: Path | None
    recipe: Path | None  # the one that max_size_mb chose
    metrics: Metrics | None
    cause: str | None
    error: Failure | None
    warnings: list[str]
    stages: dict[str, StageSummary]


class Summary(Record):
    name: str
    logs: Path
    targets: dict[str, TargetSummary]


def summarize(execution: Execution) -> Summary:
    targets = {target.name: _summarize_target(execution, target) for target in execution.request.targets}
    return Summary(name=execution.request.config.name, logs=execution.logs, targets=targets)


def exit_code(execution: Execution) -> int:
    """A target that could not be judged outweighs one that was rejected."""
    errors = [*execution.failures.values(), *(target.unavailable for target in execution.request.targets)]
    return min((error.exit_code for error in errors if error), default=0)


def _summarize_target(execution: Execution, target: Target) -> TargetSummary:
    steps = [step for step in execution.steps if step.target in (None, target.name) and not target.unavailable]
    artifacts = [execution.outcomes[step].artifact for step in steps if step in execution.outcomes]
    files = {name: artifact.folder / name for artifact in artifacts for name in artifact.files}
    verdict = Verdict.read(files[VERDICT_FILE]) if VERDICT_FILE in files else None
    release = Release.read(files[RECEIPT_FILE]) if RECEIPT_FILE in files else None
    bundle = target.releases.path_of(release) if release else None
    failed = next((step for step in steps if step in execution.failures), None)
    error = execution.failures[failed] if failed else target.unavailable
    rejected = isinstance(error, GateError)
    recipes = [bundle and bundle / RECIPE_FILE, files[RECIPE_FILE]] if RECIPE_FILE in files else []
    return TargetSummary(
        status="rejected" if rejected else "failed" if error else "published" if release else "done",
        bundle=bundle,
        version=release.version if release else None,
        report=bundle / REPORT_FILE if bundle else files.get(REPORT_FILE),
        recipe=next((path for path in recipes if path and path.exists()), None),
        metrics=_metrics(verdict) if verdict else None,
        cause=verdict.cause if verdict and rejected else failed.stage if failed else None,
        error=Failure.of(error) if error else None,
        warnings=verdict.warnings if verdict else [],
        stages={stage: _summarize_stage(execution, [s for s in steps if s.stage == stage]) for stage in STAGES},
    )


def _summarize_stage(execution: Execution, steps: list[Step]) -> StageSummary:
    outcomes = [execution.outcomes[step] for step in steps if step in execution.outcomes]
    complete = len(outcomes) == len(steps) > 0
    return StageSummary(
        status="failed" if any(step in execution.failures for step in steps) else "done" if complete else "not run",
        cached=complete and all(outcome.cached for outcome in outcomes),
        seconds=round(sum(outcome.seconds for outcome in outcomes), 2),
        peak_rss_bytes=max((outcome.peak_rss_bytes for outcome in outcomes), default=0),
    )


def _metrics(verdict: Verdict) -> Metrics:
    measured = verdict.measurements
    return Metrics(**measured.quality.model_dump(), size_bytes=measured.program.size_bytes, simulated=not measured.host)
