"""What the operations on releases return. The commands print the same as JSON."""

from pathlib import Path
from typing import Literal

from pteline.records import Record
from pteline.store.bundle import Manifest
from pteline.store.differences import Difference
from pteline.store.entries import Move
from pteline.store.verification import Verified


class OfTarget(Record):
    name: str
    target: str


class ReleaseMetrics(Record):
    kl: float
    perplexity: float
    ppl_ratio: float
    top1: float
    size_bytes: int
    pass_rate: float | None = None
    float_pass_rate: float | None = None
    tasks: dict[str, dict[str, float]] = {}


class Listed(OfTarget):
    version: int
    state: Literal["published", "unfinished", "damaged"]
    channels: list[str]
    identity: str | None = None  # these unless it is damaged
    created: str | None = None
    location: str | None = None
    metrics: ReleaseMetrics | None = None
    note: str | None = None


class Listing(Record):
    remote: str
    releases: list[Listed]


class Shown(Listed):
    origins: dict[str, str]
    manifest: Manifest


class Pulled(OfTarget):
    version: int
    identity: str
    channel: str | None  # None if a version was asked for
    bundle: Path
    warnings: list[str]


class Moved(OfTarget):
    version: int
    channel: str
    previous_version: int | None
    warnings: list[str] = []


class ChannelMove(Move):
    channel: str


class History(OfTarget):
    moves: list[ChannelMove]  # the last first


class Verification(Record):
    name: str
    ok: bool
    targets: dict[str, Verified]


class Comparison(OfTarget):
    old: int
    new: int
    differences: list[Difference]
