"""Reading the releases of one target, in a folder or on S3."""

import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from pteline.addresses import is_s3
from pteline.errors import InputError, suggestion
from pteline.records import NewerFormatError, Stored
from pteline.store.bundle import DESCRIPTIONS, MANIFEST_FILE, Bundle, Manifest, open_bundle
from pteline.store.entries import LATEST, Channel, Entry, FileFacts, Release, channel_key, entry_key
from pteline.store.folder import FolderObjects
from pteline.store.objects import Found, Objects, Sink
from pteline.store.s3 import S3Objects

_RELEASE_FOLDER = re.compile(r"(\d{4,})-([0-9a-f]{12})")
_ENTRY_FILE = re.compile(r"(\d{4,})\.json")
_Stored = TypeVar("_Stored", bound=Stored)


def objects_at(location: str) -> Objects:
    return S3Objects(location) if is_s3(location) else FolderObjects(Path(location))


class ReleaseStore:
    def __init__(self, location: str | Path) -> None:
        self.location = str(location)
        self.folder = None if is_s3(self.location) else Path(location)
        self.objects = objects_at(self.location)

    def channel_names(self) -> list[str]:
        return [name.removesuffix(".json") for name in self.objects.names("channels") if name.endswith(".json")]

    def channel(self, name: str) -> Channel | None:
        """None also if it is damaged."""
        return self.parsed(Channel, self.objects.read(channel_key(name)))

    def channels(self) -> dict[str, Channel]:
        return {name: channel for name in self.channel_names() if (channel := self.channel(name))}

    def versions(self) -> dict[int, str]:
        """Every number that has left a trace, with the start of its identity if that is known."""
        # Entries are listed last, so one that is missed has a higher number than all that are seen.
        known = {channel.version: channel.identity[:12] for channel in self.channels().values()}
        folders = self._folders()
        for match in filter(None, map(_ENTRY_FILE.fullmatch, self.objects.names("versions"))):
            if (version := int(match[1])) not in folders:
                entry = self.written_entry(version)[0]
                known[version] = entry.identity[:12] if entry else known.get(version, "")
        return dict(sorted((known | folders).items()))

    def written_entry(self, version: int) -> tuple[Entry | None, Found | None]:
        """The entry if it is whole, and the object in any case."""
        found = self.objects.read(entry_key(version))
        entry = self.parsed(Entry, found)
        return entry if entry and entry.version == version and entry.seal == entry.sealed().seal else None, found

    def entry(self, version: int) -> Entry | None:
        return self.written_entry(version)[0] or self._entry_from_files(version)

    def find(self, which: int | str) -> Entry:
        """A finished release, by its version or by a channel."""
        channel = self.required_channel(which) if isinstance(which, str) else None
        entry = self.entry(version := channel.version if channel else int(which))
        if entry and entry.finished and (not channel or channel.identity == entry.identity):
            return entry
        if version not in self.versions():
            raise self.no_such_version(version)
        raise InputError(f"Version {version} in {self.location} is unfinished or damaged. Run its config again.")

    def no_such_version(self, version: int) -> InputError:
        return InputError(f"{self.location} has no version {version}. `pteline releases list` shows what it has.")

    def measure(self, key: str, sink: Sink = len) -> FileFacts | None:
        """Read every byte of an object."""
        digest, sizes = hashlib.sha256(), []

        def take(chunk: bytes) -> None:
            digest.update(chunk)
            sizes.append(len(chunk))
            sink(chunk)

        return FileFacts(size=sum(sizes), sha256=digest.hexdigest()) if self.objects.download(key, take) else None

    def tags(self, release: Release) -> dict[str, str]:
        """Changes when any object of the release does. On S3 it costs no download of the model."""
        entry = self.objects.read(entry_key(release.version))
        return self.objects.tags(release.folder_name) | {entry_key(release.version): entry.tag if entry else ""}

    def parsed(self, kind: type[_Stored], found: Found | None) -> _Stored | None:
        try:
            return kind.parse(found.content) if found else None
        except NewerFormatError as error:  # it must not be taken for damage, and repaired
            raise InputError(f"Cannot read {self.location}: {error}.") from None
        except ValueError:
            return None

    def required_channel(self, name: str) -> Channel:
        if channel := self.channel(name):
            return channel
        if name in (names := self.channel_names()):
            raise InputError(f"The channel '{name}' in {self.location} is damaged. Promote a version to it again.")
        advice = suggestion(name, names) if names else "Publish a release first."
        raise InputError(f"{self.location} has no channel '{name}'. {advice}")

    def _folders(self) -> dict[int, str]:
        return {int(m[1]): m[2] for m in map(_RELEASE_FOLDER.fullmatch, self.objects.names("")) if m}

    def _entry_from_files(self, version: int) -> Entry | None:
        """A lost entry, made again from a bundle that is whole."""
        folder = f"{version:04}-{self._folders().get(version)}"
        found = self.objects.read(f"{folder}/{MANIFEST_FILE}")
        manifest = self.parsed(Manifest, found)
        if not found or not manifest or manifest.files.keys() - set(self.objects.names(folder)):
            return None
        files, descriptions = {MANIFEST_FILE: FileFacts.of(found.content)}, {MANIFEST_FILE: found.content.decode()}
        for name, digest in manifest.files.items():
            chunks: list[bytes] = []
            sink: Callable[[bytes], object] = chunks.append if name in DESCRIPTIONS else len
            if not (facts := self.measure(f"{folder}/{name}", sink)) or facts.sha256 != digest:
                return None
            files[name] = facts
            descriptions |= {name: b"".join(chunks).decode(DESCRIPTIONS[name])} if name in DESCRIPTIONS else {}
        entry = Entry(
            version=version, identity=manifest.identity, files=files, descriptions=descriptions, finished=True
        )
        return entry.sealed() if entry.folder_name == folder else None


def find_bundle(path: Path) -> Bundle:
    """Open a bundle, given its folder, a file in it, or a target's folder in a release store (its latest)."""
    if str(path).lower().startswith("s3:"):
        raise InputError("A bundle on S3 must be on this machine first. Get it with `pteline releases pull`.")
    path = path.expanduser().absolute()
    if not path.exists():
        raise InputError(f"{path} does not exist. Give the bundle's folder, which `pteline run` prints.")
    latest = (store := ReleaseStore(path)).channel(LATEST)
    if not latest and (others := store.channels()):
        folders = ", ".join(f"{path / channel.folder_name} is {name}" for name, channel in others.items())
        raise InputError(f"{path} has no `latest`. Give a release's own folder: {folders}.")
    return open_bundle(path / latest.folder_name if latest else path if path.is_dir() else path.parent)
