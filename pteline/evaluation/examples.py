"""The user's own task: conversations whose last assistant turn is the expected answer."""

import json
import re
from functools import cached_property
from pathlib import Path
from typing import Any

from pteline.checkpoint.tokenizer import Tokenizer
from pteline.data.rows import Chat
from pteline.data.samples import Data
from pteline.data.turns import assistant_turns, spans_of, tokens_of
from pteline.errors import InputError
from pteline.evaluation.answers import Question, before_last_answer, question_of
from pteline.evaluation.matching import Match, matches
from pteline.evaluation.measurements import Answer
from pteline.files import value_digest
from pteline.records import Record, Stored
from pteline.store.bundle import EXAMPLES, TaskScore

REPLIES_FILE = "replies.json"
MOST_EXAMPLES = 2000
_NEW_TOKENS = 256


class Example(Record):
    place: str  # its file's name, and its line
    question: Question
    expected: str
    calls_only: bool  # the chat template writes no tool calls, so nothing says what should surround them
    least_tokens: int
    most_tokens: int


class Examples(Record):
    examples: list[Example]
    match: Match
    identity: str  # two pass rates compare if this is the same, whatever the model

    @cached_property
    def digest(self) -> str:
        return value_digest(self.model_dump_json())

    @cached_property
    def prompts(self) -> "ExamplePrompts":
        tokens, counts = zip(*((each.question.tokens, each.most_tokens) for each in self.examples), strict=True)
        return ExamplePrompts(tokens=list(tokens), counts=list(counts), digest=value_digest([tokens, counts]))


class ExamplePrompts(Record):
    """All that answering needs, so that another expected answer seldom asks again."""

    tokens: list[list[int]]
    counts: list[int]
    digest: str


class Replies(Stored):
    tokens: list[list[int]]  # without the stop token
    counts: list[int]  # that each was allowed


class Graded(Record):
    place: str
    expected: str
    answer: Answer
    passed: bool
    float_passed: bool


def check_examples(data: Data, match: Match) -> list[Chat]:
    """Return the conversations. This needs no model, so it can come before the download."""
    if data.media:
        raise InputError(f"{data.media[0].place} names files, and examples can have only text. Remove such rows.")
    if data.rows > MOST_EXAMPLES:
        raise InputError(f"it has more than {MOST_EXAMPLES:,} rows, the limit, since each is answered. Take a sample.")
    chats = data.text.conversations
    if len(chats) < data.rows:
        raise InputError(
            f"{data.text.origin} has plain text, {str(data.text.texts[0])[:40]!r}, which expects no answer. Give rows "
            "with `messages`, or with `prompt` and `completion`."
        )
    for chat in chats:
        last = chat.messages[turn] if (turn := max(assistant_turns(chat), default=0)) else {}
        content = _content(last)
        if not (content or (last.get("tool_calls") and match != "regex")):
            what = "a pattern" if match == "regex" else "an expected answer"
            raise InputError(f"{chat.place} lacks a prompt, or {what} as the assistant's last turn. Add it.")
        try:
            re.compile(content if match == "regex" else "")
        except (re.error, RecursionError, OverflowError) as error:
            raise InputError(f"{chat.place}: the answer is no regular expression ({error}). Fix it.") from None
    return chats


def read_examples(data: Data, tokenizer: Tokenizer, match: Match, most_tokens: int | None) -> Examples:
    chats = [
        c.model_copy(update={"messages": c.messages[: assistant_turns(c)[-1] + 1]}) for c in check_examples(data, match)
    ]
    identity = value_digest([match, most_tokens, sorted(value_digest([chat.messages, chat.tools]) for chat in chats)])
    return Examples(
        examples=[_example(c, tokenizer, match, most_tokens) for c in chats], match=match, identity=identity
    )


def check_fit(examples: Examples, context: int, longest_prompt: int) -> None:
    for each in examples.examples:
        if (prompt := len(each.question.tokens)) > longest_prompt or prompt + each.least_tokens > context:
            raise InputError(
                f"max_seq_len: the example in {each.place} has a prompt of {prompt} tokens and an answer of "
                f"{each.least_tokens}. The context holds {context}, and a prompt of {longest_prompt} at most. Raise "
                "it, or shorten the example."
            )


def grade(examples: Examples, tokenizer: Tokenizer, ours: Replies, theirs: Replies) -> list[Graded]:
    def passes(example: Example, text: str, is_whole: bool) -> bool:
        has_ended = is_whole or examples.match != "exact" or not tokenizer.settings.stop_ids
        return has_ended and matches(text, example.expected, examples.match, example.calls_only)

    graded = []
    for number, example in enumerate(examples.examples):
        floats = theirs.tokens[number]
        answer = Answer.to(example.question, tokenizer, ours.tokens[number], floats, ours.counts[number])
        verdicts = {
            "passed": passes(example, answer.text, answer.is_whole),
            "float_passed": passes(example, answer.float_text, len(floats) < theirs.counts[number]),
        }
        graded.append(Graded(place=example.place, expected=example.expected, answer=answer, **verdicts))
    return graded


def pass_rate(examples: Examples, graded: list[Graded]) -> TaskScore:
    return TaskScore(
        name=EXAMPLES,
        metric="pass_rate",
        value=sum(each.passed for each in graded) / len(graded),
        float_value=sum(each.float_passed for each in graded) / len(graded),
        digest=examples.identity,
    )


def _content(turn: dict[str, Any]) -> str:
    """Return it without outer whitespace. A pattern may end in a space that it escapes."""
    text = str(turn.get("content") or "").lstrip()
    return text[: len(text.rstrip()) + text.rstrip().endswith("\\")]


def _example(chat: Chat, tokenizer: Tokenizer, match: Match, most_tokens: int | None) -> Example:
    last, tokens = chat.messages[-1], tokens_of(chat, tokenizer)
    (span,) = spans_of(chat, [len(chat.messages) - 1], tokenizer)
    calls = [call.get("function", call) if isinstance(call, dict) else call for call in last.get("tool_calls") or []]
    expected, calls_only = _content(last), False
    if match != "regex":  # decoded as an answer is, which leaves special tokens out
        said = [token for token in tokens[span.start : span.stop] if token not in tokenizer.settings.stop_ids]
        calls_only = bool(calls) and not re.search("tool_calls", tokenizer.chat_template or "")
        said = said if calls else tokenizer.encode(expected)
        expected = json.dumps(calls, ensure_ascii=False) if calls_only else tokenizer.decode(said)
        if not expected.strip():
            raise InputError(f"{chat.place}: the expected answer has only special tokens, which are not compared.")
    length = 0 if match == "regex" else len(tokenizer.encode(expected))
    try:
        question = question_of(before_last_answer(chat), tokenizer)
    except InputError as error:
        raise InputError(f"{chat.place}: {error}") from None
    # An exact answer that has run far past the expected one cannot become it, unless the model reasons first.
    is_brief = match == "exact" and "think>" not in (tokenizer.chat_template or "")
    longest = 2 * max(length, len(span)) + 32
    if most_tokens and most_tokens <= length:
        raise InputError(f"{chat.place} expects {length} tokens and a stop token. Raise validation.max_new_tokens.")
    file, _, line = chat.place.rpartition(", line ")
    return Example(
        place=f"{Path(file).name}, line {line}" if file else Path(chat.place).name,
        question=question,
        expected=expected,
        calls_only=calls_only,
        least_tokens=length + 1,
        most_tokens=most_tokens or (longest if is_brief else max(longest, _NEW_TOKENS)),
    )
