"""Adding a release. Every step can be repeated, so whoever publishes the same content next finishes or repairs it."""

from pathlib import Path

from pteline.errors import PtelineError
from pteline.files import file_digest
from pteline.store.bundle import DESCRIPTIONS, MANIFEST_FILE, identity_of
from pteline.store.channels import advanced, attempts, move
from pteline.store.entries import LATEST, Channel, Entry, FileFacts, Release, entry_key
from pteline.store.releases import ReleaseStore

_UPLOADS = 3

RECEIPT_FILE = "release.json"


class Receipt(Release):
    channel: str = LATEST
    is_latest: bool = True  # whether that channel points to it
    repaired_under: int | None = None  # the newer version that the channel stayed at
    tags: dict[str, str] = {}


def publish_bundle(store: ReleaseStore, staged: Path, channel: str = LATEST, note: str | None = None) -> Receipt:
    """Content that is already there keeps its number and its bytes, and `staged` is made equal to those."""
    before = store.channel(channel)
    entry, was_lost = _claim(store, staged)
    for name in DESCRIPTIONS:
        (staged / name).unlink(missing_ok=True)
    for name, text in entry.descriptions.items():
        (staged / name).write_bytes(text.encode(DESCRIPTIONS[name]))
    names = sorted(entry.files, key=lambda name: name == MANIFEST_FILE)
    uploads = sum(_ensure_uploaded(store, entry, staged / name) for name in names)
    is_repair = was_lost or bool(entry.finished and uploads)
    _mark_finished(store, entry)

    def choose(current: Channel | None) -> Channel:
        was_overtaken = current and (is_repair or current != before) and current.version > entry.version
        if current and (was_overtaken or entry.version in current.rolled_back):
            return current
        return advanced(current, entry, "publish", note)

    latest = move(store, channel, choose)
    return Receipt(
        version=entry.version,
        identity=entry.identity,
        channel=channel,
        is_latest=latest.version == entry.version,
        repaired_under=latest.version if is_repair else None,
        tags=store.tags(entry),
    )


def still_stands(store: ReleaseStore, receipt: Receipt) -> bool:
    """Whether publishing the same content again would change nothing."""
    if not (latest := store.channel(receipt.channel)) or store.tags(receipt) != receipt.tags:
        return False
    if receipt.is_latest:
        return (latest.version, latest.identity) == (receipt.version, receipt.identity)
    return receipt.version in latest.rolled_back or receipt.repaired_under == latest.version


def _claim(store: ReleaseStore, staged: Path) -> tuple[Entry, bool]:
    """Return the entry, and whether it had been lost."""
    files = {path.name: FileFacts(size=path.stat().st_size, sha256=file_digest(path)) for path in staged.iterdir()}
    descriptions = {
        name: (staged / name).read_bytes().decode(DESCRIPTIONS[name]) for name in DESCRIPTIONS if name in files
    }
    identity = identity_of({name: facts.sha256 for name, facts in files.items()})
    for _ in attempts(store):
        versions = store.versions()
        own = [version for version, start in versions.items() if start == identity[:12]]
        version = own[0] if own else max(versions, default=0) + 1
        entry, found = store.written_entry(version)
        if entry and entry.identity == identity:
            return entry, False
        if not entry:
            fresh = Entry(version=version, identity=identity, files=files, descriptions=descriptions).sealed()
            entry = (store.entry(version) if own else None) or fresh
            if store.objects.write(entry_key(version), entry.to_json().encode(), found):
                return entry, bool(own)
    raise AssertionError("attempts() raises when it runs out")


def _ensure_uploaded(store: ReleaseStore, entry: Entry, path: Path) -> int:
    key, uploads = entry.key_of(path.name), 0
    while store.measure(key) != entry.files[path.name]:
        if (uploads := uploads + 1) > _UPLOADS:
            raise PtelineError(
                f"{store.location}/{key} does not read back as it was written, so no channel was moved. "
                "Check that storage, and run again."
            )
        store.objects.upload(key, path)
    return uploads


def _mark_finished(store: ReleaseStore, entry: Entry) -> None:
    finished = entry.model_copy(update={"finished": True}).sealed()
    for _ in attempts(store):
        written, found = store.written_entry(entry.version)
        if written and written.identity != entry.identity:
            raise PtelineError(f"{store.location} gave version {entry.version} to two publishers. Run again.")
        if (written and written.finished) or store.objects.write(
            entry_key(entry.version), finished.to_json().encode(), found
        ):
            return
