"""Telling DVC which files a config reads, so that the stages which write them run first."""

import contextlib
import glob
import os
import re
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from pteline.checkpoint.adapter import ADAPTER_CONFIG
from pteline.checkpoint.layout import base_source
from pteline.checkpoint.source import ModelSource
from pteline.config import Config
from pteline.errors import InputError
from pteline.request.dvc_project import is_up_to_date
from pteline.sources.places import places_of

_COMMIT = re.compile("[0-9a-f]{40}")


class Dependencies(NamedTuple):
    paths: list[str]
    has_unseen: bool  # something that may change is out of DVC's sight


def dependencies_of(config: Config) -> Dependencies:
    """This reads no checkpoint, since one may not be trained yet."""
    model, validation = config.model, config.validation
    given = [*_sources(model), *config.calibration.data, *validation.data, *validation.examples, validation.task_folder]
    recipes = [each for t in config.targets.values() for each in (t.quantization, t.encoder_quantization or "")]
    paths = [_without_glob(each) for each in given if each] + [
        Path(each) for each in recipes if Path(each).is_absolute()
    ]
    seen = [path for path in paths if path.is_absolute() and not Path.cwd().is_relative_to(path)]
    outermost = {os.path.relpath(path) for path in seen if not set(path.parents) & set(seen)}
    return Dependencies(sorted(outermost), len(seen) < len(paths))


def declare_inputs(config: Config, pipeline: Path, has_unseen: bool = False) -> list[str]:
    """Add to the pipeline's plan stage what the config has come to read. Return what was added, in words."""
    from dvc.utils.serialize import load_yaml, modify_yaml

    stages: dict[str, Any] = {}
    with contextlib.suppress(OSError, KeyError):
        stages = load_yaml(pipeline)["stages"]
    if not str((plan := stages.get("plan", {})).get("cmd")).startswith("pteline plan "):
        return []
    found = dependencies_of(config)
    paths = [path for path in found.paths if path not in map(os.path.normpath, plan.get("deps", []))]
    changes: dict[str, Any] = {"deps": [*plan.get("deps", []), *paths]} if paths else {}
    changes |= {"always_changed": True} if (found.has_unseen or has_unseen) and not plan.get("always_changed") else {}
    if changes:
        with modify_yaml(pipeline) as content:
            content["stages"]["plan"].update(changes)
    for name, output in _outputs(stages):
        path = next((p for p in map(Path, paths) if p.is_relative_to(output) or output.is_relative_to(p)), None)
        if path and not is_up_to_date(name):
            raise InputError(
                f"The stage {name} writes {path}, and has to run first. DVC did not know that the config reads it; "
                f"{pipeline} says so now. Run `dvc repro` again."
            )
    return paths + ["always_changed"] * ("always_changed" in changes)


def _sources(model: ModelSource) -> Iterator[str]:
    """Yield the places that no commit pins. An adapter in the source's place names a base of its own."""
    for place in places_of(model):
        if not _COMMIT.fullmatch(place.revision or ""):
            is_here = not (place.revision or (place.key == "source" and model.repo))
            yield getattr(model, place.key) if is_here else place.kind
    if (folder := Path(model.source)).is_file():  # its config and its tokenizer lie beside it
        yield str(folder := folder.parent)
    if not model.adapter and (folder / ADAPTER_CONFIG).exists():
        base, revision = base_source(folder)
        yield "" if _COMMIT.fullmatch(revision or "") else base


def _without_glob(location: str) -> Path:
    path = Path(location)
    return path if path.exists() else Path(*takewhile(lambda part: not glob.has_magic(part), path.parts))


def _outputs(stages: dict[str, Any]) -> Iterator[tuple[str, Path]]:
    for name, stage in stages.items():
        for output in stage.get("outs") or []:
            yield (
                name,
                Path(
                    os.path.normpath(
                        Path(stage.get("wdir", "."), output if isinstance(output, str) else next(iter(output)))
                    )
                ),
            )
