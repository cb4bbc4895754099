"""One row of a data set, in any of the usual forms, as a text or a conversation."""

import json
from collections.abc import Iterable
from typing import Any

from pteline.checkpoint.chat import Conversation

Sample = str | Conversation

ROW_FORMS = "A row needs `text`, `messages`, `conversations`, `prompt` and `completion`, or `instruction` and `output`."

_CHAT_KEYS = ("messages", "conversations", "conversation")
_QUESTION_KEYS = ("instruction", "prompt", "question")
_CONTEXT_KEYS = ("input", "context")
_ANSWER_KEYS = ("output", "completion", "response", "answer", "chosen")
_TEXT_KEYS = ("text", "content")
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant", "model": "assistant"}
_CONVERSATION_CHARACTERS = 65_536


class UnusableRowError(ValueError):
    pass


def known_columns(names: Iterable[object]) -> bool:
    return any(_key(name) in (*_CHAT_KEYS, *_QUESTION_KEYS, *_TEXT_KEYS) for name in names)


def is_read(column: str) -> bool:
    return _key(column) in (*_CHAT_KEYS, *_QUESTION_KEYS, *_CONTEXT_KEYS, *_ANSWER_KEYS, *_TEXT_KEYS, "system")


def sample_of(row: Any) -> Sample:
    """Empty for a blank row."""
    if isinstance(row, list):
        return _trimmed(_turns(row, "user"))
    if not isinstance(row, dict):
        return _clean(row) if _text(row).strip() else ""
    if row and not known_columns(row):
        raise UnusableRowError(f"no usable text among the keys {', '.join(map(str, row))[:200]}")
    fields = {_key(name): value for name, value in row.items() if value not in (None, "", [])}

    def first(keys: Iterable[str]) -> Any:
        return next((fields[key] for key in keys if key in fields), None)

    system = _turns(fields.get("system"), "system")
    if chat := first(_CHAT_KEYS):
        turns = _turns(_from_cell(chat), "user")
        return _trimmed(turns if any(turn["role"] == "system" for turn in turns) else system + turns)
    question, answer, text = first(_QUESTION_KEYS), first(_ANSWER_KEYS), first(_TEXT_KEYS)
    if text is not None and not (question and answer):
        return sample_of(_text(text))
    if isinstance(question, str) and (context := first(_CONTEXT_KEYS)):
        question = f"{question}\n\n{_text(context)}"
    return _trimmed(system + _turns(question, "user") + _turns(answer, "assistant")) if question else ""


def _key(name: object) -> str:
    return str(name).strip().lower()


def _from_cell(chat: Any) -> Any:
    """In a CSV file a conversation is JSON."""
    try:
        return json.loads(chat) if isinstance(chat, str) else chat
    except (ValueError, RecursionError):
        raise UnusableRowError("its conversation is not a JSON list of turns") from None


def _turns(value: Any, role: str) -> Conversation:
    if not isinstance(value, list):
        return [] if value is None else [{"role": role, "content": _clean(value)}]
    turns = []
    for turn in value:
        if not isinstance(turn, dict) or not (speaker := _key(turn.get("role") or turn.get("from") or "")):
            raise UnusableRowError("a turn lacks `role` and `content`, or `from` and `value`")
        turns.append({"role": _ROLES.get(speaker, speaker), "content": _clean(turn.get("content", turn.get("value")))})
    return turns


def _text(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(part, dict) for part in value):  # parts, of which some are pictures
        return "".join(str(part.get("text") or "") for part in value)
    if isinstance(value, dict | list | bytes):
        raise UnusableRowError("it has something else where text belongs")
    return "" if value is None else str(value)


def _clean(value: Any) -> str:
    """JSON can spell half of a character, which no tokenizer takes."""
    return _text(value).replace("\r\n", "\n").encode(errors="replace").decode()


def _trimmed(turns: Conversation) -> Conversation:
    room, kept = _CONVERSATION_CHARACTERS, []
    for turn in turns:
        if room > 0:
            kept.append(turn | {"content": turn["content"][:room]})
        room -= len(turn["content"]) + len(turn["role"])
    return kept if any(turn["content"].strip() for turn in kept) else []
