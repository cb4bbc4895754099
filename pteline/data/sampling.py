"""Taking an even sample of a file of any size, in flat memory."""

import io
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple, TypeVar

from pteline.checkpoint.medium import Medium
from pteline.data.rows import Columns, MediaSample, Sample, characters_in
from pteline.errors import InputError

T = TypeVar("T")

MOST_ROW_CHARACTERS = 8_000_000
STRETCHES = 64

_MOST_LOTS = 4_000_000
_LEAST_STRETCH = 32_000
_GOLDEN_RATIO = 0.6180339887498949  # its multiples fill 0 to 1 evenly, and follow no period that rows may have
_NOT_ASCII = bytes(range(0x80, 0x100))


@dataclass
class FileReading:
    """How one file is read."""

    name: str
    allowance: int  # characters to keep
    reach: int  # characters to look through
    columns: Columns = field(default_factory=dict)
    medium: Medium | None = None  # without one, a row's files are ignored
    skipped: dict[str, None] = field(default_factory=dict)
    is_excerpt: bool = False

    def skip(self, what: str) -> None:
        self.skipped[f"{self.name}: {what}"] = None

    def place(self, number: int, unit: str = "line", content: object = "") -> str:
        if self.is_excerpt:  # its lines have lost their numbers
            return f"{self.name}, the line that starts {str(content)[:60]!r}"
        return f"{self.name}, {unit} {number}"


class Lot(NamedTuple):
    """Rows that are kept or passed over together. They are parsed only if they are kept."""

    number: int  # of its line, or its first row
    content: Any
    length: int


def spread(items: list[T], count: int) -> list[T]:
    return items if count >= len(items) else [items[index * len(items) // count] for index in range(count)]


def spread_within(items: list[T], cost: Callable[[T], int], budget: int) -> list[T]:
    """Return as many as the budget allows, and at least one."""
    count = min(len(items), len(items) * budget // max(1, sum(map(cost, items))))
    while count > 1 and sum(map(cost, spread(items, count))) > budget:
        count -= 1
    return spread(items, max(1, count))


def batches(lengths: list[int], most: int) -> list[slice]:
    """Return runs of sequences that have up to `most` tokens once they are padded, or are a single one."""
    found = [slice(0, 1)] if lengths else []
    for stop in range(2, len(lengths) + 1):
        start = found[-1].start
        if (stop - start) * max(lengths[start:stop]) <= most:
            found[-1] = slice(start, stop)
        else:
            found.append(slice(stop - 1, stop))
    return found


def thinned(
    lots: Iterable[Lot], parse: Callable[[Lot], list[Sample | MediaSample]], reading: FileReading
) -> list[Sample | MediaSample]:
    """Return all samples if they fit the allowance, and otherwise an even share that does."""
    kept, share, held, seen = list[tuple[float, int, list[Sample | MediaSample]]](), 1.0, 0, 0
    for count, lot in enumerate(lots):
        if (rank := count * _GOLDEN_RATIO % 1) < share and (samples := parse(lot)):
            kept.append((rank, size := sum(map(characters_in, samples)), samples))
            held += size
        while held > reading.allowance and len(kept) > 1:
            share = max(0.8 * share, min(each[0] for each in kept) + 1e-12)
            kept = [each for each in kept if each[0] < share]
            held = sum(each[1] for each in kept)
        if (seen := seen + lot.length) > reading.reach or count >= _MOST_LOTS:
            reading.skip(f"all after its first {seen / 1e6:.0f} MB. Shuffle or split it for an even sample")
            break
    if share < 1:
        reading.skip(f"all but an even sample of {share:.2%}")
    return [sample for _, _, samples in kept for sample in samples]


def excerpt(file: IO[bytes], size: int, reading: FileReading, *, has_rows: bool) -> IO[bytes]:
    """Return stretches from all over a file that is too large to look through, as a small file of whole lines."""
    count, stretches = max(1, min(STRETCHES, reading.allowance // _LEAST_STRETCH)), []

    def rest_of_line() -> bytes:
        if len(rest := file.readline(MOST_ROW_CHARACTERS + 1)) > MOST_ROW_CHARACTERS:
            raise too_long(reading.name)
        return rest

    length = min(size, reading.allowance) // (2 * count)  # with room for the ends of lines
    for start in (number * size // count for number in range(count)):
        file.seek(start)
        if not has_rows:
            stretches.append(file.read(length).strip(_NOT_ASCII))  # so that no character is cut
        elif not start or len(rest_of_line()) < length:
            stretches.append(file.read(length) + rest_of_line())
    reading.is_excerpt = True
    reading.skip(f"all but {count} stretches from all over it")
    return io.BytesIO(b"".join(stretches))


def too_long(place: str) -> InputError:
    return InputError(f"{place}: a row is longer than the limit of {MOST_ROW_CHARACTERS:,} characters. Split it.")
