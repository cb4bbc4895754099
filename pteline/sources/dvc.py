"""A checkpoint that DVC tracks. These are jobs for a child process, since DVC clones, prints and may prompt."""

import contextlib
import hashlib
import posixpath
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pteline.addresses import without_secrets
from pteline.errors import InputError, PtelineError, as_named_error
from pteline.sources.snapshot import Snapshot, snapshot_from


def look(repo: str, path: str, revision: str | None, with_weights: bool) -> Snapshot:
    with _opened(repo, revision) as files:
        commit = files.repo.get_rev() if revision else None
        if not files.exists(path):
            return Snapshot(commit=commit)
        named = posixpath.basename(path) if files.isfile(path) else None
        entries = files.ls(posixpath.dirname(path) if named else path, detail=True)
        found = {posixpath.basename(entry["name"]): entry for entry in entries if entry["type"] == "file"}
        snapshot = snapshot_from(dict.fromkeys(found, ""), named, with_weights=with_weights)
        return Snapshot(files={name: _md5(files, found[name]) for name in snapshot.files}, named=named, commit=commit)


def download(out: Path, repo: str, path: str, snapshot: Snapshot) -> None:
    with _opened(repo, snapshot.commit) as files:
        for name, mark in snapshot.files.items():
            files.get_file(posixpath.join(posixpath.dirname(path) if snapshot.named else path, name), str(out / name))
            with (out / name).open("rb") as file:
                if not mark.startswith("dos2unix") and hashlib.file_digest(file, "md5").hexdigest() != mark:
                    raise InputError(f"{name} from {repo} is not what DVC recorded. Push it to its remote again.")


def _md5(files: Any, entry: dict[str, Any]) -> str:
    if "md5" in entry:
        return entry["md5"]
    if "md5-dos2unix" in entry:  # from DVC 2, which hashed text without its line ends
        return f"dos2unix {entry['md5-dos2unix']}"
    with files.open(entry["name"], "rb") as file:  # git has it, or the working tree
        digest = hashlib.md5(usedforsecurity=False)
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


@contextlib.contextmanager
def _opened(repo: str, revision: str | None) -> Iterator[Any]:
    from dvc.api import DVCFileSystem

    try:
        with contextlib.closing(DVCFileSystem(repo, rev=revision, subrepos=True)) as files:
            yield files
    except PtelineError:
        raise
    except Exception as error:  # DVC lets through the errors of git and of every kind of storage
        reason = without_secrets(f"{type(error).__name__}: {error}".splitlines()[0])
        raise as_named_error(error) or InputError(
            f"DVC did not give it from {repo}{f' at {revision}' if revision else ''} ({reason}). Check the revision, "
            "your access to the repository and its remote, and that `dvc push` was run there."
        ) from None
