"""Driving static graphs as qnn_llama_runner does: a prompt in padded chunks of N, then a token or a tree a call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy
import torch
from torch import Tensor

from pteline.errors import InputError
from pteline.ir.lookahead import Lookahead
from pteline.runtime.contracts import check_room
from pteline.runtime.encoding import Encoder
from pteline.runtime.guessing import Guesser
from pteline.runtime.kv_updaters import Array, KvUpdater, SmartMask

HIDDEN = -65535.0  # in a float mask
TOKEN_AXES = (-1, -2)  # of keys, and of values

Method = Callable[[list[Tensor]], Sequence[Tensor]]


@dataclass(frozen=True)
class StaticModel:
    decode: Method
    prefill: Method | None
    prefill_length: int
    context: int
    heads: int
    head_dims: list[int]  # of each layer that has a cache
    token_dtype: str = "int32"
    mask_dtype: str = "float32"
    cache_dtype: str = "float32"
    logits_scale: float = 1.0
    logits_zero_point: int = 0
    takes_window_mask: bool = False
    window: int | None = None
    has_history: bool = False  # whether convolutions find their last inputs in the cache, by position
    encoder: Encoder | None = None
    decode_length: int = 1
    lookahead: Lookahead | None = None

    def length(self, is_prefill: bool) -> int:
        return self.prefill_length if is_prefill else self.decode_length

    def call(
        self, is_prefill: bool, tokens: list[int], masks: list[Array], positions: Sequence[int], past: list[Array]
    ) -> tuple[Array, list[Array]]:
        """Return the logits' codes and the new cache entries. Without a past, no positions go in."""
        inputs = [numpy.array([tokens], self.token_dtype), *masks]
        inputs += [numpy.array([positions], numpy.int32), *past] if past else []
        method = self.prefill if is_prefill and self.prefill else self.decode
        logits, *new = (tensor.numpy() for tensor in method([torch.from_numpy(array) for array in inputs]))
        return logits[0], new

    def dequantized(self, logits: Array) -> Tensor:
        return (torch.from_numpy(logits.astype(numpy.float32)) - self.logits_zero_point) * self.logits_scale


def attention_mask(parents: Sequence[int], context: int, past: slice, dtype: str, window: int | None = None) -> Array:
    """[1, 1, rows, context]. The past takes the first columns, and the rows the last. Each sees its ancestors."""
    visible = numpy.zeros((1, 1, len(parents), context), bool)
    visible[..., past] = True
    for row, parent in enumerate(parents):
        visible[..., row, :] |= visible[..., parent if parent >= 0 else row, :]
        visible[..., row, row - len(parents)] = True
        if window:
            visible[..., row, numpy.flatnonzero(visible[0, 0, row])[:-window]] = False
    return as_mask(visible, dtype)


def as_mask(visible: Array, dtype: str) -> Array:
    shown, hidden = (0.0, HIDDEN) if dtype == "float32" else (numpy.iinfo(dtype).max, 0)
    return numpy.where(visible, shown, hidden).astype(dtype)


@dataclass(frozen=True)
class _Call:
    is_prefill: bool
    tokens: list[int]  # without padding
    logits: Array
    new: list[Array]  # each layer's keys, and then each one's values


class HybridSession:
    """`mode` may leave out what the file has: `hybrid` guesses nothing, and `kv` also takes no prompt in chunks."""

    def __init__(self, model: StaticModel, updater: type[KvUpdater], mode: str | None = None) -> None:
        if updater is not SmartMask and (model.window or model.context) < model.context:
            raise InputError(f"This file's window of {model.window} tokens needs the cache in place. Use smart_mask.")
        if updater is not SmartMask and model.has_history:
            raise InputError("This file's convolutions need the cache in place. Use smart_mask.")
        self.model, self.encoder, self._updater = model, model.encoder, updater
        self.context = model.context - model.decode_length + 1  # the decode graph's past, and a token
        self._prefill = mode != "kv" and model.prefill is not None
        self._lookahead = None if mode in ("kv", "hybrid") else model.lookahead
        self.accepted = 0
        self.reset()

    @property
    def longest_stock_prompt(self) -> int:
        return min((self._prefill and self.model.context - self.model.prefill_length) or self.context, self.context - 1)

    def reset(self) -> None:
        self.position, self._past = 0, list[KvUpdater]()
        self._guesser: Guesser | None = None
        # The last call's keys and values wait, since the next call's graph decides the width of their window.
        self._last: _Call | None = None
        self._fed_rows: list[int] = []

    def feed(self, tokens: list[int]) -> Tensor:
        return self.feed_all(tokens, keep=1)[0]

    def feed_all(self, tokens: list[int], keep: int | None = None) -> Tensor:
        """The logits after each token, or after each of the last `keep`."""
        check_room(self.position + len(tokens), self.context)
        model, is_prompt, rows = self.model, self.position == 0 or len(tokens) > 1, []
        if self._lookahead and not self._guesser:
            self._guesser = Guesser(self._lookahead, tokens)
        while tokens:
            # Near the end of the context the past outgrows the prefill graph's window.
            if self._prefill and is_prompt and self.position <= model.context - model.prefill_length:
                count = len(chunk := tokens[: model.prefill_length])
                logits = self._call(True, chunk, range(-1, model.prefill_length - 1), count).logits[:count]
            else:
                logits = self._decode(tokens[0])[None]
            rows.append(logits[-(keep or 0) :].copy())
            self.position, tokens = self.position + len(logits), tokens[len(logits) :]
        return model.dequantized(numpy.concatenate(rows)[-(keep or 0) :])

    def _decode(self, token: int) -> Array:
        if not (self._lookahead and self._guesser):
            return self._call(False, [token], range(-1, self.model.decode_length - 1), 1).logits[0]
        if (last := self._last) and not last.is_prefill:
            fed = [*(last.tokens[row] for row in self._fed_rows[1:]), token]
            for start in range(self._lookahead.first_verified, len(last.tokens), self._lookahead.ngram - 1):
                rows = range(start, start + self._lookahead.ngram - 1)[: len(fed)]
                if [last.tokens[row] for row in rows] == fed:
                    self._fed_rows, self.accepted = [0, *rows], self.accepted + 1
                    return last.logits[rows[-1]]
        logits = self._call(False, self._guesser.tree(token), self._lookahead.parents, 1).logits
        self._guesser.learn(logits.argmax(1).tolist())
        return logits[0]

    def _call(self, is_prefill: bool, tokens: list[int], parents: Sequence[int], fed: int) -> _Call:
        """The first `fed` rows join the conversation."""
        model, positions = self.model, list[int]()
        past = self._arranged(model.context - len(parents)) if len(parents) < model.context else []
        filled, windows = past[0].filled if past else slice(0), [None, model.window][: 1 + model.takes_window_mask]
        for parent in parents:
            positions.append(positions[parent] + 1 if parent >= 0 else self.position)
        logits, new = model.call(
            is_prefill,
            tokens + [0] * (len(parents) - len(tokens)),
            [attention_mask(parents, model.context, filled, model.mask_dtype, window) for window in windows],
            positions,
            [cache.window for cache in past],
        )
        self._last, self._fed_rows = _Call(is_prefill, tokens, logits, new), list(range(fed))
        return self._last

    def _arranged(self, width: int) -> list[KvUpdater]:
        """Keys and values in windows of `width`. They are copied only when the graph changes."""
        model, before = self.model, self._past
        if not before or before[0].width != width:
            self._past = [
                self._updater((1, model.heads, *(size, width)[::order]), model.cache_dtype, axis)
                for order, axis in zip((1, -1), TOKEN_AXES, strict=True)
                for size in model.head_dims
            ]
            for cache, old in zip(self._past, before, strict=False):
                cache.append(old.contents)
        for cache, new in zip(self._past, self._last.new if self._last else [], strict=False):
            cache.append(new.take(self._fed_rows, cache.axis))
        return self._past
