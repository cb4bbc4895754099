"""Objects in a folder."""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from pteline.errors import UnreachableError
from pteline.files import PARTIAL_PREFIX, file_digest, partial_name, replace_file
from pteline.store.objects import Found, Sink

_READ_ONLY = 0o444
_CHUNK_BYTES = 1 << 20


class FolderObjects:
    def __init__(self, root: Path) -> None:
        self.root = root

    def names(self, folder: str) -> list[str]:
        path = self.root / folder
        return sorted(entry.name for entry in path.iterdir()) if path.is_dir() else []

    def tags(self, folder: str) -> dict[str, str]:
        paths = (self.root / folder / name for name in self.names(folder))
        return {path.name: file_digest(path) for path in paths if path.is_file()}

    def read(self, key: str) -> Found | None:
        try:
            content = (self.root / key).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None
        return Found(content, hashlib.sha256(content).hexdigest())

    def write(self, key: str, content: bytes, replacing: Found | None) -> bool:
        with self._sole_writer() as partial:
            if self.read(key) != replacing:
                return False
            partial.write_bytes(content)
            replace_file(partial, self.root / key)
        return True

    def upload(self, key: str, path: Path) -> None:
        with self._sole_writer() as partial:
            shutil.copyfile(path, partial).chmod(_READ_ONLY)
            replace_file(partial, self.root / key)

    def download(self, key: str, sink: Sink) -> bool:
        if not (self.root / key).is_file():
            return False
        with (self.root / key).open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                sink(chunk)
        return True

    def delete(self, key: str) -> None:
        (self.root / key).unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # S3 has no empty folders either
            (self.root / key).parent.rmdir()

    def check_writable(self) -> None:
        existing = next(path for path in (self.root, *self.root.parents) if path.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
            raise UnreachableError(f"{existing} is not a folder that you can write to. Give another path.")

    @contextlib.contextmanager
    def _sole_writer(self) -> Iterator[Path]:
        """Yields a name to write to first."""
        self.root.mkdir(parents=True, exist_ok=True)
        with FileLock(self.root / ".lock"):
            for stale in self.root.glob(f"{PARTIAL_PREFIX}*"):  # of a writer that was killed
                if stale.is_file():
                    stale.unlink()
            partial = self.root / partial_name()
            try:
                yield partial
            finally:
                partial.unlink(missing_ok=True)
