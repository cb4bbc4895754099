"""What a release store needs from the place that holds it. Keys and folders are relative, with `/` between parts."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol

Sink = Callable[[bytes], object]


class Found(NamedTuple):
    content: bytes
    tag: str  # changes when the content does


class Objects(Protocol):
    def names(self, folder: str) -> list[str]:
        """The files and folders directly in `folder`."""

    def tags(self, folder: str) -> dict[str, str]:
        """Those of the files directly in `folder`, by name."""

    def read(self, key: str) -> Found | None:
        """A small object."""

    def write(self, key: str, content: bytes, replacing: Found | None) -> bool:
        """Write a small object only if it still is what `read` gave. Says whether it was."""

    def upload(self, key: str, path: Path) -> None:
        """The object appears whole or not at all. Only reading it back tells which."""

    def download(self, key: str, sink: Sink) -> bool:
        """Says whether the object exists."""

    def delete(self, key: str) -> None: ...

    def check_writable(self) -> None: ...
