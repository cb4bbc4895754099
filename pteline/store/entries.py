"""The records in a release store."""

import hashlib
import re
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from typing import Annotated, Literal, Self

from pydantic import Field

from pteline.files import value_digest
from pteline.records import Record, Stored
from pteline.store.bundle import MANIFEST_FILE, Manifest

LATEST, STABLE, TRIAL = "latest", "stable", "trial"
MOST_NOTE_CHARACTERS = 2000
_CHANNEL = re.compile(r"(?!v?\d+$)[a-z0-9][a-z0-9._-]{0,99}")
# A name from a store becomes a path on the machine that pulls.
FileName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$")]


class Release(Stored):
    version: int
    identity: str = Field(pattern=r"^[0-9a-f]{64}$")

    @property
    def folder_name(self) -> str:
        return f"{self.version:04}-{self.identity[:12]}"

    def key_of(self, name: str) -> str:
        return f"{self.folder_name}/{name}"


class FileFacts(Record):
    size: int
    sha256: str

    @classmethod
    def of(cls, content: bytes) -> Self:
        return cls(size=len(content), sha256=hashlib.sha256(content).hexdigest())


class Entry(Release):
    """`versions/NNNN.json`. Creating it claims the number.

    Two builds of one content differ in manifest and report. These are kept here, so that whoever uploads or repairs the
    release writes the same bytes.
    """

    files: dict[FileName, FileFacts]
    descriptions: dict[FileName, str]
    finished: bool = False  # all files have been uploaded and read back
    seal: str = ""

    @cached_property
    def manifest(self) -> Manifest:
        return Manifest.parse(self.descriptions[MANIFEST_FILE])

    def sealed(self) -> Self:
        digests: Mapping[str, object] = {name: (facts.size, facts.sha256) for name, facts in self.files.items()}
        seal = value_digest([self.version, self.identity, digests, self.descriptions, self.finished])
        return self.model_copy(update={"seal": seal})


class Move(Record):
    version: int
    action: Literal["publish", "promote", "force", "rollback"] | None = None  # None if it was not recorded
    by: str | None = None
    at: datetime | None = None
    note: str | None = None


class Channel(Release):
    """`channels/NAME.json`."""

    moved: datetime | None = None
    earlier: list[int] = []  # what a rollback returns to, the last first
    rolled_back: list[int] = []  # publish does not move the channel to these again
    moves: list[Move] = []  # the last first

    @property
    def history(self) -> list[Move]:
        """A channel of the first release knows only its versions, and when it last moved."""
        return self.moves or [Move(version=self.version, at=self.moved), *(Move(version=v) for v in self.earlier)]


def channel_name(text: str) -> str:
    if not _CHANNEL.fullmatch(name := text.strip().lower()):
        raise ValueError(
            f"'{text}' cannot name a channel. Use letters, digits, '.', '_' and '-', and not a bare version."
        )
    return name


def entry_key(version: int) -> str:
    return f"versions/{version:04}.json"


def channel_key(name: str) -> str:
    return f"channels/{name}.json"
