"""From NAME, --target, --remote, --channel and --version to release stores and releases."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pteline.addresses import PathLike
from pteline.errors import InputError, suggestion
from pteline.files import file_digest
from pteline.store.entries import LATEST, STABLE, Entry, channel_name
from pteline.store.releases import ReleaseStore, objects_at
from pteline.store.workspace import Workspace, root_or_default

if TYPE_CHECKING:
    from pteline.config import Config


@dataclass(frozen=True)
class Slot:
    name: str
    target: str
    store: ReleaseStore

    def predecessor(self, entry: Entry) -> int:
        stable = self.store.channel(STABLE)
        if stable and stable.version != entry.version:
            return stable.version
        earlier = (self.store.entry(version) for version in reversed(self.store.versions()) if version < entry.version)
        if found := next((other for other in earlier if other and other.finished), None):
            return found.version
        raise InputError(
            f"{self.name}, {self.target} has nothing before version {entry.version}. Name the two versions to compare."
        )


@dataclass(frozen=True)
class Shelf:
    remote: str
    slots: list[Slot]
    config: "Config | None"

    def only(self) -> Slot:
        if len(self.slots) > 1:
            targets = ", ".join(slot.target for slot in self.slots)
            raise InputError(f"{self.slots[0].name} has several targets: {targets}. Choose one with --target.")
        return self.slots[0]

    def having(self, file: Path) -> tuple[Slot, Entry]:
        if not file.is_file():
            raise InputError(f"--file: {file} is not a file. Give one from a bundle, such as its model.pte.")
        digest = file_digest(file)
        for slot in self.slots:
            for entry in filter(None, map(slot.store.entry, slot.store.versions())):
                if any(facts.sha256 == digest for facts in entry.files.values()):
                    return slot, entry
        raise InputError(f"{file} is in no release of {self.slots[0].name} in {self.remote}. Check NAME and --remote.")


def open_shelf(given: PathLike | None, target: str | None, store: PathLike | None, workspace: PathLike | None) -> Shelf:
    from pteline.config import absolute_remote, load_config

    try:
        remote = absolute_remote(os.fspath(store), Path.cwd()) if store else None
    except ValueError as error:
        raise InputError(f"--remote: {error}") from None
    name, config = None if given is None else os.fspath(given), None
    if name == "":
        raise InputError("NAME is empty. Give a release's name, or its config.")
    if name and Path(name).suffix.lower() in (".yaml", ".yml"):
        config = load_config(Path(name))
        name, remote = config.name, remote or config.publish.remote
    remote = remote or str(Workspace(root_or_default(workspace)).releases)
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
    return Shelf(remote, chosen, config)


def which_release(channel: str | None, version: int | None, file: PathLike | None = None) -> int | str:
    if sum(given is not None for given in (channel, version, file)) > 1:
        raise InputError("Choose the release in one way: by a channel, by a version, or by a file.")
    return version or checked_channel(channel or LATEST)


def version_or_channel(text: str) -> int | str:
    return int(match[1]) if (match := re.fullmatch(r"v?(\d{1,9})", text)) else checked_channel(text)


def checked_channel(text: str) -> str:
    try:
        return channel_name(text)
    except ValueError as error:
        raise InputError(str(error)) from None
