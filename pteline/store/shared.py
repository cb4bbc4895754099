"""Artifacts in a place that several machines share: each file once under its digest, and a record for each key."""

import re
import shutil
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import TypeVar

from pteline.files import has_digest, link_or_copy
from pteline.store.artifacts import FILES_FOLDER, Artifact, ArtifactRecord
from pteline.store.releases import objects_at
from pteline.store.workspace import Workspace

T = TypeVar("T")

_TRANSFERS = 8
_DIGEST = re.compile(r"[0-9a-f]{64}")


class SharedStore:
    def __init__(self, location: str, workspace: Workspace) -> None:
        self.location, self.objects, self._workspace = location, objects_at(location), workspace

    def record(self, key: str) -> ArtifactRecord | None:
        """None also if it is damaged."""
        found = self.objects.read(_record_key(key))
        try:
            record = ArtifactRecord.model_validate_json(found.content if found else "")
        except ValueError:
            return None
        return record if record.key == key and all(_is_plain(*file) for file in record.files.items()) else None

    def push(self, artifact: Artifact) -> None:
        """The record goes last, so that it never names a file that is not there."""
        self.push_files({digest: artifact.folder / name for name, digest in artifact.files.items()})
        content, key = ArtifactRecord(key=artifact.key, files=artifact.files).to_json(), _record_key(artifact.key)
        self.objects.write(key, content.encode(), self.objects.read(key))  # a rival's is as good

    def push_files(self, paths: dict[str, Path]) -> None:
        """By digest."""

        def push(digest: str) -> None:
            if digest not in self.objects.names(_file_key(digest).rpartition("/")[0]):
                self.objects.upload(_file_key(digest), paths[digest])

        _each(push, paths)

    def pull(self, record: ArtifactRecord) -> Artifact | None:
        """Into the workspace. None if a file is missing or damaged."""
        store, staged = self._workspace.artifacts, self._workspace.scratch / uuid.uuid4().hex
        if (own := store.find(record.key)) and own.files == record.files:
            return own
        local = store.paths_by_digest()

        def pull(name: str) -> bool:
            path, digest = staged / FILES_FOLDER / name, record.files[name]
            path.parent.mkdir(parents=True, exist_ok=True)
            if digest in local and has_digest(local[digest], digest):
                link_or_copy(local[digest], path)
                return True
            return self._download(digest, path)

        try:
            (staged / FILES_FOLDER).mkdir(parents=True)
            return store.commit(record.key, staged) if all(_each(pull, record.files)) else None
        finally:
            shutil.rmtree(staged, ignore_errors=True)

    def _download(self, digest: str, path: Path) -> bool:
        with path.open("wb") as file:
            exists = self.objects.download(_file_key(digest), file.write)
        if exists and not has_digest(path, digest):
            self.objects.delete(_file_key(digest))  # or no push would replace it
            return False
        return exists


def _record_key(key: str) -> str:
    return f"artifacts/{key}.json"


def _file_key(digest: str) -> str:
    return f"files/{digest[:4]}/{digest}"


def _is_plain(name: str, digest: str) -> bool:
    path = PurePosixPath(name)
    return bool(path.parts and _DIGEST.fullmatch(digest)) and not path.is_absolute() and ".." not in path.parts


def _each(transfer: Callable[[str], T], names: Iterable[str]) -> list[T]:
    with ThreadPoolExecutor(_TRANSFERS) as pool:
        return list(pool.map(transfer, names))
