"""Private. The child's side of a step: run its job in a scratch folder, and store the result in one rename."""

import shutil
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from pteline.process.shortcuts import take_shortcuts
from pteline.process.worker import call
from pteline.store.artifacts import FILES_FOLDER, ArtifactStore


def build(
    function: str, arguments: dict[str, Any], store: Path, key: str, scratch: Path, unfinished: Path | None = None
) -> dict[str, str]:
    """A job that can resume gets `unfinished`, a folder that outlives a failure."""
    staged = scratch / "artifact"
    (staged / FILES_FOLDER).mkdir(parents=True)
    resolve_name(function)
    take_shortcuts()
    call(function, {"out": staged / FILES_FOLDER, **arguments, **({"unfinished": unfinished} if unfinished else {})})
    files = ArtifactStore(store).commit(key, staged).files
    if unfinished:
        shutil.rmtree(unfinished, ignore_errors=True)
    return files
