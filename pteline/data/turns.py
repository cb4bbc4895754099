"""A conversation's tokens, and which of them the assistant wrote."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from os.path import commonprefix

from pteline.checkpoint.tokenizer import Tokenizer
from pteline.data.rendering import rendered
from pteline.data.rows import Chat
from pteline.errors import InputError

_MARK = "\ue000"  # from the private use area, so no answer starts or ends with it


def assistant_turns(chat: Chat) -> list[int]:
    return [number for number, turn in enumerate(chat.messages) if turn["role"] == "assistant"]


def tokens_of(chat: Chat, tokenizer: Tokenizer) -> list[int]:
    return tokenizer.encode_opening(rendered(chat, tokenizer))


def spans_of(chat: Chat, turns: list[int], tokenizer: Tokenizer) -> Iterator[range]:
    """Yield where each of these turns stands in `tokens_of`, with the stop token that ends it.

    Few templates mark the assistant's text, and many write a turn differently when it is the last. So the whole
    conversation is written again with that one turn replaced, and the turn is what differs.
    """
    text, tokens = rendered(chat, tokenizer), tokens_of(chat, tokenizer)
    starts, ends = zip(*tokenizer.offsets(text), strict=True)
    added = len(tokens) - len(starts)
    for turn in turns:
        messages = [*chat.messages[:turn], {"role": "assistant", "content": _MARK}, *chat.messages[turn + 1 :]]
        try:
            other = rendered(chat.model_copy(update={"messages": messages}), tokenizer)
        except InputError:  # the template wants a call before a tool's result
            other = rendered(chat.model_copy(update={"messages": messages[: turn + 1]}), tokenizer)
        first = _shared_start(text, other)
        last = len(text) - _shared_start(text[first:][::-1], other[first:][::-1])
        start, stop = added + bisect_right(ends, first), added + bisect_left(starts, last)
        stops = (at + 1 for at in range(start, min(stop + 2, len(tokens))) if tokens[at] in tokenizer.settings.stop_ids)
        yield range(start, next(stops, stop))


def _shared_start(one: str, other: str) -> int:
    return len(commonprefix([one, other]))  # noqa: RUF071 - these are texts, not paths
