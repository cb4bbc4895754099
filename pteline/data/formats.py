"""The samples in one file. Of a large file, only about `allowance` bytes are read."""

import csv
import gzip
import json
import re
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import PurePath
from typing import IO, Any, cast

from pteline.data.rows import (
    ROW_FORMS,
    MediaSample,
    Sample,
    UnusableRowError,
    is_read,
    known_columns,
    media_sample_of,
    sample_of,
)
from pteline.data.text_stream import MOST_ROW_CHARACTERS, Stretch, stretches, too_long
from pteline.documents import check_not_a_pointer
from pteline.errors import InputError
from pteline.model.encoder_spec import Medium

SUFFIXES = (".txt", ".md", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".gz")

_MOST_ROW_GROUPS = 16
_BATCH_ROWS = 32
_TITLE_LINES = 10
_SEPARATOR = re.compile(r"[\s,]*")

Rows = Iterator[tuple[str, Any]]  # each with its place, for an error


def read_samples(
    file: IO[bytes], name: str, size: int, allowance: int, medium: Medium | None = None
) -> list[Sample | MediaSample]:
    """Without a `medium`, a row's files are ignored."""
    samples: list[Sample | MediaSample] = []
    try:
        for place, row in _rows(file, name, size, allowance, medium):
            try:
                samples.append((medium and media_sample_of(row, medium, place)) or sample_of(row))
            except UnusableRowError as error:
                raise InputError(f"{place}: {error}. {ROW_FORMS}") from None
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise InputError(f"{name} is cut short or damaged ({error}). Copy or download it again.") from None
    return [sample for sample in samples if sample]


def _rows(file: IO[bytes], name: str, size: int | None, allowance: int, medium: Medium | None) -> Rows:
    head, path = file.read(64), PurePath(name.lower())
    file.seek(0)
    check_not_a_pointer(head, name)
    if head.startswith(b"\x1f\x8b") and size is not None:
        file, size, path = cast(IO[bytes], gzip.GzipFile(fileobj=file)), None, PurePath(path.name.removesuffix(".gz"))
    if head.startswith(b"PAR1") or path.suffix in (".parquet", ".arrow"):
        yield from _table_rows(file, name, head, allowance, medium)
    elif path.suffix in (".csv", ".tsv"):
        for stretch in stretches(file, name, None, allowance):  # a line end in the middle may be inside a cell
            yield from _csv_rows(stretch)
    elif path.suffix not in (".json", ".jsonl", ".ndjson"):
        yield from ((name, stretch.read().strip()) for stretch in stretches(file, name, size, allowance))
    elif _has_a_row_a_line(file, name):
        yield from (row for stretch in stretches(file, name, size, allowance) for row in _line_rows(stretch))
    else:
        yield from (row for stretch in stretches(file, name, None, allowance) for row in _json_rows(stretch))


def _has_a_row_a_line(file: IO[bytes], name: str) -> bool:
    (start,) = [stretch.read().lstrip() for stretch in stretches(file, name, None, 65_536)]
    first, _, rest = start.partition("\n")
    if first.startswith("["):
        return first.rstrip().endswith("]") and bool(rest.strip())
    return first.rstrip().endswith("}") or (not rest and not name.lower().endswith((".json", ".json.gz")))


def _line_rows(stretch: Stretch) -> Rows:
    for line in filter(str.strip, stretch.lines()):
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise _not_json(stretch.place, error) from None
        yield from ((stretch.place, row) for row in _unwrapped(value))


def _json_rows(stretch: Stretch) -> Rows:
    """A list of rows, or rows one after another. The text may end in the middle of one, past the allowance."""
    text, decoder, line, counted = stretch.read(more=MOST_ROW_CHARACTERS), json.JSONDecoder(), 1, 0
    is_whole, is_list = len(text) < stretch.allowance + MOST_ROW_CHARACTERS, text.lstrip().startswith("[")
    position = text.index("[") + 1 if is_list else 0
    while (position := _SEPARATOR.match(text, position).end()) < min(len(text), stretch.allowance):  # type: ignore[union-attr]
        if is_list and text[position] == "]" and not text[position + 1 :].strip():
            return
        line, counted = line + text.count("\n", counted, position), position
        try:
            value, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            if not is_whole and getattr(error, "msg", "").startswith(("Unterminated", "Expecting")):
                raise too_long(f"{stretch.name}, line {line}") from None
            raise _not_json(f"{stretch.name}, line {getattr(error, 'lineno', line)}", error) from None
        yield from ((f"{stretch.name}, line {line}", row) for row in ([value] if is_list else _unwrapped(value)))
    if is_list and position >= len(text) and is_whole:
        raise InputError(f"{stretch.name} is cut short: its list never ends. Copy or download it again.")


def _unwrapped(value: Any) -> list[Any]:
    """Some files hold their rows under one key, such as `data`."""
    if isinstance(value, dict) and not known_columns(value):
        lists = [inner for inner in value.values() if isinstance(inner, list) and inner and isinstance(inner[0], dict)]
        return lists[0] if len(lists) == 1 else [value]
    return [value]


def _not_json(place: str, error: Exception) -> InputError:
    return InputError(f"{place}: not valid JSON ({getattr(error, 'msg', 'nested too deeply')}). Fix that row.")


def _csv_rows(stretch: Stretch) -> Rows:
    csv.field_size_limit(MOST_ROW_CHARACTERS)
    allowance, stretch.allowance = stretch.allowance, stretch.allowance + MOST_ROW_CHARACTERS
    lines = stretch.lines()
    opening = list(islice(filter(str.strip, lines), 1))
    while opening and not (header := _header_in(opening[-1])):
        if len(opening) > _TITLE_LINES or not (following := list(islice(lines, 1))):
            raise InputError(f"{stretch.name} has no header row with a known column. {ROW_FORMS}")
        opening += following
    if not opening or not header:
        return
    (columns, delimiter), is_tsv = header, stretch.name.lower().endswith(".tsv")
    reader = csv.reader(lines, delimiter=delimiter, strict=not is_tsv, skipinitialspace=True)
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(columns) :]) and len(columns) > 1:
                raise csv.Error("it has more cells than the header")
            # With one column, people leave commas unquoted.
            row = dict(
                zip(columns, [f"{delimiter} ".join(filter(None, cells))] if len(columns) == 1 else cells, strict=False)
            )
            yield stretch.place, row if cells and known_columns(row) else {}
            if (allowance := allowance - sum(map(len, cells)) - len(cells) - 1) < 0 or stretch.allowance < 0:
                return
    except csv.Error as error:
        raise InputError(f"{stretch.place}: not a valid row ({error}). Put double quotes around each text.") from None


def _header_in(line: str) -> tuple[list[str], str] | None:
    for delimiter in ",;\t|":
        if known_columns(columns := next(csv.reader([line[:65_536]], delimiter=delimiter, skipinitialspace=True))):
            return columns, delimiter
    return None


def _table_rows(file: IO[bytes], name: str, head: bytes, allowance: int, medium: Medium | None) -> Rows:
    import pyarrow

    wanted = partial(is_read, medium=medium)
    try:
        schema, runs = _parquet(file, wanted) if head.startswith(b"PAR1") else _arrow(file, head, wanted)
        if not known_columns(schema.names):
            raise InputError(f"{name}: no usable text among the columns {', '.join(schema.names)}. {ROW_FORMS}")
        for number, batches in enumerate(runs):
            share = allowance // (len(runs) - number)
            for row in (row for batch in batches for row in batch.to_pylist()):
                if (length := len(str(row))) > MOST_ROW_CHARACTERS:
                    raise too_long(name)
                yield name, row
                allowance -= length
                if (share := share - length) < 0:
                    break
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{name} is cut short or damaged ({error}). Copy or download it again.") from None


def _parquet(file: IO[bytes], wanted: Callable[[str], bool]) -> tuple[Any, list[Any]]:
    """The schema, and runs of batches from all over the file."""
    from pyarrow.parquet import ParquetFile

    table = ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    columns, groups = list(filter(wanted, table.schema_arrow.names)), range(table.num_row_groups)
    is_small = sum(table.metadata.row_group(group).total_byte_size for group in groups) < MOST_ROW_CHARACTERS
    runs = [list(groups)] if is_small else [[group] for group in groups[:: -(-len(groups) // _MOST_ROW_GROUPS)]]
    return table.schema_arrow, [table.iter_batches(_BATCH_ROWS, run, columns, use_threads=False) for run in runs]


def _arrow(file: IO[bytes], head: bytes, wanted: Callable[[str], bool]) -> tuple[Any, list[Any]]:
    from pyarrow import ipc

    file.seek(8 if head.startswith(b"ARROW1") else 0)  # the file format wraps the stream format
    stream = ipc.open_stream(file)
    return stream.schema, [(batch.select(list(filter(wanted, batch.schema.names))) for batch in stream)]
