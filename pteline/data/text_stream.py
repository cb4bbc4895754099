"""Reading stretches of a text file, in any usual encoding, without reading the rest."""

import codecs
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

from pteline.errors import InputError

MOST_ROW_CHARACTERS = 8_000_000

_STRETCHES = 64
_LEAST_STRETCH = 32_000
_MARKS = {codecs.BOM_UTF8: "utf-8", codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


@dataclass
class Stretch:
    name: str
    reader: io.TextIOWrapper
    offset: int  # 0 at the start of the file; anywhere else it starts in the middle of a line
    allowance: int
    line: int = 0

    @property
    def place(self) -> str:
        return f"{self.name}, near byte {self.offset:,}" if self.offset else f"{self.name}, line {self.line}"

    def read(self, more: int = 0) -> str:
        text = self.reader.read(self.allowance + more)
        return self._checked(re.sub(r"^\S{0,200}", "", text) if self.offset else text, first_line=1)

    def lines(self) -> Iterator[str]:
        """Whole ones, for as long as the allowance lasts."""
        is_partial = bool(self.offset)
        while line := self.reader.readline(MOST_ROW_CHARACTERS + 1):
            self.line += 1
            if len(line) > MOST_ROW_CHARACTERS:
                raise too_long(self.place)
            self.allowance -= len(line)
            if not is_partial:
                yield self._checked(line, self.line).lstrip("\ufeff")  # files that were joined keep their marks
            if self.allowance < 0:
                return
            is_partial = False

    def _checked(self, text: str, first_line: int) -> str:
        if not (match := _NOT_TEXT.search(text)):
            return text
        self.line = first_line + text.count("\n", 0, match.start())
        if match[0] == "\0":
            raise InputError(f"{self.name} holds binary data. Give text, JSON, CSV or Parquet; text as UTF-8.")
        raise InputError(f"{self.place}: this is not UTF-8 text. Save the file as UTF-8.")


def too_long(place: str) -> InputError:
    return InputError(f"{place}: a row is longer than the limit of {MOST_ROW_CHARACTERS:,} characters. Split it.")


def stretches(file: IO[bytes], name: str, size: int | None, allowance: int) -> Iterator[Stretch]:
    """About `allowance` characters: from all over a file whose `size` is given, and else from its start."""
    file.seek(0)
    head = file.read(3)
    mark = next((mark for mark in _MARKS if head.startswith(mark)), b"")
    count = 1 if size is None or size <= allowance else max(1, min(_STRETCHES, allowance // _LEAST_STRETCH))
    for number in range(count):
        offset = number * (size or 0) // count & ~1
        file.seek(offset or len(mark))
        errors = "replace" if mark not in (b"", codecs.BOM_UTF8) else "surrogateescape"
        reader = io.TextIOWrapper(file, _MARKS.get(mark, "utf-8"), errors)
        try:
            yield Stretch(name, reader, offset, allowance // count)
        finally:
            if not file.closed:
                reader.detach()
