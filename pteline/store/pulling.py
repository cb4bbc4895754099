"""Copying a release into a folder of the user's."""

import fcntl
import os
import shutil
from pathlib import Path
from typing import NamedTuple

from pteline.errors import InputError
from pteline.files import PARTIAL_PREFIX, has_digest, partial_name, replace_file
from pteline.store.bundle import APP_RELEASE_FILE, MANIFEST_FILE, bundle_files
from pteline.store.entries import LATEST, Entry, FileFacts, channel_key
from pteline.store.releases import ReleaseStore
from pteline.store.verification import damage_error, problem_with


class ForApp(NamedTuple):
    names: list[str]  # of the release's files to take
    added: dict[str, bytes]


def pull(store: ReleaseStore, entry: Entry, folder: Path, for_app: ForApp | None = None) -> None:
    """Replaces a bundle that is there, and leaves other files alone. Nothing changes until every file has verified."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--to: {folder} is a file. Give a folder.")
    if home := next(filter(_is_a_store, (folder.resolve(), *folder.resolve().parents)), None):
        raise InputError(f"--to: {folder} is in the release store {home}, which only `run` may write. Give another.")
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)  # pulls into one folder take turns, and leave no lock file in it
        _replace_bundle(store, entry, folder, *(for_app or (list(entry.files), {})))
    finally:
        if is_new and not any(folder.iterdir()):
            folder.rmdir()
        os.close(descriptor)


def _is_a_store(folder: Path) -> bool:
    return (folder / channel_key(LATEST)).is_file() or any(folder.glob("versions/[0-9][0-9][0-9][0-9].json"))


def _replace_bundle(store: ReleaseStore, entry: Entry, folder: Path, names: list[str], added: dict[str, bytes]) -> None:
    earlier = bundle_files(folder)
    files = {name: entry.files[name] for name in names} | {name: FileFacts.of(text) for name, text in added.items()}
    wanted = [name for name, facts in files.items() if not has_digest(folder / name, facts.sha256)]
    if taken := [name for name in wanted if (folder / name).exists() and name not in earlier]:
        raise InputError(
            f"--to: {folder / taken[0]} exists and is not from a release. Move it, or give another folder."
        )
    for stale in folder.glob(f"{PARTIAL_PREFIX}*"):
        shutil.rmtree(stale, ignore_errors=True)
    (staged := folder / partial_name()).mkdir(parents=True)
    try:
        for name in wanted:
            if name in added:
                (staged / name).write_bytes(added[name])
                continue
            with (staged / name).open("wb") as file:
                measured = store.measure(entry.key_of(name), file.write)
            if problem := problem_with(entry, name, measured):
                raise damage_error(store, problem)
        for name in earlier - files.keys():
            (folder / name).unlink()
        for name in sorted(wanted, key=lambda name: name in (MANIFEST_FILE, APP_RELEASE_FILE)):
            replace_file(staged / name, folder / name)
    finally:
        shutil.rmtree(staged, ignore_errors=True)
