"""Whether an answer is the expected one."""

import json
import re
from typing import Any, Literal

Match = Literal["exact", "contains", "regex"]
_REASONING = re.compile(r"\A.*?</think>", re.DOTALL)
_JSON_START = re.compile(r"\[\s*\{|\{")
_DECODER = json.JSONDecoder(parse_float=lambda text: int(n) if (n := float(text)).is_integer() else n)


def matches(answer: str, expected: str, match: Match, calls_only: bool = False) -> bool:
    """With `calls_only`, whatever surrounds the tool calls is ignored."""
    if match == "regex":
        return bool(re.search(expected, _final(answer)))
    ours, theirs = (_comparable(_final(text), calls_only) for text in (answer, expected))
    return ours == theirs if match == "exact" else theirs in ours or _final(expected) in _final(answer)


def _final(text: str) -> str:
    return _REASONING.sub("", text).strip()


def _comparable(text: str, calls_only: bool) -> str:
    """Return the text with each JSON object, or list of them, in one spelling and with no space around it."""
    pieces, taken, searched = list[str](), 0, 0
    while found := _JSON_START.search(text, searched):
        try:
            value, searched = _DECODER.raw_decode(text, found.start())
        except (ValueError, RecursionError):
            searched = found.start() + 1
            continue
        if calls_only:
            pieces += map(_spelled, _calls_in(_plain(value)))
        else:
            pieces += [text[taken : found.start()].strip(), _spelled(_plain(value))]
        taken = searched
    return "".join(pieces) + text[taken:].strip() * (not calls_only)


def _plain(value: Any) -> Any:
    """Return calls without their ids, which are random. OpenAI's arguments, which are JSON in a string, are read."""
    if isinstance(value, list):
        return list(map(_plain, value))
    if not isinstance(value, dict):
        return value
    if isinstance(value.get("tool_calls"), list):
        return value | {"tool_calls": _plain(value["tool_calls"])}
    if isinstance(value.get("function"), dict):
        return {key: _plain(inner) for key, inner in value.items() if key != "id"}
    if not ("name" in value and {"arguments", "parameters"} & value.keys()):
        return value
    return {key: inner if key == "name" else _unquoted(inner) for key, inner in value.items() if key != "id"}


def _unquoted(value: Any) -> Any:
    try:
        return _DECODER.decode(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _calls_in(value: Any) -> list[Any]:
    if isinstance(value, list):
        return [call for each in value for call in _calls_in(each)]
    if not isinstance(value, dict):
        return [value]
    if isinstance(inner := value.get("tool_calls") or value.get("function"), list | dict):
        return _calls_in(inner)
    return [[value["name"], value.get("arguments") or value.get("parameters") or {}] if "name" in value else value]


def _spelled(value: Any) -> str:
    return json.dumps(value, sort_keys=True, ensure_ascii=False)
