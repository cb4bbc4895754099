"""The samples that a run calibrates or validates on: the built-in corpus, or as much of the user's as it can use."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Literal

from pteline.checkpoint.medium import Medium
from pteline.checkpoint.source import expanded
from pteline.data.formats import COMPRESSED, read_samples
from pteline.data.locations import DataFile, files_at
from pteline.data.rows import Chat, Columns, MediaSample, Sample, characters_in
from pteline.data.sampling import FileReading, spread
from pteline.errors import InputError
from pteline.files import value_digest
from pteline.records import Record

Purpose = Literal["calibration", "validation"]

_MOST_CHARACTERS = 16_000_000  # of all entries together
_REACH = 32  # times its share of those, a file on this machine is looked through
_MOST_FILES = 500
_MOST_LARGE_FILES = 16


class TextSource(Record):
    origin: str
    samples: list[Sample]
    digest: str  # of the samples, so that the format, line ends and byte-order marks do not count
    is_built_in: bool = False

    @property
    def conversations(self) -> list[Chat]:
        """The built-in ones count as text, since that corpus is a yardstick that every release shares."""
        return [] if self.is_built_in else [sample for sample in self.samples if isinstance(sample, Chat)]

    @property
    def texts(self) -> list[Sample]:
        return self.samples if self.is_built_in else [sample for sample in self.samples if isinstance(sample, str)]


@dataclass(frozen=True)
class Data:
    text: TextSource  # the built-in corpus, unless some row has no file
    media: list[MediaSample]
    files: list[str]
    rows: int
    skipped: list[str]


def text_source(locations: Sequence[str], purpose: Purpose) -> TextSource:
    return read_data(locations, purpose).text


def read_data(
    locations: Sequence[str],
    purpose: Purpose,
    columns: Columns | None = None,
    medium: Medium | None = None,
    key: str = "data",
) -> Data:
    columns, is_built_in = columns if locations else None, not locations
    locations = locations or [str(Path(str(resources.files("pteline.data"))) / "corpus" / f"{purpose}.jsonl")]
    rows, names, skipped = list[Sample | MediaSample](), list[str](), list[str]()
    for location in locations:
        found, left_out = files_at(location, purpose)
        allowance, samples = _MOST_CHARACTERS // len(locations), {}
        files = _chosen(found, allowance)
        left_out += [f"{location}: all but {len(files)} of its {len(found)} files"] * (len(files) < len(found))
        # Small files first, since what they leave of their share goes to the larger ones.
        for number, file in enumerate(sorted(files, key=_likely_length)):
            share = allowance // (len(files) - number)
            reading = FileReading(
                file.name, share, share * (1 if "://" in file.name else _REACH), columns or {}, medium
            )
            with file.open() as opened:
                samples[file] = read_samples(opened, file.size, reading)
            allowance -= min(share, sum(map(characters_in, samples[file])))
            left_out += reading.skipped
        if not any(samples.values()):
            why = f" It skipped {left_out[0]}." if left_out else ""
            raise InputError(f"{location} holds no text.{why} Fill it, or remove it from {purpose}.{key}.")
        rows += [_located(row, file.name) for file in files for row in samples[file]]
        names, skipped = names + [file.name for file in files], skipped + left_out
    texts = [row for row in rows if not isinstance(row, MediaSample)]
    # Releases that cut conversations into windows have no such mark, and their scores do not compare.
    mark = [0] * (not is_built_in and any(isinstance(row, Chat) for row in texts))
    digest = value_digest([*map(_content, texts), *mark])
    text = TextSource(origin=", ".join(locations), samples=texts, digest=digest, is_built_in=is_built_in)
    media = [row for row in rows if isinstance(row, MediaSample)]
    return Data(text if texts else text_source([], purpose), media, names, len(rows), skipped)


def _chosen(files: list[DataFile], allowance: int) -> list[DataFile]:
    are_large = min(file.size for file in files) * _MOST_LARGE_FILES > allowance
    return spread(files, _MOST_LARGE_FILES if are_large else _MOST_FILES)


def _likely_length(file: DataFile) -> int:
    return file.size * (4 if file.name.lower().endswith((*COMPRESSED, ".parquet")) else 1)


def _content(sample: Sample) -> object:
    if not isinstance(sample, Chat):
        return sample
    return {"messages": sample.messages, "tools": sample.tools} if sample.tools else sample.messages


def _located(sample: Sample | MediaSample, origin: str) -> Sample | MediaSample:
    if not isinstance(sample, MediaSample):
        return sample
    if "://" in origin:
        raise InputError(f"{sample.place} names files, which pteline reads only from disk. Download the data set.")
    return sample.model_copy(update={"files": [str(Path(origin).parent / expanded(file)) for file in sample.files]})
