"""Filling a chat template, in the sandbox of transformers."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from functools import cache
from types import SimpleNamespace
from typing import Any

from pteline.errors import InputError
from pteline.model.encoder_spec import Medium
from pteline.records import Record

# Some templates print the date, and the same text must give the same tokens on any day.
TEMPLATE_DATE = datetime(2025, 1, 1)

Conversation = list[dict[str, Any]]
Tools = list[dict[str, Any]] | None


class Placeholder(Record):
    """The token that a template writes where a medium goes."""

    medium: Medium
    text: str
    id: int


def mark_of(medium: Medium) -> str:
    """What people write for it, whatever the model."""
    return f"<{medium}>"


@contextlib.contextmanager
def clock_at(now: datetime) -> Iterator[None]:
    """Stop the clock that a template's `strftime_now` reads. transformers lets no caller pass a function."""
    from unittest import mock

    with mock.patch("transformers.utils.chat_template_utils.datetime", SimpleNamespace(now=lambda: now)):
        yield


def render(
    template: str,
    tokens: Mapping[str, str],
    messages: Conversation,
    ask_reply: bool,
    now: datetime = TEMPLATE_DATE,
    placeholder: Placeholder | None = None,
    tools: Tools = None,
) -> str:
    """Return the conversation's text. `tokens` has `bos_token` and its like."""
    given = with_placeholders(messages, template, placeholder)
    try:
        with clock_at(now):
            return _rendered(template, given, add_generation_prompt=ask_reply, tools=tools, **tokens)
    except Exception as error:  # a template can raise anything
        roles = [message["role"] for message in messages]
        if roles[:2] == ["system", "user"]:  # some have no system role, and expect its text in the first turn
            first = {"role": "user", "content": f"{messages[0]['content']}\n\n{messages[1]['content']}"}
            return render(template, tokens, [first, *messages[2:]], ask_reply, now, placeholder, tools)
        raise InputError(
            f"The model's chat template failed on a conversation with the roles {', '.join(roles[:8])}: {error}. "
            "Fix the conversation or the template."
        ) from None


def with_placeholders(messages: Conversation, template: str, placeholder: Placeholder | None) -> Conversation:
    """Return the messages with each mark of a medium in the form that the template takes."""
    return (
        [m | {"content": _content(m["content"], template, placeholder)} for m in messages] if placeholder else messages
    )


def _rendered(template: str, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
    from transformers.utils.chat_template_utils import render_jinja_template

    return render_jinja_template([messages], chat_template=template, **variables)[0][0]


def _content(text: str, template: str, placeholder: Placeholder) -> Any:
    mark = mark_of(placeholder.medium)
    if not _takes_parts(template, placeholder):
        return text.replace(mark, placeholder.text)
    pieces = list(filter(None, re.split(f"({mark})", text))) or [""]
    return [{"type": placeholder.medium} if piece == mark else {"type": "text", "text": piece} for piece in pieces]


@cache
def _takes_parts(template: str, placeholder: Placeholder) -> bool:
    probe = [{"role": "user", "content": [{"type": placeholder.medium}, {"type": "text", "text": "a"}]}]
    try:
        return placeholder.text in _rendered(template, probe, bos_token="", eos_token="")
    except Exception:  # a template can raise anything
        return False
