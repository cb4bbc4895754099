"""Which kind of place each of a model's keys names."""

import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pteline.addresses import is_s3
from pteline.checkpoint.source import ModelSource, dvc_root, is_tracked, is_unpulled
from pteline.errors import InputError

_KEYS = ("adapter", "params", "tokenizer")


@dataclass(frozen=True)
class Place:
    key: str
    kind: Literal["local", "hub", "s3", "dvc"]
    path: str
    repo: str | None = None
    revision: str | None = None

    @property
    def with_weights(self) -> bool:
        return self.key in ("source", "adapter")

    def __str__(self) -> str:
        return self.path + (f" in {self.repo}" if self.repo else "") + (f" at {self.revision}" if self.revision else "")


def places_of(model: ModelSource) -> list[Place]:
    """A revision of a DVC repository holds for every key that names something versioned in it."""
    source = _place("source", model.source, model.repo, model.revision)
    places = [source]
    for key in (key for key in _KEYS if getattr(model, key)):
        path = Path(given := getattr(model, key))
        is_beside = source.kind == "dvc" and path.is_absolute() and str(dvc_root(path)) == source.repo
        places.append(_place(key, given, None, source.revision if is_beside and _is_versioned(path) else None))
    return places


def _is_versioned(path: Path) -> bool:
    if not path.exists() or is_tracked(path) or any(path.glob("?*.dvc")):
        return True
    listing = ["git", "--literal-pathspecs", "ls-files", "--", str(path)]
    return bool(subprocess.run(listing, cwd=path.parent, capture_output=True, check=False).stdout)


def _place(key: str, given: str, repo: str | None, revision: str | None) -> Place:
    if repo:
        return Place(key, "dvc", given, repo, revision or "HEAD")
    if is_s3(given):
        if revision:
            raise InputError(f"model.revision does not apply to {given}. Remove the key.")
        return Place(key, "s3", given)
    if not (path := Path(given)).is_absolute():
        return Place(key, "hub", given, revision=revision)
    if (revision or is_unpulled(path)) and (root := dvc_root(path)):
        return Place(key, "dvc", f"/{path.relative_to(root).as_posix()}", str(root), revision)
    return Place(key, "local", given)
