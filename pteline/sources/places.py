"""Which kind of place each of a model's keys names."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pteline.addresses import is_s3
from pteline.checkpoint.source import ModelSource, dvc_root, is_unpulled
from pteline.errors import InputError

_KEYS = ("source", "adapter", "params", "tokenizer")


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
    return [_place(key, model) for key in _KEYS if getattr(model, key)]


def _place(key: str, model: ModelSource) -> Place:
    given: str = getattr(model, key)
    repo, revision = (model.repo, model.revision) if key == "source" else (None, None)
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
