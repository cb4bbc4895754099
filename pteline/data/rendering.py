"""Samples as the model will see them, and what `plan` says about them."""

import re

from pteline.checkpoint.chat import TEMPLATE_DATE
from pteline.checkpoint.tokenizer import Tokenizer
from pteline.data.rows import Chat, Sample
from pteline.data.samples import Data
from pteline.data.sampling import spread
from pteline.errors import InputError
from pteline.records import Record

FEWEST_TOKENS = 8

_PASSAGE_CHARACTERS = 16_384
_COUNTED_CHARACTERS = 1_000_000  # the tokens of a longer text are estimated from this much
_SHOWN_CHARACTERS = 20_000
# With what a template that writes each must say. transformers hands reasoning over under several names.
_OPTIONAL_KEYS = {"tools": "tools", "tool_calls": "tool_calls", "reasoning_content": "reasoning|thinking"}


class Survey(Record):
    files: list[str]
    rows: int
    tokens: int
    skipped: list[str]
    first_sample: str


def passages_of(samples: list[Sample]) -> list[Sample]:
    """Return the samples with each long text cut into parts."""
    texts = (sample if isinstance(sample, Chat) else sample + "\n\n" for sample in samples)
    return [part for text in texts for part in ([text] if isinstance(text, Chat) else _parts(text))]


def rendered(sample: Sample, tokenizer: Tokenizer) -> str:
    if isinstance(sample, str):
        return sample
    if tokenizer.chat_template is None:
        return "".join(f"{message['content'] or ''}\n\n" for message in sample.messages)
    try:
        return tokenizer.render_chat(sample.messages, ask_reply=False, now=TEMPLATE_DATE, tools=sample.tools)
    except InputError as error:
        raise InputError(f"{sample.place}: {error}") from None


def survey(data: Data, tokenizer: Tokenizer, fewest_tokens: int = FEWEST_TOKENS) -> Survey:
    """Fill the chat template with every conversation, so that one it rejects stops the run before the long work."""
    samples = data.text.samples
    texts = [rendered(passage, tokenizer) for passage in passages_of(samples)]
    length = sum(map(len, texts))
    counted = spread(texts, max(1, len(texts) * _COUNTED_CHARACTERS // length))
    tokens = sum(len(tokenizer.encode(text)) for text in counted) * length // sum(map(len, counted))
    if tokens < fewest_tokens:
        raise InputError(f"{data.text.origin}: {too_short(tokens)}")
    first = Chat(messages=data.media[0].messages, place=data.media[0].place) if data.media else samples[0]
    return Survey(
        files=data.files,
        rows=data.rows,
        tokens=tokens,
        skipped=data.skipped + unwritten([sample for sample in samples if isinstance(sample, Chat)], tokenizer),
        first_sample=rendered(first, tokenizer)[:_SHOWN_CHARACTERS],
    )


def unwritten(chats: list[Chat], tokenizer: Tokenizer) -> list[str]:
    """Return the parts of these conversations that the chat template ignores, in words."""
    keys = {key for chat in chats for turn in chat.messages for key in _OPTIONAL_KEYS if turn.get(key)}
    keys |= {"tools" for chat in chats if chat.tools}
    ignored = [key for key in sorted(keys) if not re.search(_OPTIONAL_KEYS[key], tokenizer.chat_template or "")]
    return [f"`{key}`, which this model's chat template does not write" for key in ignored]


def too_short(count: int) -> str:
    return f"The text has {count} tokens, and at least {FEWEST_TOKENS} are needed. Add text."


def _parts(text: str) -> list[str]:
    return [text[start : start + _PASSAGE_CHARACTERS] for start in range(0, len(text), _PASSAGE_CHARACTERS)]
