"""A checkpoint under an `s3://` address."""

from pathlib import Path

from pteline.errors import UnreachableError
from pteline.sources.snapshot import Snapshot, snapshot_from
from pteline.store.s3 import S3Objects


def look(address: str, with_weights: bool) -> Snapshot:
    named, marks = None, S3Objects(address).tags("")
    if not marks and address.count("/") > 2:
        parent, _, name = address.rpartition("/")
        if name in (beside := S3Objects(parent).tags("")):
            named, marks = name, beside
    return snapshot_from(marks, named, with_weights=with_weights)


def uploads_in_flight(address: str, snapshot: Snapshot) -> dict[str, str]:
    parts = _folder(address, snapshot).parts_in_flight("")
    return {name: str(count) for name, count in parts.items() if "/" not in name.partition(" ")[0]}


def download(out: Path, address: str, with_weights: bool, snapshot: Snapshot) -> None:
    for name in snapshot.files:
        with (out / name).open("wb") as file:
            _folder(address, snapshot).download(name, file.write)
    if look(address, with_weights).version != snapshot.version:
        raise UnreachableError(f"{address} changed during the download. Run again once it is fully written.")


def _folder(address: str, snapshot: Snapshot) -> S3Objects:
    return S3Objects(address.rpartition("/")[0] if snapshot.named else address)
