"""Moving channels, always by a conditional write."""

import getpass
import os
import random
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime

from pteline.errors import GateError, InputError, PtelineError
from pteline.store.bundle import EXAMPLES
from pteline.store.entries import LATEST, STABLE, Channel, Entry, Move, Release, channel_key
from pteline.store.margins import Baseline, Limit, Margins, Standing
from pteline.store.releases import ReleaseStore
from pteline.store.verification import check_whole

_ATTEMPTS = 40
_HISTORY, _MOVES = 100, 1000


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


def advanced(current: Channel | None, release: Release, action: str, note: str | None) -> Channel:
    if current is None:
        return _pointing_to(release, None, action, note, [], [])
    if (current.version, current.identity) == (release.version, release.identity):
        return current
    earlier = [current.version] * (current.version != release.version) + current.earlier
    undone = [version for version in current.rolled_back if version != release.version]
    return _pointing_to(release, current, action, note, earlier[:_HISTORY], undone)


def promote(
    store: ReleaseStore,
    entry: Entry,
    name: str,
    *,
    force: bool = False,
    margins: Margins | None = None,
    min_pass_rate: float | None = None,
    note: str | None = None,
    warn: Callable[[str], None] = lambda warning: None,
) -> Channel:
    """`margins` and `min_pass_rate` are today's. A margin that they lack is the one that the release was made with."""
    check_whole(store, entry)
    margins = Margins.within(
        entry.manifest.config.get("publish", {}) | (margins or Margins()).model_dump(exclude_none=True)
    )

    def choose(current: Channel | None) -> Channel:
        if name == STABLE and not force:
            _check_limits(entry, store.entry(current.version) if current else None, margins, min_pass_rate, warn)
        return advanced(current, entry, "force" if force else "promote", note)

    return move(store, name, choose)


def roll_back(
    store: ReleaseStore, name: str, start: Channel, version: int | None = None, note: str | None = None
) -> Channel:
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
        return _pointing_to(entry, start, "rollback", note, start.earlier[steps:], sorted(undone))

    return move(store, name, choose)


def standing_version(store: ReleaseStore, version: int) -> int:
    """Return the version to hand on, after `version` was published: never one that was withdrawn or overtaken."""
    latest, stable = store.channel(LATEST), store.channel(STABLE)
    version = latest.version if latest else version
    return stable.version if stable and version in stable.rolled_back else version


def _pointing_to(
    release: Release, current: Channel | None, action: str, note: str | None, earlier: list[int], rolled_back: list[int]
) -> Channel:
    now = datetime.now(UTC).replace(microsecond=0)
    moves = [
        Move(version=release.version, action=action, by=_user(), at=now, note=note or None),
        *(current.history if current else []),
    ]
    return Channel(
        version=release.version,
        identity=release.identity,
        moved=now,
        earlier=earlier,
        rolled_back=rolled_back,
        moves=moves[:_MOVES],
    )


def _user() -> str:
    try:
        return os.environ.get("PTELINE_USER") or getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return f"user {os.getuid()}"


def _check_limits(
    entry: Entry, stable: Entry | None, margins: Margins, min_pass_rate: float | None, warn: Callable[[str], None]
) -> None:
    """`stable` may have moved since the release passed its gates, and a trial may have had lower ones."""
    new, limits = Standing.of(entry), list[Limit]()
    if min_pass_rate:
        if not (rate := next((score for score in new.tasks if score.name == EXAMPLES), None)):
            warn(f"Version {entry.version} has no pass rate, so validation.min_pass_rate was not applied.")
        else:
            limits.append(
                Limit("min_pass_rate", f"{rate.title} (min_pass_rate)", rate.value, min_pass_rate, "score", True)
            )
    if stable:
        limits += (baseline := Baseline.of(stable, margins)).limits(new)
        for gap in baseline.gaps(new):
            warn(gap)
    if missed := next((limit for limit in limits if not limit.holds), None):
        raise GateError(
            f"Version {entry.version} was not promoted: {missed.what} is {missed.value:.4g}, and "
            f"{'must reach' if missed.is_floor else 'may be'} {missed.bound:.4g}. "
            "Pass --force to promote it all the same."
        )
