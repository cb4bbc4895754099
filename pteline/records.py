"""Typed records, and the versioned JSON files that hold them."""

import json
from pathlib import Path
from typing import Self

from pydantic import BaseModel, BeforeValidator, ConfigDict

AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings")


class Settings(Record):
    """A record that people write, so an unknown key is a mistake."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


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
