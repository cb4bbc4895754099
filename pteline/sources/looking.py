"""A snapshot of any kind of place."""

import contextlib
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from pteline.checkpoint.source import ask_hub
from pteline.deferred import deferred_imports
from pteline.errors import InputError, UnreachableError
from pteline.process.child import Call, run_in_child
from pteline.sources import s3
from pteline.sources.places import Place
from pteline.sources.snapshot import Snapshot, snapshot_from

with deferred_imports():
    from pteline.sources.dvc import look as look_in_dvc

_LOOKING_SECONDS = 1800


def look_at(place: Place) -> Snapshot:
    """It has no files if nothing is there."""
    if place.kind == "s3":
        return s3.look(place.path, place.with_weights)
    return {"local": _local, "hub": _hub, "dvc": _dvc}[place.kind](place)


def look_closely(place: Place) -> Snapshot:
    """With every sign that something is still being written."""
    snapshot = look_at(place)
    if place.kind != "s3":
        return snapshot
    return snapshot.model_copy(update={"activity": snapshot.activity | s3.uploads_in_flight(place.path, snapshot)})


def run_for(
    place: Place, function: Callable[..., Any], arguments: dict[str, Any], scratch: Path, log: Path, seconds: float
) -> Any:
    environment = {"TMPDIR": str(scratch), "GIT_TERMINAL_PROMPT": "0"}
    scratch.mkdir(parents=True)
    try:
        return run_in_child(
            Call(f"model.{place.key}", function, arguments, log, seconds, (scratch,), environment)
        ).result
    except InputError as error:
        raise UnreachableError(str(error)) from None


def _local(place: Place) -> Snapshot:
    path, marks = Path(place.path), {}
    named = path.name if path.is_file() else None
    for entry in (path.parent if named else path).glob("*"):
        with contextlib.suppress(FileNotFoundError):
            if entry.is_file():
                stat = entry.stat()  # a copy can keep the time of its original, but not the ctime
                marks[entry.name] = f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
    return snapshot_from(marks, named, with_weights=place.with_weights)


def _hub(place: Place) -> Snapshot:
    from huggingface_hub import HfApi

    request = partial(HfApi().model_info, place.path, revision=place.revision, files_metadata=True)
    info = ask_hub(request, f"model.{place.key}", place.path)
    marks = {file.rfilename: file.blob_id or str(info.sha) for file in info.siblings or []}
    return snapshot_from(marks, commit=info.sha, with_weights=place.with_weights)


def _dvc(place: Place) -> Snapshot:
    arguments = {"repo": place.repo, "path": place.path, "revision": place.revision, "with_weights": place.with_weights}
    with tempfile.TemporaryDirectory(prefix="pteline-") as folder:
        scratch, log = Path(folder, "scratch"), Path(folder, "log")
        return Snapshot(**run_for(place, look_in_dvc, arguments, scratch, log, _LOOKING_SECONDS))
