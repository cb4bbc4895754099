"""Copies of a stage's results, for DVC to version. Nothing reads them back: the content store decides reuse."""

import json
import shutil
from pathlib import Path

from pteline.errors import InputError
from pteline.evaluation.figures import FIGURES_FILE, Figures
from pteline.files import move_into_place, partial_name, write_atomically
from pteline.pipeline.execution import Execution
from pteline.pipeline.step import Step
from pteline.pipeline.summary import Summary

FINGERPRINT_FILE = "fingerprint.json"
METRICS_FILE = "metrics.json"
PLOTS_FOLDER = "plots"
_MARKER_FILE = "pteline-stage.json"


def check_replaceable(out: Path, stage: str) -> None:
    folder = out / stage
    if folder.exists() and not (folder / _MARKER_FILE).exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} holds files that pteline did not put there. Move them, or pass another --out.")


def write_outputs(execution: Execution, summary: Summary, stage: str, out: Path) -> None:
    steps = [step for step in execution.steps if step.stage == stage and step.is_output and step in execution.outcomes]
    staged = out / partial_name()
    try:
        staged.mkdir(parents=True)
        for step in steps:
            _copy(_source(execution, summary, step), staged / _place(step))
        keys = {step.label: execution.outcomes[step].artifact.key for step in steps}
        (staged / _MARKER_FILE).write_text(_json({"format_version": 1, "keys": keys}))
        move_into_place(staged, out / stage)
    finally:
        shutil.rmtree(staged, ignore_errors=True)
    if stage == "calibrate":
        write_atomically(out / FINGERPRINT_FILE, _json(_fingerprint(execution)))
    if stage == "validate":
        metrics = {
            name: t.metrics.model_dump(mode="json", exclude={"simulated"})
            for name, t in summary.targets.items()
            if t.metrics
        }
        write_atomically(out / METRICS_FILE, _json(metrics))
        _write_plots(steps, execution, out / PLOTS_FOLDER)


def _write_plots(steps: list[Step], execution: Execution, folder: Path) -> None:
    """A file for each target and plot, since DVC draws one line for each file."""
    for step in steps:
        figures = Figures.read(execution.outcomes[step].artifact.folder / FIGURES_FILE)
        blocks = list(enumerate(figures.blocks))
        plots: dict[str, list[dict[str, object]]] = {
            "error": [{"block": n, "name": b.name, "error": b.error} for n, b in blocks if b.error is not None],
            "bytes": [{"block": n, "name": b.name, "mb": sum(b.stored_bytes.values()) / 1e6} for n, b in blocks],
            "size": [{"mb": point.size_bytes / 1e6, "estimated_kl": point.kl} for point in figures.frontier.points],
        }
        for name, rows in plots.items():
            (folder / name).mkdir(parents=True, exist_ok=True)
            if rows:
                write_atomically(folder / name / f"{step.target}.json", _json(rows))


def _fingerprint(execution: Execution) -> dict[str, object]:
    """All that DVC cannot see by itself: code, library versions, the checkpoint, text and recipes."""
    return {"format_version": 1, "steps": {step.label: step.key({}) for step in execution.steps}}


def _source(execution: Execution, summary: Summary, step: Step) -> Path:
    bundle = summary.targets[step.target].bundle if step.stage == "publish" and step.target else None
    return bundle or execution.outcomes[step].artifact.folder


def _place(step: Step) -> Path:
    """A target's folder holds its results directly, unless the stage has several pieces to show."""
    return Path(step.target or "", step.piece if step.stage in ("calibrate", "quantize", "shard") else "")


def _copy(source: Path, destination: Path) -> None:
    # Contents only: releases are read-only, and DVC's copies must not be.
    shutil.copytree(source, destination, copy_function=shutil.copyfile)


def _json(content: object) -> str:
    return json.dumps(content, indent=2, sort_keys=True) + "\n"
