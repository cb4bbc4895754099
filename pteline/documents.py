"""Reading the text and YAML files that people write, and explaining what is wrong with them."""

import codecs
import json
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML, events
from ruamel.yaml.constructor import DuplicateKeyError
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from pteline.errors import InputError, suggestion

_MOST_YAML_BYTES = 128_000
_MOST_YAML_DEPTH = 16
_MOST_YAML_VALUES = 20_000  # with aliases written out
_MOST_JSON_BYTES = 64_000_000


def check_not_a_pointer(head: bytes, origin: object) -> None:
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{origin} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")


def read_text(path: Path, most_bytes: int | None = None) -> str:
    """The same text, whatever byte-order mark and line ends an editor chose."""
    try:
        with path.open("rb") as file:
            content = file.read(most_bytes + 1 if most_bytes else -1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if most_bytes and len(content) > most_bytes:
        raise InputError(f"{path} is larger than {most_bytes:,} bytes, the limit for such a file. Check the path.")
    check_not_a_pointer(content, path)
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{path} holds binary data. Give a text file, saved as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path, required: bool = True) -> dict[str, Any]:
    if not required and not path.exists():
        return {}
    try:
        content = json.loads(read_text(path, _MOST_JSON_BYTES))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Restore the file.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object. Restore the file.")
    return content


def parse_yaml(text: str, origin: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            _check_extent(text, origin)
            return YAML(typ="safe", pure=True).load(text)
    except MarkedYAMLError as error:
        where = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = str(error.problem)
        if isinstance(error, DuplicateKeyError):
            problem = problem.partition(" with value")[0] + "; keep one"
        elif "'\\t'" in problem:
            problem = "found a tab; use spaces"
        raise InputError(f"{origin}{where}: not valid YAML: {problem}.") from None
    except (YAMLError, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{origin}: not valid YAML: {str(error).splitlines()[0]}.") from None


def _check_extent(text: str, origin: str) -> None:
    """Before anything is built, since a few lines of aliases can stand for billions of values."""
    opened: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    count = 0
    for event in YAML(typ="safe", pure=True).parse(text):
        if isinstance(event, events.CollectionStartEvent):
            opened.append((event.anchor, count))
            sizes[event.anchor] = _MOST_YAML_VALUES  # an alias inside its own anchor is endless
        elif isinstance(event, events.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = count - start
        if isinstance(event, events.NodeEvent):
            count += sizes.get(event.anchor, 1) if isinstance(event, events.AliasEvent) else 1
        if len(opened) > _MOST_YAML_DEPTH or count > _MOST_YAML_VALUES:
            raise InputError(
                f"{origin}, line {event.start_mark.line + 1}: YAML may nest {_MOST_YAML_DEPTH} deep and hold "
                f"{_MOST_YAML_VALUES:,} values, aliases included. Make it smaller."
            )


def read_mapping(path: Path) -> dict[str, Any]:
    content = parse_yaml(read_text(path, _MOST_YAML_BYTES), str(path))
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold lines of `key: value`, but it is empty or holds something else.")
    return content


def without_blanks(section: dict[Any, Any]) -> dict[str, Any]:
    """A key with nothing after it means its default."""
    return {str(key): value for key, value in section.items() if value is not None}


def describe_problems(error: ValidationError, model: type[BaseModel], prefix: Sequence[str] = ()) -> list[str]:
    """One line for each mistake, led by its dotted key."""
    problems = []
    for detail in error.errors():
        location = detail["loc"]
        if detail["type"] == "extra_forbidden":
            message = f"unknown key. {suggestion(str(location[-1]), _keys_at(model, location[:-1]))}"
        elif detail["type"] == "missing":
            message = "this key is required."
        elif detail["type"] == "value_error":
            message = str(detail["ctx"]["error"])
        elif detail["type"] in ("model_type", "dict_type"):
            message = f"expected indented lines of `key: value`, got {_brief(detail['input'])}."
        else:
            message = f"{detail['msg'].removeprefix('Input ')}, got {_brief(detail['input'])}."
        problems.append(f"{'.'.join(str(part) for part in (*prefix, *location))}: {message}")
    return problems


def refuse(origin: object, problems: Sequence[str]) -> InputError:
    count = "a problem" if len(problems) == 1 else f"{len(problems)} problems"
    return InputError("\n  ".join([f"{origin} has {count}:", *problems]))


def _brief(value: object) -> str:
    if isinstance(value, dict | list):
        return "a list" if isinstance(value, list) else "a mapping"
    return "nothing" if value is None else repr(value)[:60]


def _keys_at(model: type[BaseModel], location: Sequence[int | str]) -> list[str]:
    for part in location:
        if isinstance(part, str) and part in model.model_fields:
            annotation = model.model_fields[part].annotation
            candidates = (annotation, *get_args(annotation))
            model = next((c for c in candidates if isinstance(c, type) and issubclass(c, BaseModel)), model)
    return list(model.model_fields)
