"""Calibration and validation text: the built-in corpus or the user's files, read into samples."""

import json
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Any, Literal

from pteline.documents import read_text
from pteline.errors import InputError
from pteline.files import value_digest
from pteline.records import Record

Conversation = list[dict[str, str]]
Sample = str | Conversation

_ROW_FORMS = 'Each line needs {"text": "..."} or {"messages": [{"role": "user", "content": "..."}, ...]}.'
_OTHER_FORMATS = (".json", ".csv", ".tsv", ".parquet", ".arrow")


class TextSource(Record):
    files: list[Path]
    digest: str  # of the samples, so that line ends and byte-order marks do not count

    def samples(self) -> list[Sample]:
        samples = _read_files(self.files)
        if value_digest(samples) != self.digest:
            raise InputError(f"{', '.join(map(str, self.files))} changed during the run. Run again.")
        return samples


def text_source(files: list[Path], purpose: Literal["calibration", "validation"]) -> TextSource:
    """The given files, checked; or the built-in text if there are none."""
    files = files or [Path(str(resources.files("pteline.quant"))) / "corpus" / f"{purpose}.jsonl"]
    return TextSource(files=files, digest=value_digest(_read_files(files)))


def _read_files(files: list[Path]) -> list[Sample]:
    return [sample for path in files for sample in _read_file(path)]


def _read_file(path: Path) -> list[Sample]:
    if path.suffix.lower() in _OTHER_FORMATS:
        raise InputError(f"{path}: {path.suffix} files are not read. Give plain text, or JSON Lines named .jsonl.")
    text = read_text(path)
    is_rows = path.suffix.lower() in (".jsonl", ".ndjson")
    samples = [sample for sample in (_read_rows(text, path) if is_rows else [text.strip()]) if sample]
    if not samples:
        raise InputError(f"{path} holds no text. Fill it, or remove it from the config.")
    return samples


def _read_rows(text: str, path: Path) -> Iterator[Sample]:
    # Not splitlines(): JSON strings may hold the other characters that it splits on.
    for number, line in enumerate(text.split("\n"), start=1):
        if not (line := line.strip().lstrip("\ufeff")):
            continue
        try:
            sample = _sample_of(json.loads(line))
        except json.JSONDecodeError as error:
            raise InputError(f"{path}, line {number}: not valid JSON ({error.msg}). {_ROW_FORMS}") from None
        if sample is None:
            raise InputError(f"{path}, line {number}: no usable text. {_ROW_FORMS}")
        yield sample


def _sample_of(row: Any) -> Sample | None:
    if not isinstance(row, dict):
        return None
    messages = row.get("messages")
    if isinstance(messages, list) and all(_is_message(message) for message in messages):
        return [{"role": message["role"], "content": message["content"]} for message in messages]
    text = row.get("text")
    return (text if text.strip() else "") if isinstance(text, str) else None


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))
