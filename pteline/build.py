"""Private. The child's side of a step: run its job in a scratch folder, and store the result in one rename."""

from pathlib import Path
from typing import Any

from pteline.process.worker import call
from pteline.store.artifacts import FILES_FOLDER, ArtifactStore


def build(function: str, arguments: dict[str, Any], store: Path, key: str, scratch: Path) -> dict[str, str]:
    staged = scratch / "artifact"
    (staged / FILES_FOLDER).mkdir(parents=True)
    call(function, {"out": staged / FILES_FOLDER, **arguments})
    return ArtifactStore(store).commit(key, staged).files
