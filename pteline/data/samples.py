"""The samples that a run calibrates or validates on: the built-in corpus, or as much of the user's as it can use."""

from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Literal, TypeVar

from pteline.data.formats import read_samples
from pteline.data.locations import files_at
from pteline.data.rows import Sample
from pteline.errors import InputError
from pteline.files import value_digest
from pteline.records import Record

T = TypeVar("T")

_MOST_BYTES = 16_000_000  # of all entries together
_MOST_FILES = 500
_MOST_LARGE_FILES = 16


class TextSource(Record):
    origin: str
    samples: list[Sample]
    digest: str  # of the samples, so that the format, line ends and byte-order marks do not count


def text_source(locations: Sequence[str], purpose: Literal["calibration", "validation"]) -> TextSource:
    locations = locations or [str(Path(str(resources.files("pteline.data"))) / "corpus" / f"{purpose}.jsonl")]
    samples = [sample for place in locations for sample in _sampled(place, purpose, _MOST_BYTES // len(locations))]
    return TextSource(origin=", ".join(locations), samples=samples, digest=value_digest(samples))


def spread(items: list[T], count: int) -> list[T]:
    return items if count >= len(items) else [items[index * len(items) // count] for index in range(count)]


def _sampled(location: str, purpose: str, allowance: int) -> list[Sample]:
    files = spread(files_at(location, purpose), _MOST_FILES)
    if min(file.size for file in files) * _MOST_LARGE_FILES > allowance:
        files = spread(files, _MOST_LARGE_FILES)
    # Small files first, since what they leave of their share goes to the larger ones.
    shares = {}
    for number, file in enumerate(sorted(files, key=lambda file: file.size)):
        shares[file.name] = allowance // (len(files) - number)
        is_packed = file.name.lower().endswith((".gz", ".parquet"))
        allowance -= shares[file.name] if is_packed else min(file.size, shares[file.name])
    samples = []
    for file in files:
        with file.open() as opened:
            samples += read_samples(opened, file.name, file.size, shares[file.name])
    if not samples:
        raise InputError(f"{location} holds no text. Fill it, or remove it from {purpose}.data.")
    return samples
