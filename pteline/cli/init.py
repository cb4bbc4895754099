"""`pteline init`."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from pteline.backends import DEFAULT_BACKEND
from pteline.backends.options import DEFAULT_CONTEXT
from pteline.cache.step import STAGES
from pteline.checkpoint.adapter import ADAPTER_CONFIG
from pteline.checkpoint.source import dvc_root, hub_origin, is_unpulled
from pteline.cli.naming import name_of, release_name
from pteline.cli.terminal import Terminal
from pteline.config import config_from
from pteline.errors import InputError, PtelineError
from pteline.pipeline.dvc_inputs import Dependencies, dependencies_of
from pteline.pipeline.dvc_keys import NEEDS
from pteline.pipeline.dvc_outputs import check_replaceable
from pteline.request.task_plans import examples_data
from pteline.sources.fetching import read_source
from pteline.store.workspace import Workspace

_CONFIG_FILE = "pteline.yaml"
_DVC_FILE = "dvc.yaml"
_PREFECT_FILE = "prefect.yaml"
_ANY_TARGET = {"cpu": {"backend": DEFAULT_BACKEND.name}}


@dataclass(frozen=True)
class Wishes:
    source: str
    name: str | None
    adapter: str | None
    data: list[str]
    examples: list[str]
    with_dvc: bool
    with_prefect: bool


def init_project(terminal: Terminal, workspace: Path, wishes: Wishes) -> int:
    folder, with_dvc = Path.cwd(), wishes.with_dvc
    (model, context, notes), data = _model(wishes, Workspace(workspace)), {"data": wishes.data}
    given = {"model": model, "calibration": data, "validation": {"examples": wishes.examples}, "targets": _ANY_TARGET}
    config = config_from({"name": "model", **given}, folder, "What was given")
    examples_data(config.validation, None)

    def shown(place: str) -> str:
        return f"./{os.path.relpath(place)}" if Path(place).is_relative_to(folder) else place

    name = release_name(wishes.name or name_of(config.model.adapter or config.model.source).lower())
    values = {
        "model": {key: shown(value) for key, value in config.model.model_dump(exclude_defaults=True).items()},
        "data": list(map(shown, config.calibration.data)),
        "examples": list(map(shown, config.validation.examples)),
    }
    files = {_CONFIG_FILE: _render("config.yaml.jinja", name=name, backend=DEFAULT_BACKEND, context=context, **values)}
    if wishes.with_prefect:
        files[_PREFECT_FILE] = prefect_deployments(_CONFIG_FILE, name)
    if with_dvc:
        try:
            check_replaceable(folder / "outputs", STAGES)  # `dvc repro` deletes a stage's outputs before it runs
        except InputError as error:
            raise InputError(str(error).replace("use another --out", "pass --no-dvc")) from None
        files[_DVC_FILE] = dvc_pipeline(_CONFIG_FILE, dependencies_of(config))
    for file in files:
        if (folder / file).exists():
            other = ", or pass --no-dvc" if file == _DVC_FILE else ""
            raise InputError(f"{folder / file} already exists, and init overwrites nothing. Use another folder{other}.")
    created = _set_up_dvc(folder) if with_dvc else []
    for file, content in files.items():
        (folder / file).write_text(content, encoding="utf-8")
    terminal.document({"config": str(folder / _CONFIG_FILE), "created": [*files, *created], "notes": notes})
    for note in notes:
        terminal.say(note)
    terminal.say(f"Created {', '.join([*files, *created])}. Next:")
    terminal.say(
        f"  pteline plan {_CONFIG_FILE}\n  pteline run {_CONFIG_FILE}" + ("    (or: dvc repro)" if with_dvc else "")
    )
    return 0


def dvc_pipeline(config: str, inputs: Dependencies) -> str:
    return _render("dvc.yaml.jinja", config=config, stages=NEEDS, inputs=inputs)


def prefect_deployments(config: str, name: str) -> str:
    return _render("prefect.yaml.jinja", config=config, name=name)


def _model(wishes: Wishes, workspace: Workspace) -> tuple[dict[str, str | None], int, list[str]]:
    """Return the config's `model`, a context that the model has, and notes. An adapter is written beside its base."""
    given = {"source": wishes.source, "adapter": wishes.adapter}
    model = config_from({"name": "model", "model": given, "targets": _ANY_TARGET}, Path.cwd(), "SOURCE").model
    is_on_the_hub, notes = not (Path(model.source).is_absolute() or "://" in model.source), list[str]()
    if is_on_the_hub and not model.adapter:
        return {"source": model.source}, DEFAULT_CONTEXT, notes
    adapter = model.adapter
    if adapter and Path(adapter).is_absolute() and not (Path(adapter).exists() or is_unpulled(Path(adapter))):
        notes.append(f"{wishes.adapter} does not exist yet. Train it, or add a stage that does, before the first run.")
        model = model.model_copy(update={"adapter": None})
    checkpoint, commit = read_source(model, workspace)
    source, revision = model.source, commit if is_on_the_hub else None
    if checkpoint.base and not adapter and Path(source).is_absolute():
        (source, revision), adapter = hub_origin(checkpoint.base), source
        notes.append(
            f"{wishes.source} is an adapter. Its base is {source}{', on the hub' * bool(revision)}, from "
            f"base_model_name_or_path in its {ADAPTER_CONFIG}. For another, change model.source."
        )
    elif adapter:
        notes.insert(0, f"The adapter's base is {source}, as you gave it.")
    if revision:
        notes.append(f"model.revision pins the base to its commit {revision[:12]}, since an adapter fits only one.")
    context = min(DEFAULT_CONTEXT, checkpoint.spec.longest_context)
    return {"source": source, "revision": revision, "adapter": adapter}, context, notes


def _render(template: str, **values: object) -> str:
    environment = Environment(undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    environment.filters |= {"quoted": lambda text: json.dumps(text, ensure_ascii=False), "shell": shlex.quote}
    return environment.from_string(resources.files("pteline.cli").joinpath(template).read_text("utf-8")).render(values)


def _set_up_dvc(folder: Path) -> list[str]:
    """Make `folder` a DVC project unless it is in one. Nothing is committed."""
    if dvc_root(folder):
        return []
    git_root = next((path for path in (folder, *folder.parents) if (path / ".git").exists()), None)
    created, flags = [".dvc/"], []
    if git_root is None and shutil.which("git"):
        _call(["git", "init", "--quiet"])
        created.append(".git/")
    elif git_root != folder:
        flags = ["--subdir" if git_root else "--no-scm"]
    dvc = [sys.executable, "-P", "-m", "dvc"]
    _call([*dvc, "init", "--quiet", *flags])
    _call([*dvc, "config", "core.analytics", "false"])
    _call([*dvc, "config", "core.check_update", "false"])
    return created


def _call(command: list[str]) -> None:
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    if finished.returncode:
        raise PtelineError(f"`{shlex.join(command)}` failed: {finished.stderr.strip()} Fix that, or pass --no-dvc.")
