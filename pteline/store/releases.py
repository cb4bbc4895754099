"""The releases of one target, in a folder: `0001-<identity>/` for each bundle, and `channels/latest.json`."""

import re
import shutil
from pathlib import Path

from filelock import FileLock

from pteline.errors import InputError
from pteline.files import PARTIAL_PREFIX, move_into_place, write_atomically
from pteline.records import Stored
from pteline.store.bundle import Bundle, open_bundle

_RELEASE_FOLDER = re.compile(r"(\d{4,})-([0-9a-f]{12})")
_READ_ONLY = 0o444


class Release(Stored):
    version: int
    identity: str

    @property
    def folder_name(self) -> str:
        return f"{self.version:04}-{self.identity[:12]}"


class ReleaseStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._latest = folder / "channels" / "latest.json"

    def latest(self) -> Release | None:
        try:
            return Release.read(self._latest)
        except (OSError, ValueError):
            return None

    def path_of(self, release: Release) -> Path:
        return self.folder / release.folder_name

    def is_intact(self, release: Release) -> bool:
        try:
            return open_bundle(self.path_of(release)).manifest.identity == release.identity
        except InputError:
            return False

    def publish(self, staged: Path, identity: str) -> Release:
        """Make the bundle in `staged` the latest release. Content that is already there keeps its number and files."""
        with FileLock(self.folder / ".lock"):
            matches = (_RELEASE_FOLDER.fullmatch(path.name) for path in self.folder.iterdir())
            versions = {match[2]: int(match[1]) for match in matches if match}
            version = versions.get(identity[:12], max(versions.values(), default=0) + 1)
            release = Release(version=version, identity=identity)
            if self.is_intact(release):
                shutil.rmtree(staged)
            else:
                for path in staged.iterdir():
                    path.chmod(_READ_ONLY)
                move_into_place(staged, self.path_of(release))
            if self.latest() != release:
                for stale in self._latest.parent.glob(f"{PARTIAL_PREFIX}*"):
                    stale.unlink()
                write_atomically(self._latest, release.to_json())
        return release


def find_bundle(path: Path) -> Bundle:
    """Open a bundle, given its folder, a file in it, or a target's folder in a release store (its latest)."""
    path = path.expanduser().absolute()
    if not path.exists():
        raise InputError(f"{path} does not exist. Give the bundle's folder, which `pteline run` prints.")
    store = ReleaseStore(path)
    latest = store.latest()
    return open_bundle(store.path_of(latest) if latest else path if path.is_dir() else path.parent)
