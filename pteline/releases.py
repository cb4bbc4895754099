"""The operations on releases. `name` is a release's name; or its config, which also gives the remote and limits."""

import builtins
from datetime import UTC, datetime
from pathlib import Path

from pteline.addresses import PathLike, folder_for
from pteline.api.results import (
    ChannelMove,
    Comparison,
    History,
    Listed,
    Listing,
    Moved,
    Pulled,
    Shown,
    Verification,
)
from pteline.api.shelf import Slot, checked_channel, open_shelf, version_or_channel, which_release
from pteline.deferred import deferred_imports
from pteline.errors import InputError
from pteline.store import channels, pulling, verification
from pteline.store.bundle import GOLDEN_FILE
from pteline.store.differences import differences, figures_of
from pteline.store.entries import LATEST, MOST_NOTE_CHARACTERS, STABLE, Channel, Entry

with deferred_imports():
    from pteline.api.handoff import for_app
    from pteline.request.origins import describe_origins

__all__ = ["diff", "history", "list", "promote", "pull", "rollback", "show", "verify"]


def list(
    name: PathLike | None = None,
    *,
    target: str | None = None,
    channel: str | None = None,
    remote: PathLike | None = None,
    workspace: PathLike | None = None,
) -> Listing:
    """Return every release, or only the one that `channel` points to."""
    shelf, rows = open_shelf(name, target, remote, workspace), []
    for slot in shelf.slots:
        known = slot.store.channels()
        rows += [_listed(slot, version, slot.store.entry(version), known) for version in slot.store.versions()]
    return Listing(
        remote=shelf.remote, releases=[r for r in rows if not channel or checked_channel(channel) in r.channels]
    )


def show(
    name: PathLike,
    *,
    target: str | None = None,
    channel: str | None = None,
    version: int | None = None,
    file: PathLike | None = None,
    remote: PathLike | None = None,
    workspace: PathLike | None = None,
) -> Shown:
    """Return which weights, data and code made a release. `file` finds it from a copy of one of its files."""
    shelf, which = open_shelf(name, target, remote, workspace), which_release(channel, version, file)
    slot, entry = shelf.having(Path(file)) if file else (shelf.only(), shelf.only().store.find(which))
    row, manifest = _listed(slot, entry.version, entry, slot.store.channels()), entry.manifest
    return Shown(**dict(row), origins=describe_origins(manifest.inputs, manifest.config), manifest=manifest)


def pull(
    name: PathLike,
    to: PathLike,
    *,
    target: str | None = None,
    channel: str | None = None,
    version: int | None = None,
    app: bool = False,
    remote: PathLike | None = None,
    workspace: PathLike | None = None,
) -> Pulled:
    """Download a release and verify it. With `app`, take only what an app ships."""
    slot, which = open_shelf(name, target, remote, workspace).only(), which_release(channel, version)
    entry, folder, warnings = slot.store.find(which), folder_for("--to", Path(to)), []
    pulling.pull(slot.store, entry, folder, for_app(slot.store, entry) if app else None)
    if not (channel or version) and (stable := slot.store.channel(STABLE)) and stable.version != entry.version:
        warnings.append(f"`stable` is version {stable.version}. For that one, pass --channel stable.")
    if app and GOLDEN_FILE not in entry.files:
        warnings.append(f"This release recorded no answers, so {GOLDEN_FILE} has a prompt and its ids alone.")
    taken = {"channel": which if isinstance(which, str) else None, "version": entry.version, "identity": entry.identity}
    return Pulled(name=slot.name, target=slot.target, bundle=folder, warnings=warnings, **taken)


def promote(
    name: PathLike,
    *,
    target: str | None = None,
    channel: str = STABLE,
    version: int | None = None,
    origin: str | None = None,
    force: bool = False,
    note: str | None = None,
    remote: PathLike | None = None,
    workspace: PathLike | None = None,
) -> Moved:
    """Verify `latest`, a `version` or the release of the channel `origin`, and point `channel` to it."""
    shelf, channel, warnings = open_shelf(name, target, remote, workspace), checked_channel(channel), dict[str, None]()
    slot = shelf.only()
    before, entry = slot.store.channel(channel), slot.store.find(which_release(origin, version))
    now = channels.promote(
        slot.store,
        entry,
        channel,
        force=force,
        margins=shelf.config.publish if shelf.config else None,
        min_pass_rate=shelf.config.min_pass_rate(slot.target) if shelf.config else None,
        note=_checked_note(note),
        warn=warnings.setdefault,
    )
    return _moved(slot, channel, before, now, [*warnings])


def rollback(
    name: PathLike,
    *,
    target: str | None = None,
    channel: str | None = None,
    version: int | None = None,
    note: str | None = None,
    remote: PathLike | None = None,
    workspace: PathLike | None = None,
) -> Moved:
    """Point a channel back to where it was, or to `version`. The default is `stable`, or else `latest`."""
    slot = open_shelf(name, target, remote, workspace).only()
    channel = checked_channel(channel or (STABLE if STABLE in slot.store.channel_names() else LATEST))
    before = slot.store.required_channel(channel)
    return _moved(
        slot, channel, before, channels.roll_back(slot.store, channel, before, version, _checked_note(note)), []
    )


def history(
    name: PathLike,
    *,
    target: str | None = None,
    channel: str | None = None,
    remote: PathLike | None = None,
    workspace: PathLike | None = None,
) -> History:
    """Return who moved each channel, when and why."""
    slot = open_shelf(name, target, remote, workspace).only()
    names = [checked_channel(channel)] if channel else slot.store.channel_names()
    moves = [
        ChannelMove(**dict(move), channel=each) for each in names for move in slot.store.required_channel(each).history
    ]
    moves.sort(key=lambda move: move.at or datetime.min.replace(tzinfo=UTC), reverse=True)
    return History(name=slot.name, target=slot.target, moves=moves)


def verify(
    name: PathLike,
    *,
    target: str | None = None,
    channel: str | None = None,
    version: int | None = None,
    remote: PathLike | None = None,
    workspace: PathLike | None = None,
) -> Verification:
    """Read every object, or those of one release, and return which are missing or altered."""
    shelf, which, results = open_shelf(name, target, remote, workspace), which_release(channel, version), {}
    for slot in shelf.slots:
        only = slot.store.required_channel(str(which)).version if channel else version
        if only and only not in slot.store.versions():
            raise slot.store.no_such_version(only)
        results[slot.target] = verification.verify(slot.store, only)
    return Verification(
        name=shelf.slots[0].name, ok=not any(each.problems for each in results.values()), targets=results
    )


def diff(
    name: PathLike,
    old: int | str | None = None,
    new: int | str | None = None,
    *,
    target: str | None = None,
    remote: PathLike | None = None,
    workspace: PathLike | None = None,
) -> Comparison:
    """Return what differs between two versions or channels: by default `stable`, or the one before, and `latest`."""
    slot = open_shelf(name, target, remote, workspace).only()
    after = slot.store.find(version_or_channel(str(new or LATEST)))
    before = slot.store.find(version_or_channel(str(old)) if old else slot.predecessor(after))
    versions = {"old": before.version, "new": after.version}
    return Comparison(name=slot.name, target=slot.target, differences=differences(before, after), **versions)


def _listed(slot: Slot, version: int, entry: Entry | None, known: dict[str, Channel]) -> Listed:
    names = [name for name, channel in known.items() if channel.version == version]
    row = {"name": slot.name, "target": slot.target, "version": version, "channels": names}
    if not entry:
        return Listed(**row, state="damaged")
    return Listed(
        **row,
        state="published" if entry.finished else "unfinished",
        identity=entry.identity,
        created=entry.manifest.created.isoformat(),
        location=f"{slot.store.location}/{entry.folder_name}",
        metrics=figures_of(entry),
        note=entry.manifest.note,
    )


def _moved(slot: Slot, channel: str, before: Channel | None, now: Channel, warnings: builtins.list[str]) -> Moved:
    versions = {"version": now.version, "previous_version": before.version if before else None}
    return Moved(name=slot.name, target=slot.target, channel=channel, warnings=warnings, **versions)


def _checked_note(note: str | None) -> str | None:
    if note and len(note) > MOST_NOTE_CHARACTERS:
        raise InputError(f"A note may have {MOST_NOTE_CHARACTERS:,} characters. Shorten it.")
    return note and note.encode(errors="replace").decode()
