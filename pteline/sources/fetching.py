"""Reading a checkpoint from any place. Copies from S3 and DVC are artifacts, so they are checked, reused and freed."""

import uuid
from pathlib import Path

from pteline.build import build
from pteline.checkpoint.frontend import Frontend, FrontendSource, read_frontend
from pteline.checkpoint.source import ModelSource
from pteline.deferred import deferred_imports
from pteline.errors import InputError, UnreachableError
from pteline.files import value_digest
from pteline.model.reader import Checkpoint, read_checkpoint
from pteline.process.isolated import run_isolated
from pteline.sources import s3
from pteline.sources.looking import look_at, run_for
from pteline.sources.places import Place, places_of
from pteline.sources.snapshot import Snapshot
from pteline.store.artifacts import FILES_FOLDER
from pteline.store.workspace import Reference, Workspace

with deferred_imports():
    from pteline.evaluation.text_check import checked_frontend
    from pteline.sources.dvc import download as download_from_dvc

_DOWNLOAD_SECONDS = 24 * 3600


def read_source(model: ModelSource, workspace: Workspace, to_export: bool = True) -> tuple[Checkpoint, str | None]:
    """Also gives the commit, of the hub or of git, that model.source was taken from.

    A checkpoint `to_export` must pass the check of its text path. One that is only scored against need not.
    """
    copies: dict[Place, Path] = {}
    local, commit = model, None
    for place in places_of(model):
        if place.kind in ("s3", "dvc"):
            snapshot = look_at(place)
            copies[place] = _copy_of(place, snapshot, workspace) / (snapshot.named or "")
            local = local.model_copy(update={place.key: str(copies[place])})
            if place.key == "source":
                local, commit = local.model_copy(update={"repo": None, "revision": None}), snapshot.commit
    try:
        checkpoint = read_checkpoint(local, _checked_frontend if to_export else read_frontend)
    except InputError as error:
        notes = [f" ({path} is a copy of {place}.)" for place, path in copies.items() if str(path) in str(error)]
        raise type(error)(str(error) + "".join(notes)) from None
    return checkpoint, commit or checkpoint.hub_commit


def _checked_frontend(source: FrontendSource) -> Frontend:
    """In a child, since ExecuTorch's tokenizer is native code that prints, and transformers takes much memory."""
    label = "checking the tokenizer"
    try:
        return Frontend.model_validate(run_isolated(label, checked_frontend, {"source": source}))
    except InputError as error:
        raise InputError(str(error).removeprefix(f"{label}: ")) from None


def _copy_of(place: Place, snapshot: Snapshot, workspace: Workspace) -> Path:
    if not snapshot.files:
        raise UnreachableError(f"model.{place.key}: {place} holds no checkpoint files. Give the folder that has them.")
    workspace.hold()  # or `gc` could free the copy before the run begins
    key = value_digest([place.repo, place.path, snapshot.version])
    with workspace.lock(key):
        if not workspace.artifacts.find(key):
            _download(place, snapshot, workspace, key)
    workspace.set_reference(f"_sources/{value_digest([place.repo, place.path])}", Reference(key=key, ingredients={}))
    return workspace.artifacts.root / key / FILES_FOLDER


def _download(place: Place, snapshot: Snapshot, workspace: Workspace, key: str) -> None:
    where = {"address": place.path, "with_weights": place.with_weights}
    scratch = workspace.scratch / uuid.uuid4().hex
    arguments = {
        "function": s3.download if place.kind == "s3" else download_from_dvc,
        "arguments": {"snapshot": snapshot}
        | (where if place.kind == "s3" else {"repo": place.repo, "path": place.path}),
        "store": workspace.artifacts.root,
        "key": key,
        "scratch": scratch,
    }
    log = workspace.new_log_folder() / f"download-{place.key}.log"
    run_for(place, build, arguments, scratch, log, _DOWNLOAD_SECONDS)
