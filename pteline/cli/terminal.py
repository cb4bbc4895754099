"""What the user sees: one JSON document, or plain words and progress bars. Everything else goes to a log."""

import contextlib
import json
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table

from pteline.cli.pace import Pace
from pteline.errors import PtelineError

_NOTE_SECONDS = 60
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Terminal:
    def __init__(self, as_json: bool) -> None:
        self.as_json = as_json
        self._first_error = threading.Lock()
        # Copies of the two streams, which stay ours when the originals are sent to a log.
        self._out, self._err = (
            Console(file=os.fdopen(os.dup(number), "w", errors="replace"), markup=False, highlight=False, emoji=False)
            for number in (1, 2)
        )

    def divert_noise(self, log: Path) -> None:
        """For the rest of the process, since libraries also print as they shut down."""
        sys.stdout.flush()
        with log.open("ab") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)

    def say(self, text: str = "", style: str | None = None, end: str = "\n") -> None:
        if not self.as_json:
            self._out.print(_printable(text), style=style, end=end, soft_wrap=True)

    def note(self, text: str, style: str | None = None) -> None:
        self._err.print(_printable(text), style=style, soft_wrap=True)

    def table(self, headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        table = Table(box=None, show_header=any(headers), padding=(0, 0, 0, 2))
        for header in headers:
            table.add_column(header, overflow="fold")
        for row in rows:
            table.add_row(*map(_printable, row))
        if not self.as_json:
            self._out.print(table)

    def document(self, content: BaseModel | dict[str, Any]) -> None:
        if self.as_json:
            plain = json.loads(content.model_dump_json()) if isinstance(content, BaseModel) else content
            print(json.dumps(plain, indent=2), file=self._out.file, flush=True)

    def error(self, error: PtelineError) -> None:
        """Show one error at most, whichever thread has it."""
        if self._first_error.acquire(blocking=False):
            self._err.show_cursor()  # a bar may have hidden it
            self.note(f"error: {error}", "red")
            self.document({"error": {"kind": error.kind, "message": str(error)}})

    @contextlib.contextmanager
    def progress(self) -> Iterator["Bars"]:
        columns = (SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn())
        bars = Progress(*columns, console=self._err, transient=True, redirect_stdout=False, redirect_stderr=False)
        with bars if self._err.is_terminal else contextlib.nullcontext():
            yield Bars(bars, None if self._err.is_terminal or self.as_json else self.note)

    @contextlib.contextmanager
    def busy(self, label: str) -> Iterator[None]:
        with self.progress() as bars:
            bars.show(label)
            yield


class Bars:
    """One bar for each piece of work in hand. Where bars cannot be drawn, as in a log, `note` gets a line a minute."""

    def __init__(self, progress: Progress, note: Callable[[str], None] | None) -> None:
        self._progress, self._note, self._noted = progress, note, time.monotonic()
        self._tasks: dict[str, Any] = {}
        self._paces: dict[str, Pace] = {}

    def show(self, label: str, fraction: float | None = None, suffix: str = "") -> None:
        if label not in self._tasks:
            self._tasks[label], self._paces[label] = self._progress.add_task(label, total=None), Pace()
        if fraction is not None:
            suffix += f": {self._paces[label].describe(fraction)}"
            if self._note and time.monotonic() - self._noted > _NOTE_SECONDS:
                self._noted = time.monotonic()
                self._note(label + suffix)
        total = None if fraction is None else 1.001  # a bar that is complete stops its clock
        self._progress.update(self._tasks[label], description=label + suffix, total=total, completed=fraction)

    def hide(self, label: str) -> None:
        if label in self._tasks:
            self._progress.remove_task(self._tasks.pop(label))

    def follower(self, label: str) -> Callable[[dict[str, Any]], None]:
        """Shows a bar, and moves it with a child's messages."""
        self.show(label)
        return lambda message: self.show(label, message["done"] / message["total"]) if "done" in message else None


def size(count: int) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def _printable(text: str) -> str:
    """A model's output, or a file's name, must not steer the terminal."""
    return _CONTROL_CHARACTERS.sub("\ufffd", text)
