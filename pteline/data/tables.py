"""Rows from tables: CSV and TSV, Parquet and Arrow."""

import csv
import mmap
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO, Any

from pteline.data.rows import advice_for, is_read, is_usable
from pteline.data.sampling import MOST_ROW_CHARACTERS, STRETCHES, FileReading, Lot, spread, too_long
from pteline.documents import FENCE
from pteline.errors import InputError

ARROW_MARKS = (b"PAR1", b"ARROW1")

_DELIMITERS = ",;\t|"
_LINES_BEFORE_HEADER = 30
_NEEDLESS_QUOTES = re.compile(r'(^|\t)"[^"\t\n,]+"(\t|$)')
_MOST_ROW_GROUPS = 16
_MOST_BATCH_ROWS = 1024


def is_a_header(line: str, reading: FileReading) -> bool:
    """Whether a file's first line shows it to be a table, whatever its name."""
    names = _header_in(line, reading)[0]
    return len(names) > 1 and all(is_read(name, reading.columns) for name in names)


def csv_lots(lines: Iterator[str], reading: FileReading) -> Iterator[Lot]:
    csv.field_size_limit(MOST_ROW_CHARACTERS)
    titles, number = list[str](), 0
    for number, header in enumerate(islice(lines, _LINES_BEFORE_HEADER), 1):  # noqa: B007 - rows count on from it
        names, delimiter = _header_in(header, reading)
        if names:
            break
        titles += [header.strip()] * (not _is_blank(header) and not header.startswith("sep="))
    else:
        if titles:
            raise InputError(f"{reading.name} has no header row with a known column. {advice_for(_names(titles[0]))}")
        return
    if titles:
        reading.skip(f"the lines above its header, from {titles[0][:60]!r}")
    # Commas and quotes are text in one column and in a TSV file, unless they make a well-formed quoted cell.
    is_single, is_padded = delimiter not in header, f"{delimiter} " in header
    is_typed, waiting = is_single or delimiter == "\t", list[str]()
    while True:
        taken: list[str] = []
        source = (taken.append(line) or line for line in chain(_popped(waiting), lines))  # type: ignore[func-returns-value]
        try:
            cells = next(csv.reader(source, delimiter=delimiter, strict=True, skipinitialspace=is_padded), None)
            if cells is None:
                return
            if any(cell.strip() for cell in cells[len(names) :]) or (is_single and len(cells) > 1):
                raise csv.Error("it has more cells than the header")
            if delimiter == "\t" and '"' not in header and _NEEDLESS_QUOTES.search(taken[0]) and not taken[1:]:
                raise csv.Error
        except csv.Error as error:
            cells = [taken[0].rstrip("\n")] if is_single else taken[0].rstrip("\n").split(delimiter)
            if not is_typed or any(cell.strip() for cell in cells[len(names) :]):
                place = reading.place(number + 1)
                raise InputError(f"{place}: not a valid row ({error}). Put double quotes around each text.") from None
            waiting += reversed(taken[1:])
            del taken[1:]
        is_row = taken[0] != header and not _is_blank(taken[0])  # joined files repeat their header
        row = dict.fromkeys(names, "") | dict(zip(names, cells, strict=False)) if is_row else {}
        yield Lot(number + 1, row, sum(map(len, taken)))
        number += len(taken)


def _is_blank(line: str) -> bool:
    return not line.strip(f"{_DELIMITERS} \n") or bool(FENCE.match(line))


def _popped(stack: list[str]) -> Iterator[str]:
    while stack:
        yield stack.pop()


def _header_in(line: str, reading: FileReading) -> tuple[list[str], str]:
    found = ((_names(line, delimiter), delimiter) for delimiter in _DELIMITERS)
    return next(((names, each) for names, each in found if is_usable(names, reading.columns)), ([], ""))


def _names(line: str, delimiter: str = "") -> list[str]:
    line, delimiter = line[:65_536].rstrip(f"{_DELIMITERS} \n"), delimiter or max(_DELIMITERS, key=line.count)
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def arrow_lots(file: IO[bytes], mark: bytes, reading: FileReading) -> Iterator[Lot]:
    import pyarrow

    try:
        yield from _parquet(file, reading) if mark.startswith(b"PAR1") else _arrow(file, mark, reading)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{reading.name} is cut short or damaged ({error}). Copy or download it again.") from None


def rows_of_batch(batch: Any) -> list[Any]:
    return list(map(_without_nulls, batch.to_pylist()))


def _without_nulls(value: Any, depth: int = 0) -> Any:
    """A table gives each turn and each tool the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner, depth + 1) for key, inner in value.items() if inner is not None or not depth}
    return [_without_nulls(inner, depth) for inner in value] if isinstance(value, list) else value


def _parquet(file: IO[bytes], reading: FileReading) -> Iterator[Lot]:
    from pyarrow.parquet import ParquetFile

    table = ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    columns, groups = _wanted(table.schema_arrow, reading), range(table.num_row_groups)
    sizes, rows = (
        [getattr(table.metadata.row_group(n), key) for n in groups] for key in ("total_byte_size", "num_rows")
    )
    is_small, step = sum(sizes) <= reading.reach, _rows_at_once(sum(rows), sum(sizes), reading)
    chosen = list(groups) if is_small else spread(list(groups), _MOST_ROW_GROUPS)
    if not is_small:
        reading.skip(f"all but the start of {len(chosen)} row groups from all over it")
    for group in chosen:
        number, room = 1 + sum(rows[:group]), reading.reach / len(chosen)
        for batch in table.iter_batches(step, [group], columns, use_threads=False):
            yield _lot(number, batch, 0, reading)
            number, room = number + batch.num_rows, room - batch.nbytes
            if room < 0 and not is_small:
                break


def _arrow(file: IO[bytes], mark: bytes, reading: FileReading) -> Iterator[Lot]:
    from pyarrow import BufferReader, ipc

    # Mapped, a batch takes memory only where it is read.
    mapped = None if "://" in reading.name else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    source = BufferReader(mapped) if mapped else file
    source.seek(8 if mark.startswith(b"ARROW1") else 0)  # the file format wraps the stream format
    stream, number = ipc.open_stream(source), 1
    columns = _wanted(stream.schema, reading)
    for batch in (batch.select(columns) for batch in stream):
        step = _rows_at_once(batch.num_rows, batch.nbytes, reading)
        for start in range(0, batch.num_rows, step):
            part = batch.slice(start, step)
            yield _lot(number + start, part, 0 if mapped else part.nbytes, reading)
            if mapped:
                mapped.madvise(mmap.MADV_DONTNEED)
        number += batch.num_rows


def _lot(number: int, batch: Any, length: int, reading: FileReading) -> Lot:
    if batch.nbytes > 4 * MOST_ROW_CHARACTERS * batch.num_rows:
        raise too_long(reading.place(number, "row"))
    return Lot(number, batch, length)


def _rows_at_once(rows: int, size: int, reading: FileReading) -> int:
    return max(1, min(_MOST_BATCH_ROWS, rows * reading.allowance // (4 * STRETCHES * max(size, 1))))


def _wanted(schema: Any, reading: FileReading) -> list[str]:
    """Other columns of text are read too, since one may be an answer. Pictures and vectors are not."""
    if not is_usable(schema.names, reading.columns):
        found = f"no usable text among the columns {', '.join(schema.names)}"
        raise InputError(f"{reading.name}: {found}. {advice_for(schema.names)}")
    is_text = {field.name: str(field.type).endswith("string") for field in schema}
    return [name for name in is_text if is_text[name] or is_read(name, reading.columns, reading.medium)]
