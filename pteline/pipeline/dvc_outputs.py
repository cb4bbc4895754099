"""Copies of a stage's results, for DVC to version. Nothing reads them back: the content store decides reuse."""

import contextlib
import json
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pteline.cache.step import Step
from pteline.errors import InputError
from pteline.evaluation.figures import FIGURES_FILE, Figures
from pteline.files import move_into_place, partial_name, write_atomically
from pteline.pipeline.dvc_keys import own_keys
from pteline.pipeline.execution import Execution
from pteline.pipeline.recording import standing_bundles
from pteline.pipeline.summary import Summary
from pteline.request.dvc_project import KEYS_FOLDER

FINGERPRINT_FILE = "fingerprint.json"
METRICS_FILE = "metrics.json"
PLOTS_FOLDER = "plots"
_PLACEHOLDER = ".gitkeep"
_MARKER_FILE = "pteline-stage.json"
_PLOTS = {"error": {"block", "error"}, "bytes": {"block", "mb"}, "size": {"mb", "estimated_kl"}}  # with their columns


def check_replaceable(out: Path, stages: Sequence[str]) -> None:
    """Refuse to write these stages' outputs over anything that pteline did not write. With none, check the keys."""
    places = [out / stage for stage in stages] + [out / FINGERPRINT_FILE] * ("calibrate" in stages)
    places += [out / KEYS_FOLDER] * (not stages or "calibrate" in stages)
    places += [out / METRICS_FILE, *(out / PLOTS_FOLDER / plot for plot in _PLOTS)] * ("validate" in stages)
    for place in (place for place in places if not (place.is_symlink() and place.name == "publish")):
        if foreign := next(_foreign_files(place), None):
            raise InputError(f"{foreign} is in the way: pteline did not put it there. Move it, or use another --out.")


def _foreign_files(place: Path) -> Iterator[Path]:
    files = [
        path for path in (place, *place.rglob("*")) if path.is_file() and path.name not in (".DS_Store", _PLACEHOLDER)
    ]
    if marker := _content(place / _MARKER_FILE):
        listed = marker.get("files")  # the first release lists none
        return (path for path in files if listed is not None and str(path.relative_to(place)) not in listed)
    return (path for path in files if not _is_our_figures(place, _content(path)))


def _is_our_figures(place: Path, content: Any) -> bool:
    if place.name in (FINGERPRINT_FILE, KEYS_FOLDER):
        return isinstance(content, dict) and set(content) <= {"format_version", "steps"}
    rows = list(content.values()) if isinstance(content, dict) and place.name == METRICS_FILE else content
    keys = {"kl", "ppl_ratio", "size_bytes"} if place.name == METRICS_FILE else _PLOTS.get(place.name, {""})
    return isinstance(rows, list) and all(isinstance(row, dict) and keys <= set(row) for row in rows)


def _content(path: Path) -> Any:
    with contextlib.suppress(OSError, ValueError):
        return json.loads(path.read_bytes()) if path.suffix == ".json" else None


def write_outputs(execution: Execution, summary: Summary, stage: str, out: Path) -> None:
    steps = [
        step
        for step in execution.steps()
        if step.stage == stage and step.is_output and step.label in execution.outcomes
    ]
    staged = out / partial_name()
    try:
        staged.mkdir(parents=True)
        with standing_bundles(execution) as bundles:
            for step in steps:
                _copy(
                    bundles.get(step.target or "") or execution.outcomes[step.label].artifact.folder,
                    staged / _place(step),
                )
        if stage == "calibrate" and not (staged / "statistics").exists():
            write_atomically(staged / "statistics" / _PLACEHOLDER, "")
        keys = {step.label: execution.outcomes[step.label].artifact.key for step in steps}
        files = sorted([_MARKER_FILE, *(str(path.relative_to(staged)) for path in staged.rglob("*") if path.is_file())])
        (staged / _MARKER_FILE).write_text(_json({"format_version": 1, "keys": keys, "files": files}))
        if (out / stage).is_symlink():  # as recording leaves it
            (out / stage).unlink()
        move_into_place(staged, out / stage)
    finally:
        shutil.rmtree(staged, ignore_errors=True)
    if stage == "calibrate" and not (out / KEYS_FOLDER).exists():  # a dvc.yaml without `plan` has this in its place
        write_atomically(out / FINGERPRINT_FILE, _json({"format_version": 1, "steps": own_keys(execution.request)}))
    if stage == "validate":
        metrics = {
            name: t.metrics.model_dump(mode="json", exclude={"simulated"}, exclude_defaults=True)
            for name, t in summary.targets.items()
            if t.metrics
        }
        write_atomically(out / METRICS_FILE, _json(metrics))
        _write_plots(steps, execution, out / PLOTS_FOLDER)


def _write_plots(steps: list[Step], execution: Execution, folder: Path) -> None:
    """A file for each target and plot, since DVC draws one line for each file."""
    for step in steps:
        figures = Figures.read(execution.outcomes[step.label].artifact.folder / FIGURES_FILE)
        blocks = list(enumerate(figures.blocks))
        plots: dict[str, list[dict[str, object]]] = {
            "error": [{"block": n, "name": b.name, "error": b.error} for n, b in blocks if b.error is not None],
            "bytes": [{"block": n, "name": b.name, "mb": sum(b.stored_bytes.values()) / 1e6} for n, b in blocks],
            "size": [{"mb": point.size_bytes / 1e6, "estimated_kl": point.kl} for point in figures.frontier.points],
        }
        for name, rows in plots.items():
            if rows:
                write_atomically(folder / name / f"{step.target}.json", _json(rows))
    for name in _PLOTS:
        if not any((folder / name).glob("*")):  # git keeps no empty folder, and DVC would miss it in a clone
            write_atomically(folder / name / _PLACEHOLDER, "")


def _place(step: Step) -> Path:
    """A target's folder holds its results directly, unless the stage has several pieces to show."""
    if step.piece == "fisher":  # DVC's quantize stage depends on that folder
        return Path("statistics", step.piece)
    return Path(step.target or "", step.piece if step.stage in ("calibrate", "quantize", "shard") else "")


def _copy(source: Path, destination: Path) -> None:
    # Contents only: releases are read-only, and DVC's copies must not be.
    shutil.copytree(source, destination, copy_function=shutil.copyfile)


def _json(content: object) -> str:
    return json.dumps(content, indent=2, sort_keys=True) + "\n"
