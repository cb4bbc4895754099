"""Digests, and writes that a crash cannot leave half done."""

import hashlib
import json
import os
import shutil
import uuid
from pathlib import Path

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


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in _files_in(folder))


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
