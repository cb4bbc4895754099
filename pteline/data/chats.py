"""The conversation that a prompt follows: a system prompt, tools and earlier turns, from arguments or from files."""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pteline.data.rows import Chat, UnusableRowError, read_row
from pteline.documents import read_text
from pteline.errors import InputError

_MOST_BYTES = 8_000_000
_NOT_SPACE = re.compile(r"\S")


def conversation_of(system: str | None, tools: Sequence[Any] | None, messages: Sequence[Any]) -> Chat:
    def refuse(what: str) -> None:
        raise InputError(f"The conversation is too long: pteline would leave out {what}. Shorten it.")

    if (
        isinstance(messages, str | dict)
        or isinstance(tools, str | dict)
        or not all(isinstance(t, dict) for t in tools or ())
    ):
        raise InputError("`messages` must be a list of turns, and `tools` a list of JSON schemas.")
    turns = _chat({"messages": list(messages)}, "messages", refuse).messages if messages else []
    if system is not None and any(turn["role"] == "system" for turn in turns):
        raise InputError("The messages have a system prompt already. Give only one.")
    first = [] if system is None else [{"role": "system", "content": well_formed(system)}]
    return Chat(
        messages=first + turns,
        tools=json.loads(well_formed(json.dumps(list(tools or []), ensure_ascii=False, default=str))) or None,
    )


def read_conversation(
    system: str | None, tools: Path | None, messages: Path | None, skip: Callable[[str], None]
) -> Chat:
    """`messages` has a list of turns, or one row in any of data's forms. `tools` has a list of schemas, or one."""
    chat = Chat(messages=[])
    if messages and (values := _json_values(messages)):
        are_turns = all(isinstance(value, dict) and {"role", "from"} & value.keys() for value in values)
        if len(values) > 1 and not are_turns:
            raise InputError(f"{messages} has {len(values)} rows, and they are not turns. Give one conversation.")
        chat = _chat(values if are_turns else values[0], str(messages), lambda what: skip(f"{messages}: {what}"))
    if not tools:
        return conversation_of(system, chat.tools, chat.messages)
    schemas = _json_values(tools)
    schemas = (
        schemas[0]["tools"] if len(schemas) == 1 and isinstance(schemas[0], dict) and "tools" in schemas[0] else schemas
    )
    if not (
        isinstance(schemas, list)
        and all(isinstance(each, dict) and {"name", "function"} & each.keys() for each in schemas)
    ):
        raise InputError(f"{tools} must hold a list of JSON schemas, each with `name` or `function`.")
    if chat.tools not in (None, schemas):
        raise InputError(f"{messages} has other tools than {tools}. Give them in one place.")
    return conversation_of(system, schemas, chat.messages)


def well_formed(text: str) -> str:
    """Bytes that are not UTF-8 reach Python as lone surrogates, which no tokenizer takes."""
    return text.encode(errors="replace").decode()


def _chat(row: Any, place: str, skip: Callable[[str], None]) -> Chat:
    try:
        chat = read_row(row, place, {}, None, skip)
    except UnusableRowError as error:
        raise InputError(f"{place}: {error}") from None
    if not isinstance(chat, Chat):
        raise InputError(f"{place} has no conversation. Give turns with `role` and `content`.")
    return chat


def _json_values(path: Path) -> list[Any]:
    """Return the items of a JSON list, or the values that follow one another, as in JSONL."""
    text, values, end = read_text(path.expanduser(), _MOST_BYTES), [], 0
    if not text.strip():
        raise InputError(f"{path} is empty. Fill it, or leave the option out.")
    try:
        while start := _NOT_SPACE.search(text, end):
            value, end = json.JSONDecoder().raw_decode(text, start.start())
            values.append(value)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Fix it.") from None
    return values[0] if len(values) == 1 and isinstance(values[0], list) else values
