"""The samples that a run calibrates or validates on: the built-in corpus, or as much of the user's as it can use."""

from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Literal, TypeVar

from pteline.checkpoint.source import expanded
from pteline.data.formats import read_samples
from pteline.data.locations import files_at
from pteline.data.rows import MediaSample, Sample
from pteline.errors import InputError
from pteline.files import value_digest
from pteline.model.encoder_spec import Medium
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
    return read_data(locations, purpose, None)[0]


def read_data(
    locations: Sequence[str], purpose: Literal["calibration", "validation"], medium: Medium | None
) -> tuple[TextSource, list[MediaSample]]:
    """The text is the built-in corpus unless some row has no file."""
    locations = locations or [str(Path(str(resources.files("pteline.data"))) / "corpus" / f"{purpose}.jsonl")]
    rows = [row for place in locations for row in _sampled(place, purpose, _MOST_BYTES // len(locations), medium)]
    samples = [row for row in rows if not isinstance(row, MediaSample)]
    text = TextSource(origin=", ".join(locations), samples=samples, digest=value_digest(samples))
    return text if samples else text_source([], purpose), [row for row in rows if isinstance(row, MediaSample)]


def spread(items: list[T], count: int) -> list[T]:
    return items if count >= len(items) else [items[index * len(items) // count] for index in range(count)]


def _sampled(location: str, purpose: str, allowance: int, medium: Medium | None) -> list[Sample | MediaSample]:
    files = spread(files_at(location, purpose), _MOST_FILES)
    if min(file.size for file in files) * _MOST_LARGE_FILES > allowance:
        files = spread(files, _MOST_LARGE_FILES)
    # Small files first, since what they leave of their share goes to the larger ones.
    shares = {}
    for number, file in enumerate(sorted(files, key=lambda file: file.size)):
        shares[file.name] = allowance // (len(files) - number)
        is_packed = file.name.lower().endswith((".gz", ".parquet"))
        allowance -= shares[file.name] if is_packed else min(file.size, shares[file.name])
    samples: list[Sample | MediaSample] = []
    for file in files:
        with file.open() as opened:
            rows = read_samples(opened, file.name, file.size, shares[file.name], medium)
        samples += [_located(row, file.name) if isinstance(row, MediaSample) else row for row in rows]
    if not samples:
        raise InputError(f"{location} holds no text. Fill it, or remove it from {purpose}.data.")
    return samples


def _located(sample: MediaSample, origin: str) -> MediaSample:
    if "://" in origin:
        raise InputError(f"{sample.place} names files, which pteline reads only from disk. Download the data set.")
    return sample.model_copy(update={"files": [str(Path(origin).parent / expanded(file)) for file in sample.files]})
