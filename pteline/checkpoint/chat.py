"""Filling a chat template, in the sandbox of transformers."""

import contextlib
import re
import resource
import signal
import threading
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from functools import cache
from types import SimpleNamespace
from typing import Any

import psutil

from pteline.checkpoint.medium import Medium
from pteline.errors import InputError
from pteline.records import Record

# Some templates print the date, and the same text must give the same tokens on any day.
TEMPLATE_DATE = datetime(2025, 1, 1)
_MOST_SECONDS = 3  # of the processor's time, so that a busy machine refuses nothing
_MOST_BYTES = 500_000_000
_MOST_ADDED = 100_000  # characters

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


class RunawayTemplateError(InputError):
    pass


class _OutOfTime(BaseException):
    """No handler for a template's own errors may take it."""


@contextlib.contextmanager
def filling(now: datetime) -> Iterator[None]:
    """Stop the clock that a template reads, and bound its time and memory, which the sandbox does not.

    Only a main thread can be bounded. Every template is first filled in one, when its checkpoint is read.
    """
    from unittest import mock

    def expire(*_: object) -> None:
        raise _OutOfTime

    with contextlib.ExitStack() as stack:
        clock = SimpleNamespace(now=lambda: now)  # transformers lets no caller pass a function
        stack.enter_context(mock.patch("transformers.utils.chat_template_utils.datetime", clock))
        if threading.current_thread() is threading.main_thread():
            limits = resource.getrlimit(resource.RLIMIT_AS)
            with contextlib.suppress(ValueError, OSError):  # a lower limit stands, or macOS has none
                resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + _MOST_BYTES, limits[1]))
                stack.callback(resource.setrlimit, resource.RLIMIT_AS, limits)
            stack.callback(signal.signal, signal.SIGPROF, signal.signal(signal.SIGPROF, expire))
            signal.setitimer(signal.ITIMER_PROF, _MOST_SECONDS, 0.5)  # again, in case a finalizer swallows it
            stack.callback(signal.setitimer, signal.ITIMER_PROF, 0)
        try:
            yield
        except (_OutOfTime, MemoryError):
            raise _runaway(f"needs more than {_MOST_SECONDS} seconds or {_MOST_BYTES // 10**6} MB") from None


def _runaway(what: str) -> RunawayTemplateError:
    return RunawayTemplateError(f"The model's chat template {what} for one conversation. Fix the template.")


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
        return _rendered(template, given, now, add_generation_prompt=ask_reply, tools=tools, **tokens)
    except RunawayTemplateError:
        raise
    except Exception as error:  # a template can raise anything
        if any(message["content"] is None for message in messages):  # OpenAI's, beside a tool call
            worded = [message | {"content": message["content"] or ""} for message in messages]
            return render(template, tokens, worded, ask_reply, now, placeholder, tools)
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


def _rendered(template: str, messages: Sequence[Mapping[str, Any]], now: datetime, **variables: Any) -> str:
    from transformers.utils.chat_template_utils import render_jinja_template

    # As `apply_chat_template` does.
    messages = [{key: value for key, value in message.items() if value is not None} for message in messages]
    with filling(now):
        text = render_jinja_template([messages], chat_template=template, **variables)[0][0]
    if len(text) > _MOST_ADDED and len(text) > _MOST_ADDED + 8 * len(str([messages, variables])):
        raise _runaway(f"writes {len(text):,} characters")
    return text


def _content(text: Any, template: str, placeholder: Placeholder) -> Any:
    if not isinstance(text, str):
        return text
    mark = mark_of(placeholder.medium)
    if not _takes_parts(template, placeholder):
        return text.replace(mark, placeholder.text)
    pieces = list(filter(None, re.split(f"({mark})", text))) or [""]
    return [{"type": placeholder.medium} if piece == mark else {"type": "text", "text": piece} for piece in pieces]


@cache
def _takes_parts(template: str, placeholder: Placeholder) -> bool:
    probe = [{"role": "user", "content": [{"type": placeholder.medium}, {"type": "text", "text": "a"}]}]
    try:
        return placeholder.text in _rendered(template, probe, TEMPLATE_DATE, bos_token="", eos_token="")
    except RunawayTemplateError:
        raise
    except Exception:  # a template can raise anything
        return False
