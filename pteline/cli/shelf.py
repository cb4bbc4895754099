"""From NAME, --target, --remote, --channel and --version to release stores and releases."""

import re
from dataclasses import dataclass
from pathlib import Path

from pteline.errors import InputError, suggestion
from pteline.store.entries import LATEST
from pteline.store.margins import Margins
from pteline.store.releases import ReleaseStore, objects_at
from pteline.store.workspace import Workspace

_CHANNEL = re.compile(r"(?!v?\d+$)[a-z0-9][a-z0-9._-]{0,99}")


@dataclass(frozen=True)
class Slot:
    name: str
    target: str
    store: ReleaseStore

    def __str__(self) -> str:
        return f"{self.name}, {self.target}"


@dataclass(frozen=True)
class Shelf:
    remote: str
    slots: list[Slot]
    margins: Margins | None  # of the config, if one was given

    def only(self) -> Slot:
        if len(self.slots) > 1:
            targets = ", ".join(slot.target for slot in self.slots)
            raise InputError(f"{self.slots[0].name} has several targets: {targets}. Choose one with --target.")
        return self.slots[0]


def open_shelf(name: str | None, target: str | None, remote: str | None, workspace: Path) -> Shelf:
    from pteline.config import absolute_remote, load_config

    try:
        remote = remote and absolute_remote(remote, Path.cwd())
    except ValueError as error:
        raise InputError(f"--remote: {error}") from None
    margins = None
    if name and Path(name).suffix.lower() in (".yaml", ".yml"):
        config = load_config(Path(name))
        name, remote, margins = config.name, remote or config.publish.remote, config.publish
    remote = remote or str(Workspace(workspace).releases)
    objects = objects_at(remote)
    names = [name] if name else objects.names("")
    places = [(name, inner) for name in names if "/" not in name and name[0] != "." for inner in objects.names(name)]
    slots = [Slot(name, inner, ReleaseStore(f"{remote}/{name}/{inner}")) for name, inner in places]
    slots = [slot for slot in slots if slot.store.versions()]
    if name and not slots:
        advice = (
            suggestion(name, others) if (others := [n for n in objects.names("") if n[0] != "."]) else "It is empty."
        )
        raise InputError(f"{remote} has no release named '{name}'. {advice} For another store, pass --remote.")
    chosen = [slot for slot in slots if target in (None, slot.target)]
    if target and slots and not chosen:
        raise InputError(f"--target {target}: it has no release. {suggestion(target, (s.target for s in slots))}")
    return Shelf(remote, chosen, margins)


def which_release(channel: str | None, version: int | None, file: Path | None = None) -> int | str:
    if sum(given is not None for given in (channel, version, file)) > 1:
        raise InputError("Choose the release in one way: by a channel, by a version, or by a file.")
    return version or channel_name(channel or LATEST)


def version_or_channel(text: str) -> int | str:
    return int(match[1]) if (match := re.fullmatch(r"v?(\d{1,9})", text)) else channel_name(text)


def channel_name(text: str) -> str:
    if not _CHANNEL.fullmatch(name := text.lower()):
        raise InputError(
            f"'{text}' cannot name a channel. Use letters, digits, '.', '_' and '-', and not a bare version."
        )
    return name
