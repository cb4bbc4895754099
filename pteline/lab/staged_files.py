"""How an order's files reach a lab: through the store, by digest."""

import contextlib
import os
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path

from filelock import FileLock

from pteline.device.orders import File, Order
from pteline.errors import LabError, PtelineError
from pteline.files import has_digest
from pteline.store.releases import objects_at

_DAY_SECONDS = 86400


@contextlib.contextmanager
def staged_files(remote: str, files: Mapping[str, Path]) -> Iterator[str]:
    """A place in the store that has these files, by digest, until the block ends. They are not a release yet."""
    objects, folder = objects_at(f"{remote}/.labs"), uuid.uuid4().hex
    try:
        for digest, path in files.items():
            objects.upload(f"{folder}/{digest}", path)
        yield f"{remote}/.labs/{folder}"
    finally:
        with contextlib.suppress(PtelineError, OSError):
            for digest in files:
                objects.delete(f"{folder}/{digest}")


def collect(order: Order, cache: Path, most_bytes: float) -> dict[str, Path]:
    """The order's files on this machine, by digest. Only those that the cache lacks are downloaded."""
    wanted = {order.tokenizer, *order.models.values()}
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / ".lock"):
        for file in wanted:
            if not has_digest(cache / file.digest, file.digest):
                _download(order.store, file, cache)
            os.utime(cache / file.digest)
        _trim(cache, most_bytes)
    return {file.digest: cache / file.digest for file in wanted}


def _download(store: str, file: File, cache: Path) -> None:
    partial = cache / ".partial"
    with partial.open("wb") as sink:
        is_there = objects_at(store).download(file.digest, sink.write)
    if not is_there:
        raise LabError(f"it cannot find the files in {store}. Set publish.remote to a store that the lab can read")
    if not has_digest(partial, file.digest):
        raise LabError(f"a file in {store} does not match its digest")
    partial.replace(cache / file.digest)


def _trim(cache: Path, most_bytes: float) -> None:
    """What was used within a day of the newest file may belong to a run on another device, and stays."""
    files = sorted(((path.stat(), path) for path in cache.glob("[0-9a-f]*")), key=lambda pair: -pair[0].st_mtime)
    total = 0
    for stat, path in files:
        total += stat.st_size
        if total > most_bytes and files[0][0].st_mtime - stat.st_mtime > _DAY_SECONDS:
            path.unlink()
