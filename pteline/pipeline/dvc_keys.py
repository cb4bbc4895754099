"""Telling DVC what each stage depends on. DVC refuses a param that the config lacks, so a stage gets a file of keys."""

import contextlib
import json
import os
import re
from pathlib import Path

from pteline.cache.step import STAGES
from pteline.config import Config
from pteline.files import value_digest, write_atomically
from pteline.request.dvc_project import KEYS_FOLDER
from pteline.request.resolving import Request
from pteline.sources.places import places_of
from pteline.stages.in_order import list_steps

# The earlier outputs that each stage reads.
NEEDS = {
    "calibrate": [],
    "quantize": ["calibrate/statistics"],
    "shard": ["quantize"],
    "lower": ["quantize", "shard"],
    "validate": ["calibrate", "lower"],
    "publish": ["validate"],
}


def own_keys(request: Request, stage: str | None = None) -> dict[str, str]:
    """Return a digest of each step's settings, code and libraries, without the results that it reads."""
    steps = (result.step for result in list_steps(request))
    return {step.label: value_digest(step.own_ingredients) for step in steps if stage in (None, step.stage)}


def write_keys(request: Request, out: Path) -> None:
    for stage in STAGES:
        content = json.dumps({"format_version": 1, "steps": own_keys(request, stage)}, indent=2, sort_keys=True)
        write_atomically(out / KEYS_FOLDER / f"{stage}.json", content + "\n")


def local_inputs(config: Config, read: list[Path], has_media: bool = False) -> list[str] | None:
    """Return the paths that a run reads, or None if something that may change is out of DVC's sight.

    `read` has the folders of the checkpoint's files, which may include an adapter's base.
    """
    places, data = places_of(config.model), [*config.calibration.data, *config.validation.data]
    moving = [place for place in places if not re.fullmatch("[0-9a-f]{40}", place.revision or "")]
    recipes = [each for t in config.targets.values() for each in (t.quantization, t.encoder_quantization or "")]
    paths = [*(read if moving == places else []), *(Path(place.path) for place in moving), *map(Path, data)]
    paths += [Path(recipe) for recipe in recipes if Path(recipe).is_absolute()]
    is_remote = any(place.kind != "local" for place in moving) or not all(p.is_absolute() and p.exists() for p in paths)
    if is_remote or (has_media and data) or any(Path.cwd().is_relative_to(path) for path in paths):
        return None
    outermost = (path for path in paths if not set(path.parents) & set(paths))
    return sorted({os.path.relpath(path) for path in outermost})


def declare_inputs(request: Request, pipeline: Path) -> list[str]:
    """Add to the pipeline's plan stage what the config has come to read. Return what was added, in words."""
    from dvc.utils.serialize import load_yaml, modify_yaml

    checkpoint, stage = request.checkpoint, None
    with contextlib.suppress(OSError, KeyError):
        stage = load_yaml(pipeline)["stages"]["plan"]
    if not stage or stage.get("always_changed") or not str(stage.get("cmd")).startswith("pteline plan "):
        return []
    inputs = local_inputs(request.config, [path.parent for path in checkpoint.paths.values()], bool(checkpoint.media))
    if inputs is not None and not (inputs := [path for path in inputs if path not in stage.get("deps", [])]):
        return []
    with modify_yaml(pipeline) as content:
        stage = content["stages"]["plan"]
        stage.update({"deps": [*stage.get("deps", []), *inputs]} if inputs else {"always_changed": True})
    return inputs or ["always_changed"]
