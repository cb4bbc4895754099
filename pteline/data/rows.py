"""One row of a data set, in any of the usual forms, as a text or a conversation."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal

from pydantic import Field

from pteline.checkpoint.chat import Conversation, Tools, mark_of
from pteline.checkpoint.medium import NOUNS, Medium
from pteline.records import AnyCase, Record

Part = Literal["messages", "system", "history", "prompt", "context", "completion", "tools", "text"]
Columns = dict[Annotated[Part, AnyCase], Annotated[str, Field(min_length=1)]]  # the user's name for each part

# The usual names of each part. Where a row has several, the first counts.
_NAMES: dict[Part, tuple[str, ...]] = {
    "messages": ("messages", "conversations", "conversation"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "prompt": ("instruction", "prompt", "question", "query", "problem", "user", "human", "input", "inputs"),
    "context": ("input", "context"),
    "completion": (
        *("output", "completion", "response", "answer", "chosen", "reply", "solution", "assistant"),
        *("outputs", "target", "targets"),
    ),
    "tools": ("tools",),
    "text": ("text", "content"),
}
_FILE_KEYS: dict[Medium, tuple[str, ...]] = {
    "image": ("files", "images", "image"),
    "audio": ("files", "audios", "audio"),
}
# Columns that describe a row, and so are no answer under another name.
_LABELS = re.compile(
    r"(.*[_ -])?(id|name|title|category|source|topic|subject|type|kind|tags?|label|lang(uage)?|author"
    r"|date|time|notes?|comments?)|unnamed: \d+|rejected|"
)
_ROLES = {"human": "user", "observation": "tool"} | dict.fromkeys(["gpt", "chatgpt", "bot", "model"], "assistant")
_CONVERSATION_CHARACTERS = 65_536
_LEAST_REPEAT = 12  # characters; an answer may well open with a shorter prompt's word


class Chat(Record):
    messages: Conversation
    tools: Tools = None
    place: str = ""  # for an error


Sample = str | Chat


class MediaSample(Record):
    messages: Conversation  # with a mark where each file goes, or with none
    files: list[str]
    place: str


class UnusableRowError(ValueError):
    pass


def is_read(name: object, columns: Columns, medium: Medium | None = None) -> bool:
    return any(_key(name) in names for names in (*_names(columns).values(), _FILE_KEYS[medium] if medium else ()))


def is_usable(names: Iterable[object], columns: Columns) -> bool:
    known = _names(columns)
    return any(_key(name) in (*known["messages"], *known["prompt"], *known["text"], "chosen") for name in names)


def advice_for(names: Iterable[object]) -> str:
    """Suggest a `columns` key from a row's own names."""
    own = [str(name)[:40] for name in names if not _LABELS.fullmatch(_key(name))] or ["NAME"]
    own.sort(key=lambda name: _key(name) not in _NAMES["prompt"])
    parts = json.dumps(dict(zip(("prompt", "completion") if own[1:] else ("text",), own, strict=False)))
    return (
        "A row needs `text`, `messages`, or `prompt` and `completion`. For other names, put a line such as "
        f"`columns: {parts}` beside `data` in the config."
    )


def characters_in(sample: Sample | MediaSample) -> int:
    """Return its length, with something for the memory that any sample takes."""
    return (
        16 + len(sample) if isinstance(sample, str) else 64 + len(str([sample.messages, getattr(sample, "tools", 0)]))
    )


def read_row(
    row: Any, place: str, columns: Columns, medium: Medium | None, skip: Callable[[str], None]
) -> Sample | MediaSample:
    """Return an empty text for a blank row. `skip` is told what is left out."""
    if not isinstance(row, dict | list):
        return _clean(row) if _is_given(row) else ""
    keys = {_key(name): value for name, value in row.items()} if isinstance(row, dict) else {"messages": row}
    if keys and not is_usable(keys, columns):
        raise UnusableRowError(f"no usable text among the keys {', '.join(keys)[:200]}. {advice_for(keys)}")
    fields = _Fields({key: value for key, value in keys.items() if _is_given(value)}, _names(columns))
    files = _take_files(fields, medium) if medium else []
    sample = _sample_of(fields, place, skip)
    unread = [key for key, value in fields.unread.items() if isinstance(value, str | list | dict)]
    unread = [key for key in unread if not _LABELS.fullmatch(key)]
    if isinstance(sample, Chat) and sample.messages[-1]["role"] == "user" and not columns:
        has_answer_key = any(key in keys for key in (*_NAMES["completion"], *_NAMES["messages"]))
        if not has_answer_key and (
            other := [k for k in unread if " " in str(keys[k]).strip() and type(keys[k]) is str]
        ):
            raise UnusableRowError(
                f"`{other[0]}` may be the answer. {advice_for(keys)} To leave it out, name only `prompt`."
            )
    for key in unread:
        skip(f"the column `{key[:40]}`. `columns` can name it" if sample else "rows with no prompt and no text")
    if not files:
        return sample
    if not sample:
        raise UnusableRowError(f"it has a {NOUNS[medium or 'image']} and no question. Add one.")
    messages = [_said("user", sample)] if isinstance(sample, str) else sample.messages
    return MediaSample(messages=[m | {"content": _text(m["content"])} for m in messages], files=files, place=place)


class _Fields:
    """A row's values, each of which is taken once."""

    def __init__(self, values: dict[str, Any], names: dict[Part, tuple[str, ...]]) -> None:
        self.unread, self._names = values, names

    def key_of(self, part: Part) -> str:
        return next((name for name in self._names[part] if name in self.unread), "\0")

    def has(self, part: Part) -> bool:
        return self.key_of(part) in self.unread

    def take(self, part: Part) -> Any:
        return self.unread.pop(self.key_of(part), None)


def _names(columns: Columns) -> dict[Part, tuple[str, ...]]:
    """The user's name comes first, and no longer means what it usually does."""
    if not columns:
        return _NAMES
    own = {part: _key(name) for part, name in columns.items()}
    return {
        part: (*([own[part]] if part in own else []), *(name for name in usual if name not in own.values()))
        for part, usual in _NAMES.items()
    }


def _sample_of(fields: _Fields, place: str, skip: Callable[[str], None]) -> Sample:
    if fields.has("messages"):
        turns = _turns(_from_cell(fields.take("messages")), "user")
    elif fields.has("text") and not (fields.has("prompt") and fields.has("completion") and "user" not in fields.unread):
        return text if (text := _clean(fields.take("text"))).strip() else ""
    elif fields.has("prompt"):
        turns = _history(fields.take("history")) + _exchange(fields)
    elif isinstance(chosen := _as_turns(fields.unread.pop("chosen", "")), list):
        turns = _turns(chosen, "assistant")
    else:
        return _clean(chosen)
    system = _turns(fields.take("system"), "system")
    turns = turns if any(turn["role"] == "system" for turn in turns) else system + turns
    room, kept = _CONVERSATION_CHARACTERS, []
    for turn in turns:
        if room > 0:
            kept.append(turn | {"content": turn["content"][:room]} if isinstance(turn["content"], str) else turn)
        room -= len(str(turn["content"])) + len(turn["role"])
    if room < 0:
        skip(f"what follows the first {_CONVERSATION_CHARACTERS:,} characters of a conversation")
    if not any(_is_given(turn["content"]) or turn.get("tool_calls") for turn in kept):
        return ""
    tools = _from_cell(fields.take("tools")) or None
    if tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise UnusableRowError("`tools` must be a list of JSON schemas. Fix that row.")
    return Chat(messages=kept, tools=_storable(tools), place=place)


def _exchange(fields: _Fields) -> Conversation:
    is_preferred = fields.key_of("completion") == "chosen"
    question, answer = fields.take("prompt"), fields.take("completion")
    question, answer = map(_as_turns, (question, answer)) if is_preferred else (question, answer)
    # In preference data the answer often repeats the prompt.
    if is_preferred and isinstance(question, str) and isinstance(answer, str) and len(question) >= _LEAST_REPEAT:
        answer = answer.removeprefix(question).lstrip() if answer.startswith(question) else answer
    if isinstance(question, str) and fields.has("context"):
        question = f"{question}\n\n{_text(fields.take('context'))}"
    asked, answered = _turns(question, "user"), _turns(answer, "assistant")
    return answered if asked[-1] in answered else asked + answered


def _history(value: Any) -> Conversation:
    earlier = _from_cell(value) or []
    if isinstance(earlier, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in earlier):
        return [_said(role, text) for pair in earlier for role, text in zip(("user", "assistant"), pair, strict=True)]
    return _turns(earlier, "user")


def _turns(value: Any, role: str) -> Conversation:
    return list(map(_turn, value)) if isinstance(value, list) else [] if value is None else [_said(role, value)]


def _turn(given: Any) -> dict[str, Any]:
    """Every key of a turn goes to the chat template, as it would in transformers."""
    if not isinstance(given, dict) or not (speaker := _key(given.get("role") or given.get("from") or "")):
        raise UnusableRowError("a turn lacks `role` and `content`, or `from` and `value`. Fix that row.")
    role, content = _ROLES.get(speaker, speaker), given.get("content", given.get("value"))
    if role == "function_call":  # ShareGPT's spelling
        calls = [call for each in [_from_cell(content)] for call in (each if isinstance(each, list) else [each])]
        return _said("assistant", "") | {"tool_calls": [{"type": "function", "function": c} for c in _storable(calls)]}
    others = {key: value for key, value in given.items() if "role" in given and value is not None}
    is_data = role == "tool" and isinstance(content, dict | list) and not _is_parts(content)
    is_kept = is_data or (content is None and others.get("tool_calls"))
    turn = {"role": role, "content": content} if is_kept else _said(role, content)
    return _storable(others | turn) if is_kept or len(others) > 2 else turn


def _take_files(fields: _Fields, medium: Medium) -> list[str]:
    """Return those that a key or a part of a turn names. Such a part becomes a mark."""
    given: Any = next((fields.unread.pop(key) for key in _FILE_KEYS[medium] if key in fields.unread), [])
    given = _from_cell(given) if isinstance(given, str) and given.startswith('["') else given
    files = list(given) if isinstance(given, list) else [given]

    def with_marks(turn: Any) -> Any:
        if not isinstance(turn, dict) or not isinstance(parts := turn.get("content"), list):
            return turn
        own = [part for part in parts if isinstance(part, dict) and part.get("type") == medium]
        files.extend(filter(None, (part.get("path") or part.get(medium) or part.get("url") for part in own)))
        return turn | {"content": [{"text": mark_of(medium)} if part in own else part for part in parts]}

    if isinstance(turns := _from_cell(fields.unread.get(key := fields.key_of("messages"))), list):
        marked = list(map(with_marks, turns))
        fields.unread[key] = marked if files else turns
    if not all(isinstance(file, str) and "://" not in file and "\0" not in file for file in files):
        raise UnusableRowError(f"each {NOUNS[medium]} must be the path of a file, from this one's folder.")
    return files


def _key(name: object) -> str:
    return str(name).strip().lower()


def _is_given(value: Any) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value not in (None, [], {}) and value == value  # NaN


def _from_cell(value: Any) -> Any:
    """In a CSV file a list is JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise UnusableRowError(f"{value[:40]!r} is not a JSON list. Fix that row.") from None


def _as_turns(value: Any) -> Any:
    """Read a cell that may hold either a text or turns."""
    return _from_cell(value) if isinstance(value, str) and re.match(r'\[\s*\{\s*"(role|content)"', value) else value


def _said(role: str, content: Any) -> dict[str, Any]:
    return {"role": role, "content": _clean(content)}


def _is_parts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(part, dict) and {"type", "text"} & set(part) for part in value)


def _text(value: Any) -> str:
    if _is_parts(value):  # of which some are pictures
        return "".join(str(part.get("text") or "") for part in value)
    if isinstance(value, dict | list | bytes):
        raise UnusableRowError("it has something else where text belongs. Fix that row, or name others in `columns`.")
    return "" if value is None or value != value else str(value)


def _clean(value: Any) -> str:
    """JSON can spell half of a character, which no tokenizer takes."""
    return _text(value).replace("\r\n", "\n").encode(errors="replace").decode()


def _storable(value: Any) -> Any:
    return json.loads(json.dumps(value, ensure_ascii=False, default=str).encode(errors="replace"))
