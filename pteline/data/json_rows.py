"""Rows from JSON: one on each line, or a document that is streamed."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

import ijson

from pteline.data.rows import UnusableRowError, is_read
from pteline.data.sampling import MOST_ROW_CHARACTERS, FileReading, Lot, too_long
from pteline.documents import FENCE
from pteline.errors import InputError

# Python writes a missing value so, and JSON has no such word.
_NAN = re.compile(r'(?<!\\)(":\s?)NaN')
_HELD_BACK = 8
_LONGEST_PATH = 4000
PIECE_CHARACTERS = 4096  # the parser spells out each value's path, so a longer piece of brackets takes gigabytes


def rows_of_line(line: str) -> list[Any]:
    try:
        return [json.loads(line)] if line.strip() and not FENCE.match(line) else []
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", "nested too deeply")
        raise UnusableRowError(f"not valid JSON ({reason}). Fix that row.") from None


def rows_of_value(value: Any) -> list[Any]:
    """The parser gives decimals, which a chat template could not write."""
    return [json.loads(json.dumps(value, default=float))]


def path_of_rows(head: str, reading: FileReading) -> str | None:
    """Return where a document's rows are, in ijson's notation. None means that each line is a row."""
    first, _, rest = (part.strip() for part in head.lstrip().partition("\n"))
    if first.startswith("["):
        return None if first.endswith("]") and rest else "item"
    with contextlib.suppress(ijson.JSONError):
        for path, event, key in ijson.parse(head.lstrip().encode(), buf_size=64):
            if len(path) > _LONGEST_PATH or (
                not path and (event == "end_map" or (event == "map_key" and is_read(key, reading.columns)))
            ):
                break
            if event == "map_key" and path.endswith(".item") and is_read(key, reading.columns):
                return None if key == "content" and '"role"' in first else path  # a turn is no row
    return "" if first.endswith(("{", "[", ",")) else None


def document_lots(pieces: Iterator[str], path: str, reading: FileReading) -> Iterator[Lot]:
    """A piece is a line, or part of a long one. A row has the number of the line where it ends."""
    line, fed = 1, 0

    def blocks() -> Iterator[bytes]:
        nonlocal line, fed
        held = ""
        for piece in pieces:
            if (fed := fed + len(piece)) > MOST_ROW_CHARACTERS:
                raise too_long(reading.place(line))
            text = _NAN.sub(r"\1null", held + piece.lstrip("\ufeff"))
            held = "" if text.endswith("\n") else text[-_HELD_BACK:]  # a NaN may lie across two pieces
            yield text.removesuffix(held).encode() or b" " * (not held)
            line += not held
        yield held.encode()

    def watched(events: Iterator[tuple[str, str, Any]]) -> Iterator[tuple[str, str, Any]]:
        for event in events:
            if len(event[0]) > _LONGEST_PATH:
                raise ijson.JSONError("nested too deeply")
            if event[1] == "start_map" and "." in path and event[0] != path and event[0].partition(".")[2] == "item":
                reading.skip(f"the list `{event[0].partition('.')[0]}`. Put its rows in a file of their own")
            yield event

    events = ijson.parse(ijson.from_iter(filter(None, blocks())), multiple_values=True)
    try:
        for row in ijson.items(watched(events), path):
            yield Lot(line, row, fed)
            fed = 0
    except ijson.JSONError as error:
        reason = str(error).partition("\n")[0]
        if "premature EOF" in reason:
            raise InputError(f"{reading.name} is cut short: it never ends. Copy or download it again.") from None
        raise InputError(f"{reading.place(line)}: not valid JSON ({reason}). Fix that row.") from None
