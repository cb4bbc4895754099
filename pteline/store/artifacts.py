"""Immutable folders named by a key, written atomically and checked every time they are reused."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pteline.files import folder_digests, move_into_place, value_digest
from pteline.records import Stored

RECORD_FILE = "artifact.json"
FILES_FOLDER = "files"
_OWN_NAME = re.compile(r"(\.partial-)?[0-9a-f]{32}|[0-9a-f]{64}|\d{8}-\d{6}-\d+")  # scratch, a key, a run's logs


def own_folders(parent: Path) -> list[Path]:
    """Return those that pteline made. A workspace may be a user's folder, so clean-up deletes no others."""
    return sorted(path for path in parent.glob("*") if path.is_dir() and _OWN_NAME.fullmatch(path.name))


class ArtifactRecord(Stored):
    key: str
    files: dict[str, str]


@dataclass(frozen=True)
class Artifact:
    key: str
    folder: Path
    files: dict[str, str]

    @property
    def digest(self) -> str:
        """What later keys are made from: both how this was made, and what came out."""
        return value_digest([self.key, self.files])


class ArtifactStore:
    def __init__(self, root: Path) -> None:
        self.root = root

    def keys(self) -> list[str]:
        return [path.name for path in own_folders(self.root)]

    def find(self, key: str) -> Artifact | None:
        """The artifact, if it is there and every byte is as it was stored."""
        home = self.root / key
        try:
            record = ArtifactRecord.read(home / RECORD_FILE)
            intact = record.key == key and record.files == folder_digests(home / FILES_FOLDER)
        except (OSError, ValueError):
            return None
        return Artifact(key, home / FILES_FOLDER, record.files) if intact else None

    def find_content(self, digest: str) -> Artifact | None:
        """An intact artifact whose files have this digest, under whatever key."""
        return next(filter(None, map(self.find, self.keys_of_content({digest}))), None)

    def keys_of_content(self, digests: set[str]) -> list[str]:
        return [key for key, files in self._recorded() if value_digest(files) in digests]

    def paths_by_digest(self) -> dict[str, Path]:
        """As recorded, and not checked."""
        folders = ((self.root / key / FILES_FOLDER, files) for key, files in self._recorded())
        return {digest: folder / name for folder, files in folders for name, digest in files.items()}

    def _recorded(self) -> Iterator[tuple[str, dict[str, str]]]:
        for key in self.keys():
            with contextlib.suppress(OSError, ValueError):
                yield key, ArtifactRecord.read(self.root / key / RECORD_FILE).files

    def commit(self, key: str, staged: Path) -> Artifact:
        """Store `staged/files`, replacing whatever has this key."""
        files = folder_digests(staged / FILES_FOLDER)
        ArtifactRecord(key=key, files=files).write(staged / RECORD_FILE)
        move_into_place(staged, self.root / key)
        return Artifact(key, self.root / key / FILES_FOLDER, files)
