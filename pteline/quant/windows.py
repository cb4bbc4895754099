"""From samples to windows of tokens."""

from itertools import cycle, islice

from pteline.checkpoint.tokenizer import Tokenizer
from pteline.data.rendering import FEWEST_TOKENS, passages_of, rendered, too_short
from pteline.data.rows import Sample
from pteline.data.sampling import spread
from pteline.errors import InputError
from pteline.records import Record, Stored

WINDOWS_FILE = "windows.json"
MEDIA_WINDOWS_FILE = "media.json"
CALIBRATION_WINDOW = 512
VALIDATION_TOKENS = 2048

# Of a large corpus, only this many characters for each token wanted are tokenized.
_CHARACTERS_PER_TOKEN = 64
_OVERLAP_RUN = 16
_MEDIA_SHARE = 0.25  # of the text's tokens, and on top of them


class Windows(Stored):
    windows: list[list[int]]
    with_media: list[list[int]] = []

    def spread(self, tokens: int) -> list[list[int]]:
        """Windows from all over the text that hold about this many tokens, and at least one. Then some with media."""
        windows = spread(self.windows, max(1, tokens // len(self.windows[0])))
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


def token_windows(samples: list[Sample], tokenizer: Tokenizer, length: int, tokens: int) -> list[list[int]]:
    """Up to `tokens` tokens in windows of `length`, spread evenly over the text. Each starts as the model expects."""
    passages = passages_of(samples)
    characters = sum(len(str(getattr(passage, "messages", passage))) for passage in passages)
    passages = spread(passages, max(1, len(passages) * tokens * _CHARACTERS_PER_TOKEN // characters))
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


def overlap(windows: list[list[int]], others: list[list[int]]) -> float:
    """The share of the runs of 16 tokens in `windows` that stand in `others` too."""

    def runs(text: list[list[int]]) -> list[tuple[int, ...]]:
        return [tuple(w[start : start + _OVERLAP_RUN]) for w in text for start in range(len(w) - _OVERLAP_RUN + 1)]

    ours, theirs = runs(windows), set(runs(others))
    return sum(run in theirs for run in ours) / max(len(ours), 1)


def _encode(sample: Sample, tokenizer: Tokenizer) -> list[int]:
    tokens, prefix = tokenizer.encode(rendered(sample, tokenizer)), tokenizer.text_prefix
    return tokens[len(prefix) :] if not isinstance(sample, str) and tokens[: len(prefix)] == prefix else tokens
