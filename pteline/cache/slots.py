"""Sharing this machine's cores and memory between the steps of one run."""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil


def available_cores() -> int:
    physical = psutil.cpu_count(logical=False) or 1
    return min(physical, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else physical


def machine_memory() -> int:
    """Return the bytes of memory and swap, or a container's limit if that is lower."""
    total = psutil.virtual_memory().total + psutil.swap_memory().total
    with contextlib.suppress(OSError, ValueError):
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


class Slots:
    """Steps that compute in torch take every core, since its threads slow each other badly. Others take one.

    A step that would fit the memory only alone, or not at all, runs alone.
    """

    def __init__(self, cores: int, memory_bytes: int | None = None) -> None:
        self._count = self._cores = cores
        self._memory = psutil.virtual_memory().available if memory_bytes is None else memory_bytes
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def take(self, everything: bool, memory_bytes: int) -> Iterator[None]:
        cores = self._count if everything else 1
        with self._changed:
            self._changed.wait_for(
                lambda: self._cores == self._count or (self._cores >= cores and self._memory >= memory_bytes)
            )
            self._cores, self._memory = self._cores - cores, self._memory - memory_bytes
        try:
            yield
        finally:
            with self._changed:
                self._cores, self._memory = self._cores + cores, self._memory + memory_bytes
                self._changed.notify_all()
