"""One row of a data set, in any of the usual forms, as a text or a conversation."""

import json
from collections.abc import Iterable
from typing import Any

from pteline.checkpoint.chat import Conversation, mark_of
from pteline.model.encoder_spec import NOUNS, Medium
from pteline.records import Record

Sample = str | Conversation

ROW_FORMS = "A row needs `text`, `messages`, `conversations`, `prompt` and `completion`, or `instruction` and `output`."

_CHAT_KEYS = ("messages", "conversations", "conversation")
_QUESTION_KEYS = ("instruction", "prompt", "question")
_CONTEXT_KEYS = ("input", "context")
_ANSWER_KEYS = ("output", "completion", "response", "answer", "chosen")
_TEXT_KEYS = ("text", "content")
_FILE_KEYS: dict[Medium, tuple[str, ...]] = {
    "image": ("files", "images", "image"),
    "audio": ("files", "audios", "audio"),
}
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant", "model": "assistant"}
_CONVERSATION_CHARACTERS = 65_536


class MediaSample(Record):
    messages: Conversation  # with a mark where each file goes, or with none
    files: list[str]
    place: str  # for an error


class UnusableRowError(ValueError):
    pass


def known_columns(names: Iterable[object]) -> bool:
    return any(_key(name) in (*_CHAT_KEYS, *_QUESTION_KEYS, *_TEXT_KEYS) for name in names)


def is_read(column: str, medium: Medium | None) -> bool:
    texts = (*_CHAT_KEYS, *_QUESTION_KEYS, *_CONTEXT_KEYS, *_ANSWER_KEYS, *_TEXT_KEYS, "system")
    return _key(column) in (*texts, *(_FILE_KEYS[medium] if medium else ()))


def media_sample_of(row: Any, medium: Medium, place: str) -> MediaSample | None:
    """None if the row names no file, in a key of its own or in a part of a turn."""
    fields = {_key(name): value for name, value in row.items()} if isinstance(row, dict) else {"messages": row}
    given: Any = next((fields[key] for key in _FILE_KEYS[medium] if fields.get(key)), [])
    given = _from_cell(given) if isinstance(given, str) and given.startswith('["') else given
    files = list(given) if isinstance(given, list) else [given]

    def with_marks(turn: Any) -> Any:
        if not isinstance(turn, dict) or not isinstance(parts := turn.get("content"), list):
            return turn
        own = [part for part in parts if isinstance(part, dict) and part.get("type") == medium]
        files.extend(filter(None, (part.get("path") or part.get(medium) or part.get("url") for part in own)))
        return turn | {"content": [{"text": mark_of(medium)} if part in own else part for part in parts]}

    for key in (key for key in _CHAT_KEYS if isinstance(row, dict | list) and fields.get(key)):
        turns = _from_cell(fields[key])
        fields[key] = list(map(with_marks, turns)) if isinstance(turns, list) else turns
    if not files:
        return None
    if not all(isinstance(file, str) and "://" not in file and "\0" not in file for file in files):
        raise UnusableRowError(f"each {NOUNS[medium]} must be the path of a file, from this one's folder")
    if not (sample := sample_of(fields)):
        raise UnusableRowError(f"it has a {NOUNS[medium]} and no question")
    messages = [{"role": "user", "content": sample}] if isinstance(sample, str) else sample
    return MediaSample(messages=messages, files=files, place=place)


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
