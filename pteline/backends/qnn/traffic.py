"""The compiler's own count of the bytes that a call moves between the NPU and main memory. It only prints them."""

import contextlib
import ctypes
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence

from pteline.records import Record, Stored

TRAFFIC_FILE = "traffic.json"

_SUMMARY = re.compile(rb"spill_bytes=(\d+)\s+fill_bytes=(\d+)\s+write_total_bytes=(\d+)\s+read_total_bytes=(\d+)")


class Traffic(Record):
    spill_bytes: int  # what did not fit the NPU's own memory, and went out
    fill_bytes: int  # and came back
    written_bytes: int  # these two include the others
    read_bytes: int


class FileTraffic(Stored):
    """For one call of each method, over all shards."""

    methods: dict[str, Traffic]

    @classmethod
    def of(cls, shards: Sequence[Mapping[str, Traffic]]) -> "FileTraffic":
        def total(method: str) -> Traffic:
            return Traffic(**{key: sum(getattr(s[method], key) for s in shards) for key in Traffic.model_fields})

        return cls(methods={method: total(method) for method in shards[0] if all(method in s for s in shards)})

    def notes(self) -> list[str]:
        return [
            f"By the compiler's count, a call of {method} reads {t.read_bytes / 1e6:.1f} MB from main memory and "
            f"writes {t.written_bytes / 1e6:.1f} MB, of which {t.fill_bytes / 1e6:.1f} and {t.spill_bytes / 1e6:.1f} "
            "MB are spilled. That is no measure of time."
            for method, t in self.methods.items()
        ]


@contextlib.contextmanager
def counting(graphs: Sequence[str]) -> Iterator[dict[str, Traffic]]:
    """Filled once the block has compiled these graphs, in this order. It stays empty if the compiler does not say."""
    traffic, standard = dict[str, Traffic](), os.dup(1)
    with tempfile.TemporaryFile() as file:
        os.dup2(file.fileno(), 1)
        try:
            yield traffic
        finally:
            ctypes.CDLL(None).fflush(None)
            os.dup2(standard, 1)
            os.close(standard)
            file.seek(0)
            printed = file.read()
            sys.stderr.write(re.sub(r"[^\n]*\r", "", printed.decode(errors="replace")))  # without its progress bars
    traffic |= traffic_in(printed, graphs)


def traffic_in(printed: bytes, graphs: Sequence[str]) -> dict[str, Traffic]:
    found = [
        Traffic(**dict(zip(Traffic.model_fields, map(int, row), strict=True))) for row in _SUMMARY.findall(printed)
    ]
    return dict(zip(graphs, found, strict=True)) if len(found) == len(graphs) else {}
