"""Moving channels, always by a conditional write."""

import random
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime

from pteline.errors import GateError, InputError, PtelineError
from pteline.store.entries import LATEST, STABLE, Channel, Entry, Release, channel_key
from pteline.store.margins import Margins, baseline_of
from pteline.store.releases import ReleaseStore
from pteline.store.verification import check_whole

_ATTEMPTS = 40
_HISTORY = 100


def attempts(store: ReleaseStore) -> Iterator[None]:
    """For a write that may lose a race."""
    for attempt in range(_ATTEMPTS):
        yield
        time.sleep(random.uniform(0, 0.01 * attempt))
    raise PtelineError(f"{store.location} kept refusing a write. Check it with `pteline releases verify`.")


def move(store: ReleaseStore, name: str, choose: Callable[[Channel | None], Channel]) -> Channel:
    for _ in attempts(store):
        found = store.objects.read(channel_key(name))
        chosen = choose(current := store.parsed(Channel, found))
        if chosen == current or store.objects.write(channel_key(name), chosen.to_json().encode(), found):
            break
    return chosen


def advanced(current: Channel | None, release: Release) -> Channel:
    if current is None:
        return _pointing_to(release, [], [])
    if (current.version, current.identity) == (release.version, release.identity):
        return current
    earlier = [current.version] * (current.version != release.version) + current.earlier
    return _pointing_to(release, earlier[:_HISTORY], [v for v in current.rolled_back if v != release.version])


def promote(
    store: ReleaseStore, entry: Entry, name: str, *, force: bool = False, margins: Margins | None = None
) -> Channel:
    """`margins` are today's. Where they set none, those that the release was made with hold."""
    check_whole(store, entry)

    def choose(current: Channel | None) -> Channel:
        if name == STABLE and current and not force:
            _check_margins(entry, store.entry(current.version), margins or Margins())
        return advanced(current, entry)

    return move(store, name, choose)


def roll_back(store: ReleaseStore, name: str, start: Channel, version: int | None = None) -> Channel:
    """From `start` to `version`, or to where the channel was before."""
    if version is None and not start.earlier:
        raise InputError(f"'{name}' has pointed to nothing before version {start.version}. Name one with --version.")
    entry = store.find(start.earlier[0] if version is None else version)
    check_whole(store, entry)

    def choose(current: Channel | None) -> Channel:
        if current and current.version == entry.version:
            return current
        if current != start:
            raise PtelineError(f"'{name}' has just been moved by someone else, so it was left. Look at it again.")
        steps = start.earlier.index(entry.version) + 1 if entry.version in start.earlier else 0
        undone = {*start.rolled_back, start.version, *start.earlier[:steps]} - {entry.version}
        return _pointing_to(entry, start.earlier[steps:], sorted(undone))

    return move(store, name, choose)


def standing_version(store: ReleaseStore, version: int) -> int:
    """Return the version to hand on, after `version` was published: never one that was withdrawn or overtaken."""
    latest, stable = store.channel(LATEST), store.channel(STABLE)
    version = latest.version if latest else version
    return stable.version if stable and version in stable.rolled_back else version


def _pointing_to(release: Release, earlier: list[int], rolled_back: list[int]) -> Channel:
    now = datetime.now(UTC).replace(microsecond=0)
    return Channel(
        version=release.version, identity=release.identity, moved=now, earlier=earlier, rolled_back=rolled_back
    )


def _check_margins(entry: Entry, stable: Entry | None, given: Margins) -> None:
    """`stable` may have moved since the release passed its gates."""
    manifest = entry.manifest
    margins = Margins.within(manifest.config.get("publish", {}) | given.model_dump(exclude_none=True))
    if not stable or not margins.has_margin:
        return
    baseline = baseline_of(stable, margins, manifest.inputs.validation_text)
    for limit in baseline.limits():
        if not (value := manifest.score[limit.figure]) <= limit.most:
            raise GateError(
                f"Version {entry.version} was not promoted: {limit.what} is {value:.4g}, and may be {limit.most:.4g}. "
                "Pass --force to promote it all the same."
            )
