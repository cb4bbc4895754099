"""Typed records, and the versioned JSON files that hold them."""

import contextlib
import json
import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
# For a field that most records lack, so that it leaves their JSON and their digests alone.
UnlessNone = Field(exclude_if=lambda value: value is None)
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION = re.compile(r"(\d+(?:\.\d+)?)\s*(s|sec|second|m|min|minute|h|hour|d|day)?s?", re.IGNORECASE)


def _seconds(given: object) -> float:
    if not (match := _DURATION.fullmatch(str(given).strip())) or str(given).lower().endswith("ms"):
        raise ValueError("write a time as seconds, or as 30s, 10m, 2h or 1d.")
    return float(match[1]) * _UNITS[(match[2] or "s")[0].lower()]


def _share(given: object) -> float:
    text = str(given).strip()
    with contextlib.suppress(ValueError):
        if 0 <= (share := float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)) <= 1:
            return share
    raise ValueError(f"should be a share from 0 to 1, such as 0.9 or 90%, got {given!r}.")


Seconds = Annotated[float, BeforeValidator(_seconds)]
Share = Annotated[float, BeforeValidator(_share)]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings")


class Settings(Record):
    """A record that people write, so an unknown key is a mistake."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _given(cls, section: object) -> object:
        return without_blanks(section) if isinstance(section, dict) else section


def without_blanks(section: dict[Any, Any]) -> dict[str, Any]:
    """A key with nothing after it means its default."""
    return {str(key): value for key, value in section.items() if value is not None}


class NewerFormatError(ValueError):
    pass


class Stored(Record):
    """A record kept in a file. A subclass raises `format_version` when its meaning changes."""

    format_version: int = 1

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.parse(path.read_bytes())

    @classmethod
    def parse(cls, text: bytes | str) -> Self:
        content = json.loads(text)
        version = content.get("format_version") if isinstance(content, dict) else None
        if isinstance(version, int) and version > cls.model_fields["format_version"].default:
            raise NewerFormatError(f"it has format version {version}, from a newer pteline; upgrade pteline")
        return cls.model_validate(content)

    def to_json(self) -> str:
        return self.model_dump_json(indent=2) + "\n"

    def write(self, path: Path) -> None:
        path.write_text(self.to_json(), encoding="utf-8")
