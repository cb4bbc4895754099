"""`pteline init`."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from importlib import resources
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from pteline.backends import DEFAULT_BACKEND
from pteline.backends.options import DEFAULT_CONTEXT
from pteline.cache.step import STAGES
from pteline.checkpoint.source import dvc_root
from pteline.cli.naming import name_of, release_name
from pteline.cli.terminal import Terminal
from pteline.config import config_from
from pteline.errors import InputError, PtelineError
from pteline.pipeline.dvc_keys import NEEDS, local_inputs
from pteline.pipeline.dvc_outputs import check_replaceable
from pteline.sources.fetching import read_source
from pteline.store.workspace import Workspace

_CONFIG_FILE = "pteline.yaml"
_DVC_FILE = "dvc.yaml"
_ANY_TARGET = {"cpu": {"backend": DEFAULT_BACKEND.name}}


def init_project(terminal: Terminal, source: str, name: str | None, with_dvc: bool, workspace: Path) -> int:
    folder = Path.cwd()
    config = config_from({"name": "model", "model": {"source": source}, "targets": _ANY_TARGET}, folder, "SOURCE")
    resolved, context, read = config.model, DEFAULT_CONTEXT, list[Path]()
    if Path(source := resolved.source).is_absolute() or "://" in source:
        checkpoint, _ = read_source(resolved, Workspace(workspace))
        context, read = min(context, checkpoint.spec.longest_context), [p.parent for p in checkpoint.paths.values()]
        source = f"./{os.path.relpath(source)}" if Path(source).is_relative_to(folder) else source
    name = release_name(name or name_of(resolved.source).lower())
    files = {
        _CONFIG_FILE: _render("config.yaml.jinja", name=name, source=source, backend=DEFAULT_BACKEND, context=context)
    }
    if with_dvc:
        try:
            check_replaceable(folder / "outputs", STAGES)  # `dvc repro` deletes a stage's outputs before it runs
        except InputError as error:
            raise InputError(str(error).replace("use another --out", "pass --no-dvc")) from None
        files[_DVC_FILE] = dvc_pipeline(_CONFIG_FILE, local_inputs(config, read))
    for file in files:
        if (folder / file).exists():
            other = ", or pass --no-dvc" if file == _DVC_FILE else ""
            raise InputError(f"{folder / file} already exists, and init overwrites nothing. Use another folder{other}.")
    created = _set_up_dvc(folder) if with_dvc else []
    for file, content in files.items():
        (folder / file).write_text(content, encoding="utf-8")
    terminal.document({"config": str(folder / _CONFIG_FILE), "created": [*files, *created]})
    terminal.say(f"Created {', '.join([*files, *created])}. Next:")
    terminal.say(
        f"  pteline plan {_CONFIG_FILE}\n  pteline run {_CONFIG_FILE}" + ("    (or: dvc repro)" if with_dvc else "")
    )
    return 0


def dvc_pipeline(config: str, inputs: list[str] | None) -> str:
    return _render("dvc.yaml.jinja", config=config, stages=NEEDS, inputs=inputs)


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
