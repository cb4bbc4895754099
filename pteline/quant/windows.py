"""From samples to windows of tokens."""

from collections.abc import Callable, Sequence
from itertools import cycle, islice, takewhile
from typing import NamedTuple, TypeVar

from pteline.checkpoint.tokenizer import Tokenizer
from pteline.data.rendering import FEWEST_TOKENS, passages_of, rendered, too_short
from pteline.data.rows import Chat, Sample
from pteline.data.samples import TextSource
from pteline.data.sampling import spread, spread_within
from pteline.data.turns import assistant_turns, spans_of, tokens_of
from pteline.errors import InputError
from pteline.records import Record, Stored

S = TypeVar("S", bound=Sample)
T = TypeVar("T")
WINDOWS_FILE = "windows.json"
MEDIA_WINDOWS_FILE = "media.json"
CALIBRATION_WINDOW = 512
_SHORT_WINDOWS = (128, 256)  # more windows show more kinds of text, and attention costs less in each
_ENOUGH_WINDOWS = 16
VALIDATION_WINDOW, VALIDATION_TOKENS = 256, 2048
CONVERSATION_TOKENS = 4096  # the most of one that is used
_MOST_SCORED = 512  # of one conversation, whose logits are held at once
_PROMPT_DISCOUNT = 4  # a long system prompt must not use up the tokens that are to be scored

# Of a large corpus, only this many characters for each token wanted are tokenized.
_CHARACTERS_PER_TOKEN = 64
_OVERLAP_RUN = 16
_MEDIA_SHARE = 0.25  # of the text's tokens, and on top of them


class Windows(Stored):
    windows: list[list[int]]
    with_media: list[list[int]] = []
    scored: dict[int, list[int]] = {}  # for each window that is a conversation, any positions that are scored

    def cut_to(self, longest: int) -> list[list[int]]:
        """Return the start of each window of text. Conversations open alike, so those stay whole."""
        return [window if number in self.scored else window[:longest] for number, window in enumerate(self.windows)]

    def short(self, tokens: int) -> list[list[int]]:
        """Return what `spread` does, but from the starts of more windows, if there is text enough."""
        least, most = _SHORT_WINDOWS
        starts = self.cut_to(min(max(least, tokens // _ENOUGH_WINDOWS), most))
        return (self.model_copy(update={"windows": starts}) if sum(map(len, starts)) >= tokens else self).spread(tokens)

    def spread(self, tokens: int) -> list[list[int]]:
        """Windows from all over the text that hold about this many tokens, and at least one. Then some with media."""
        windows = spread_within(self.windows, len, tokens)
        if not self.with_media:
            return windows
        count = _MEDIA_SHARE * tokens * len(self.with_media) / sum(map(len, self.with_media))
        return windows + spread(self.with_media, max(1, round(count)))


class MediaWindow(Record):
    label: str  # the question, and the names of its files
    prompt: list[int]
    answer: list[int]  # the sample's own, or else the float model's
    float_answer: list[int]


class MediaWindows(Stored):
    windows: list[MediaWindow]
    most_tokens: int  # of a float answer
    is_built_in: bool


class _Scored(NamedTuple):
    tokens: list[int]
    positions: list[int]

    @property
    def cost(self) -> int:
        """Half of a window of text is scored."""
        return max(2 * len(self.positions), len(self.tokens) // _PROMPT_DISCOUNT)


def calibration_windows(source: TextSource, tokenizer: Tokenizer, context: int, tokens: int) -> Windows:
    """Return text in windows, and then each conversation as a window of its own, from its start."""
    text, chats, left = _divided(source, tokenizer, min(CALIBRATION_WINDOW, context), tokens)
    whole = [tokens_of(chat, tokenizer)[: min(CONVERSATION_TOKENS, context)] for chat in chats]
    windows = text + _chosen([each for each in whole if each[1:]], len, left, text)
    return Windows(windows=windows, scored={number: [] for number in range(len(text), len(windows))})


def validation_windows(source: TextSource, tokenizer: Tokenizer, context: int, tokens: int) -> Windows:
    """Return the same, with the positions that predict the assistant's tokens."""
    text, chats, left = _divided(source, tokenizer, min(VALIDATION_WINDOW, context), tokens)
    whole = [_scored(chat, tokenizer, min(CONVERSATION_TOKENS, context)) for chat in chats]
    chosen = _chosen([each for each in whole if each.positions], lambda each: each.cost, left, text)
    scored = {number: each.positions for number, each in enumerate(chosen, len(text))}
    return Windows(windows=text + [each.tokens for each in chosen], scored=scored)


def token_windows(samples: list[Sample], tokenizer: Tokenizer, length: int, tokens: int) -> list[list[int]]:
    """Up to `tokens` tokens in windows of `length`, spread evenly over the text. Each starts as the model expects."""
    passages = _enough_for(passages_of(samples), tokens)
    prefix = tokenizer.text_prefix
    stream = [token for passage in passages for token in _encode(passage, tokenizer)]
    length = min(length, tokens)
    windows = cut(stream, length - len(prefix))
    return [prefix + window for window in spread(windows, tokens // length)]


def cut(stream: list[int], length: int) -> list[list[int]]:
    """Consecutive windows. The last may be shorter."""
    if len(stream) < FEWEST_TOKENS:
        raise InputError(too_short(len(stream)))
    windows = [stream[start : start + length] for start in range(0, len(stream), length)]
    return windows[:-1] if len(windows) > 1 and len(windows[-1]) < FEWEST_TOKENS else windows


def repeated(windows: list[list[int]], length: int) -> list[int]:
    return list(islice(cycle(token for window in windows for token in window), length))


def overlap(validation: Windows, others: list[list[int]]) -> float:
    """Return the share of runs of 16 tokens that stand in `others` too.

    Conversations share their prompts and the form of their answers, so one counts only if all of it is there.
    """

    def runs(window: list[int]) -> list[tuple[int, ...]]:
        return [tuple(window[start : start + _OVERLAP_RUN]) for start in range(len(window) - _OVERLAP_RUN + 1)]

    theirs, seen = {run for window in others for run in runs(window)}, list[bool]()
    for number, window in enumerate(validation.windows):
        if positions := validation.scored.get(number):
            seen += [any(other[: len(window)] == window for other in others)] * len(positions)
        else:
            seen += [run in theirs for run in runs(window)]
    return sum(seen) / max(len(seen), 1)


def _divided(
    source: TextSource, tokenizer: Tokenizer, length: int, tokens: int
) -> tuple[list[list[int]], list[Chat], int]:
    """Return the text's windows, the conversations, and their share of the tokens."""
    texts, chats = source.texts, source.conversations
    share = tokens * _characters(texts) // _characters(source.samples)
    has_text = not chats or (share >= FEWEST_TOKENS and _has_tokens(texts, tokenizer))
    windows = token_windows(texts, tokenizer, length, share) if has_text else []
    left = tokens - sum(map(len, windows))
    return windows, _enough_for(chats, left) if chats else [], left


def _has_tokens(texts: list[Sample], tokenizer: Tokenizer) -> bool:
    return sum(len(_encode(each, tokenizer)) for each in passages_of(texts)[:FEWEST_TOKENS]) >= FEWEST_TOKENS


def _chosen(items: list[T], cost: Callable[[T], int], budget: int, text: list[list[int]]) -> list[T]:
    if not (items or text):
        raise InputError(too_short(1))
    return spread_within(items, cost, budget)


def _scored(chat: Chat, tokenizer: Tokenizer, length: int) -> _Scored:
    """A conversation with no answer within `length` is scored as text is."""
    tokens = tokens_of(chat, tokenizer)[:length]
    spans = takewhile(lambda span: span.start < len(tokens), spans_of(chat, assistant_turns(chat), tokenizer))
    positions = sorted({at - 1 for span in spans for at in span if 0 < at < len(tokens)})
    positions = (positions or list(range(len(tokens) // 2, len(tokens) - 1)))[:_MOST_SCORED]
    return _Scored(tokens[: max(positions, default=0) + 2], positions)


def _characters(samples: Sequence[Sample]) -> int:
    return sum(len(str(getattr(sample, "messages", sample))) for sample in samples)


def _enough_for(samples: list[S], tokens: int) -> list[S]:
    return spread(samples, max(1, len(samples) * tokens * _CHARACTERS_PER_TOKEN // _characters(samples)))


def _encode(sample: Sample, tokenizer: Tokenizer) -> list[int]:
    tokens, prefix = tokenizer.encode(rendered(sample, tokenizer)), tokenizer.text_prefix
    return tokens[len(prefix) :] if not isinstance(sample, str) and tokens[: len(prefix)] == prefix else tokens
