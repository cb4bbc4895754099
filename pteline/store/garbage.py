"""Freeing what neither a pipeline's latest run nor a release needs."""

import contextlib
import shutil
from pathlib import Path

from pteline.records import Record
from pteline.store.artifacts import own_folders
from pteline.store.workspace import Kept, Workspace

_LOGS_KEPT = 10


class Collected(Record):
    in_use: bool = False
    removed_artifacts: int = 0
    kept_artifacts: int = 0
    freed_bytes: int = 0


def collect_garbage(workspace: Workspace, *, everything: bool, dry_run: bool) -> Collected:
    if not workspace.exists:
        return Collected()
    with workspace.alone() as is_alone:
        if not is_alone:
            return Collected(in_use=True)
        keys = set(workspace.artifacts.keys())
        kept = _keys_of_releases(workspace) | (set() if everything else keys & _referenced_keys(workspace))
        doomed = [workspace.artifacts.root / key for key in keys - kept]
        doomed += own_folders(workspace.scratch) + own_folders(workspace.unfinished)
        doomed += own_folders(workspace.logs)[:-_LOGS_KEPT]
        # Shards link to the quantized weights, so a file is freed only with its last name.
        staying = _sizes_by_inode([workspace.artifacts.root / key for key in kept])
        freed = sum(size for inode, size in _sizes_by_inode(doomed).items() if inode not in staying)
        if not dry_run:
            for folder in doomed:
                shutil.rmtree(folder, ignore_errors=True)
            for lock in workspace.locks.glob("*.lock"):
                if not lock.stat().st_size:
                    lock.unlink()
    return Collected(removed_artifacts=len(keys - kept), kept_artifacts=len(kept), freed_bytes=freed)


def _referenced_keys(workspace: Workspace) -> set[str]:
    names = (path.relative_to(workspace.references).with_suffix("") for path in workspace.references.rglob("*.json"))
    return {reference.key for name in names if (reference := workspace.reference(str(name)))}


def _keys_of_releases(workspace: Workspace) -> set[str]:
    digests: set[str] = set()
    for path in workspace.kept.rglob("*.json"):
        with contextlib.suppress(OSError, ValueError):
            digests.update(Kept.read(path).stand_ins.values())
    return set(workspace.artifacts.keys_of_content(digests))


def _sizes_by_inode(folders: list[Path]) -> dict[int, int]:
    stats = (path.stat() for folder in folders for path in folder.rglob("*") if path.is_file())
    return {stat.st_ino: stat.st_size for stat in stats}
