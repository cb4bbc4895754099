"""The samples in one file, whatever its format, encoding and compression."""

import io
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from pathlib import PurePath
from typing import IO, Any

from pteline.data.json_rows import PIECE_CHARACTERS, document_lots, path_of_rows, rows_of_line, rows_of_value
from pteline.data.rows import MediaSample, Sample, UnusableRowError, read_row
from pteline.data.sampling import MOST_ROW_CHARACTERS, STRETCHES, FileReading, Lot, excerpt, thinned, too_long
from pteline.data.tables import ARROW_MARKS, arrow_lots, csv_lots, is_a_header, rows_of_batch
from pteline.documents import check_not_a_pointer, decoded
from pteline.errors import InputError

COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
_JSON, _CSV, _ARROW = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv"), (".parquet", ".arrow", ".feather")
SUFFIXES = (".txt", ".md", *_JSON, *_CSV, *_ARROW, *COMPRESSED)

_HEAD_BYTES = 4_000_000
_OPENS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')

Samples = list[Sample | MediaSample]


def read_samples(file: IO[bytes], size: int, reading: FileReading) -> Samples:
    from xopen import xopen

    suffixes, mark = PurePath(reading.name.lower()).suffixes, file.read(64)
    file.seek(0)
    check_not_a_pointer(mark, reading.name)
    if mark.startswith(ARROW_MARKS) or set(suffixes[-1:]) & set(_ARROW):
        return _samples(arrow_lots(file, mark, reading), reading, rows_of_batch, "row")
    unpacked: Any = xopen(file, "rb", threads=0)
    text, head = _opened(unpacked, reading.name)
    # `a.jsonl.txt` and `train.gz` do not say what they hold.
    is_csv = bool(set(suffixes) & set(_CSV)) and suffixes[-1] not in _JSON
    is_json = not is_csv and bool(set(suffixes) & set(_JSON) or _OPENS_JSON.match(head))
    if is_json and (path := path_of_rows(head, reading)) is not None:
        pieces = _pieces(text.readline, PIECE_CHARACTERS, reading.name)
        return _samples(document_lots(pieces, path, reading), reading, rows_of_value)
    if is_csv or (not is_json and is_a_header(head.partition("\n")[0], reading)):
        return _samples(csv_lots(_lines(text, reading), reading), reading)
    if size > reading.reach and unpacked is file and not text.encoding.startswith(("utf_16", "utf_32")):
        text.detach()
        text, _ = _opened(excerpt(file, size, reading, has_rows=is_json), reading.name)
    if is_json:
        return _samples(_lots(_lines(text, reading)), reading, rows_of_line)
    blocks = _pieces(text.read, max(1024, reading.allowance // STRETCHES), reading.name)
    whole = "".join(map(str, thinned(_lots(blocks), lambda lot: [lot.content], reading))).lstrip("\ufeff").strip()
    return [whole] if whole else []


def _opened(file: IO[bytes], name: str) -> tuple[io.TextIOWrapper, str]:
    """Return the file as text, and its head."""
    head = next(_pieces(file.read, _HEAD_BYTES, name), b"")
    if len(head) == _HEAD_BYTES:  # it must not end inside a character
        head = head[: next((end for end in range(len(head), 0, -4) if head[end - 1] < 0x80), len(head) // 12 * 12)]
    text, encoding = decoded(head, name)
    file.seek(0)
    return io.TextIOWrapper(file, encoding), text


def _pieces(read: Callable[[int], Any], length: int, name: str) -> Iterator[Any]:
    try:
        while piece := read(length):
            yield piece
    except UnicodeDecodeError:
        raise InputError(f"{name} changes its encoding part of the way through. Save the file as UTF-8.") from None
    except Exception as error:  # each decompressor has its own
        raise InputError(f"{name} is cut short or damaged ({error}). Copy or download it again.") from None


def _lines(text: IO[str], reading: FileReading) -> Iterator[str]:
    for number, line in enumerate(_pieces(text.readline, MOST_ROW_CHARACTERS + 1, reading.name), 1):
        if len(line) > MOST_ROW_CHARACTERS:
            raise too_long(reading.place(number))
        yield line.lstrip("\ufeff")  # files that were joined keep their marks


def _lots(texts: Iterable[str]) -> Iterator[Lot]:
    return (Lot(number, text, len(text)) for number, text in zip(count(1), texts))


def _samples(
    lots: Iterable[Lot],
    reading: FileReading,
    rows_of: Callable[[Any], list[Any]] = lambda row: [row],
    unit: str = "line",
) -> Samples:
    def parse(lot: Lot) -> Samples:
        place, samples = reading.place(lot.number, unit, lot.content), Samples()
        try:
            for offset, row in enumerate(rows_of(lot.content)):
                place = reading.place(lot.number + offset, unit) if unit == "row" else place
                samples.append(read_row(row, place, reading.columns, reading.medium, reading.skip))
        except UnusableRowError as error:
            raise InputError(f"{place}: {error}") from None
        return [sample for sample in samples if sample]

    return thinned(lots, parse, reading)
