"""Sharing this machine's cores between the steps of one run."""

import contextlib
import os
import threading
from collections.abc import Iterator

import psutil


def available_cores() -> int:
    physical = psutil.cpu_count(logical=False) or 1
    return min(physical, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else physical


class Slots:
    """Steps that compute in torch take every slot, since its threads slow each other badly. Others take one."""

    def __init__(self, count: int) -> None:
        self._count = self._free = count
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def take(self, everything: bool) -> Iterator[None]:
        wanted = self._count if everything else 1
        with self._changed:
            self._changed.wait_for(lambda: self._free >= wanted)
            self._free -= wanted
        try:
            yield
        finally:
            with self._changed:
                self._free += wanted
                self._changed.notify_all()
