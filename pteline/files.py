"""Digests, and writes that a crash cannot leave half done."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path

from pteline.errors import InputError

PARTIAL_PREFIX = ".partial-"


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def value_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def folder_digests(folder: Path) -> dict[str, str]:
    return {path.relative_to(folder).as_posix(): file_digest(path) for path in _files_in(folder)}


def damaged_files(folder: Path, digests: dict[str, str]) -> list[str]:
    return [name for name, digest in digests.items() if not has_digest(folder / name, digest)]


class Watch:
    """Tells whether files have had their digests all the time since this was made."""

    def __init__(self, digests: Mapping[Path, str]) -> None:
        self._digests = digests
        self._first = {path: _stamp(path) for path in digests}
        self._verified: dict[Path, tuple[int, ...]] = {}

    def check(self) -> None:
        """It reads a file once, so it can be called often. The stamp shows a file that was swapped and put back."""
        for path, digest in self._digests.items():
            first, now = self._first[path], _stamp(path)
            is_same = now == first or (now[:3] == first[:3] and now[3] != first[3])  # a new link changes ctime too
            if not is_same or (self._verified.get(path) != now and not has_digest(path, digest)):
                raise InputError(f"{path} changed during the run. Run again once it is fully written.")
            self._verified[path] = now


def _stamp(path: Path) -> tuple[int, ...]:
    try:
        stat = path.stat()
    except OSError:
        return ()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_nlink, stat.st_ctime_ns


def link_or_copy(source: Path, destination: Path) -> None:
    try:
        destination.hardlink_to(source)
    except OSError:  # a file system without links
        shutil.copyfile(source, destination)


def partial_name() -> str:
    return PARTIAL_PREFIX + uuid.uuid4().hex


def write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(partial_name())
    try:
        partial.write_text(text, encoding="utf-8")
        replace_file(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def replace_file(finished: Path, destination: Path) -> None:
    _flush(finished)
    destination.parent.mkdir(parents=True, exist_ok=True)
    finished.replace(destination)


def move_into_place(finished: Path, destination: Path) -> None:
    """Rename a finished folder to `destination`, replacing what is there. Both are on one file system."""
    for path in _files_in(finished):
        _flush(path)
    destination.parent.mkdir(parents=True, exist_ok=True)
    replaced = finished.with_name(partial_name())
    if destination.exists():
        destination.rename(replaced)
    finished.rename(destination)
    shutil.rmtree(replaced, ignore_errors=True)


def _files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def has_digest(path: Path, digest: str) -> bool:
    try:
        return file_digest(path) == digest
    except OSError:
        return False


def _flush(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
