"""The watch flow's decisions: what version is there, whether it is due, and when it has stopped changing."""

import time
from datetime import UTC, datetime, timedelta
from typing import Self

from pteline.config import Config
from pteline.files import value_digest
from pteline.pipeline.events import Status
from pteline.records import Record, Stored
from pteline.sources.looking import look_closely
from pteline.sources.places import places_of
from pteline.sources.snapshot import Snapshot

_FIRST_RETRY = timedelta(minutes=2)
_LONGEST_RETRY = timedelta(hours=24)


class Sighting(Record):
    version: str  # of the model's files and the config together
    snapshots: list[Snapshot]
    can_be_half_written: bool  # a commit cannot

    @property
    def is_empty(self) -> bool:
        return not all(snapshot.files for snapshot in self.snapshots)


class Watched(Stored):
    """How the last export ended."""

    version: str = ""
    status: Status | None = None
    failures: int = 0
    retry_at: datetime | None = None
    trouble: str | None = None  # why the source cannot be looked at, once that has been told

    def is_due(self, version: str) -> bool:
        return version != self.version or (self.retry_at is not None and self.retry_at <= datetime.now(UTC))

    def after(self, version: str, status: Status) -> Self:
        failures = (self.failures if version == self.version else 0) + 1 if status == "failed" else 0
        wait = min(_FIRST_RETRY * 3 ** min(failures - 1, 10), _LONGEST_RETRY)
        retry_at = datetime.now(UTC) + wait if failures else None
        return type(self)(version=version, status=status, failures=failures, retry_at=retry_at)


def sight(config: Config) -> Sighting:
    places = places_of(config.model)
    snapshots = list(map(look_closely, places))
    settings = config.model_dump(mode="json", exclude={"schedule"}, exclude_unset=True)
    return Sighting(
        version=value_digest([settings, [snapshot.version for snapshot in snapshots]]),
        snapshots=snapshots,
        can_be_half_written=any(place.kind in ("local", "s3") for place in places),
    )


def settled(config: Config, sighting: Sighting, seconds: float) -> Sighting:
    """Waits until two looks, `seconds` apart, see the same."""
    while sighting.can_be_half_written:
        time.sleep(seconds)
        earlier, sighting = sighting, sight(config)
        if sighting == earlier:
            break
    return sighting
