"""Reading the text and YAML files that people write, and explaining what is wrong with them."""

import json
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML, events
from ruamel.yaml.constructor import DuplicateKeyError, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from pteline.errors import InputError, suggestion

_ENCODINGS = ["utf_8", "utf_32", "utf_16", "cp1252"]  # the first that fits counts
_MOST_CHAOS = 0.7  # Russian or Chinese text that is read as Western has more
_ODD_SPACING = re.compile(r"(?<=\w:)[\t\xa0]+|(?<!\t)\t+(?=#)")  # as editors and web pages leave it
FENCE = re.compile(r"^```\w*$", re.MULTILINE)  # around what was copied from a chat or a README
_GARBLED = re.compile("Ã[¡-¿]|â€")  # UTF-8 with one stray byte must not pass for Windows-1252
_MOST_YAML_BYTES = 128_000
_MOST_YAML_DEPTH = 16
_MOST_YAML_VALUES = 20_000  # with aliases written out
_MOST_JSON_BYTES = 64_000_000


def check_not_a_pointer(head: bytes, origin: object) -> None:
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{origin} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")


def decoded(content: bytes, origin: object) -> tuple[str, str]:
    """Return the text and its encoding. Among more encodings than these, a short file is often guessed wrong."""
    from charset_normalizer import from_bytes

    matches = from_bytes(content, threshold=100, cp_isolation=_ENCODINGS, preemptive_behaviour=False)
    match = min(matches, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    if not match or (match.encoding == "cp1252" and (match.chaos > _MOST_CHAOS or _GARBLED.search(str(match)))):
        raise InputError(f"{origin} is not all in UTF-8, UTF-16 or Windows-1252. If it is text, save it as UTF-8.")
    if "\0" in str(match):
        raise InputError(f"{origin} has NUL characters, as binary data has. Save text as UTF-8, without them.")
    return str(match).replace("\r\n", "\n").replace("\r", "\n"), match.encoding


def read_text(path: Path, most_bytes: int | None = None) -> str:
    """Return the same text, whatever encoding and line ends an editor chose."""
    try:
        with path.open("rb") as file:
            content = file.read(most_bytes + 1 if most_bytes else -1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if most_bytes and len(content) > most_bytes:
        raise InputError(f"{path} is larger than {most_bytes:,} bytes, the limit for such a file. Check the path.")
    check_not_a_pointer(content, path)
    return decoded(content, path)[0]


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


class _AsTyped(SafeConstructor):
    """A number remembers its spelling, for a key that takes text: `1.10` and `007` are other names than 1.1 and 7."""

    def spelled(self, node: Any) -> object:
        number = self.construct_yaml_int(node) if str(node.tag).endswith("int") else self.construct_yaml_float(node)
        if str(number) == node.value:
            return number
        return type("Spelled", (type(number),), {"__str__": lambda _: node.value})(number)


_AsTyped.add_constructor("tag:yaml.org,2002:int", _AsTyped.spelled)
_AsTyped.add_constructor("tag:yaml.org,2002:float", _AsTyped.spelled)
_AsTyped.add_constructor("tag:yaml.org,2002:timestamp", _AsTyped.construct_yaml_str)


def parse_yaml(text: str, origin: str) -> Any:
    text = "\n".join(_ODD_SPACING.sub(" ", line.rstrip(" \t")) for line in FENCE.sub("", text).split("\n"))
    (yaml := YAML(typ="safe", pure=True)).Constructor = _AsTyped
    try:
        with warnings.catch_warnings(action="ignore"):
            _check_extent(text, origin)
            return yaml.load(text)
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
        elif detail["type"] == "string_type" and isinstance(detail["input"], bool):
            message = "YAML reads this word as true or false. Put it in quotes."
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
