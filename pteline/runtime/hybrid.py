"""Driving static graphs as qnn_llama_runner does: a prompt in padded chunks of N, then one token a call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy
import torch
from torch import Tensor

from pteline.errors import InputError
from pteline.runtime.contracts import check_room
from pteline.runtime.encoding import Encoder
from pteline.runtime.kv_updaters import Array, KvUpdater, SmartMask, along

HIDDEN = -65535.0  # in a float mask
TOKEN_AXES = (-1, -2)  # of keys, and of values

Method = Callable[[list[Tensor]], Sequence[Tensor]]


@dataclass(frozen=True)
class StaticModel:
    decode: Method
    prefill: Method | None
    prefill_length: int
    context: int
    layers: int
    heads: int
    head_dim: int
    token_dtype: str = "int32"
    mask_dtype: str = "float32"
    cache_dtype: str = "float32"
    logits_scale: float = 1.0
    logits_zero_point: int = 0
    takes_window_mask: bool = False
    window: int | None = None
    encoder: Encoder | None = None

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


def attention_mask(length: int, context: int, past: slice, dtype: str, window: int | None = None) -> Array:
    """[1, 1, length, context]. The past takes the first columns, and the call's own tokens the last `length`."""
    visible = numpy.zeros((1, 1, length, context), bool)
    visible[..., past] = True
    visible[..., context - length :] = numpy.tri(length, dtype=bool)
    if window:
        for row in range(length):
            seen = numpy.flatnonzero(visible[0, 0, row])
            visible[..., row, seen[:-window]] = False
    return as_mask(visible, dtype)


def as_mask(visible: Array, dtype: str) -> Array:
    shown, hidden = (0.0, HIDDEN) if dtype == "float32" else (numpy.iinfo(dtype).max, 0)
    return numpy.where(visible, shown, hidden).astype(dtype)


class HybridSession:
    def __init__(self, model: StaticModel, updater: type[KvUpdater], use_prefill: bool = True) -> None:
        if updater is not SmartMask and (model.window or model.context) < model.context:
            raise InputError(f"This file's window of {model.window} tokens needs the cache in place. Use smart_mask.")
        self.model = model
        self.context = model.context
        self.encoder = model.encoder
        self.position = 0
        self._updater = updater
        self._prefill = use_prefill and model.prefill is not None
        self._past: list[KvUpdater] = []
        # The last call's keys and values wait here, since the next call's graph decides the width of their window.
        self._newest: list[Array] = []

    @property
    def longest_stock_prompt(self) -> int:
        return (self._prefill and self.context - self.model.prefill_length) or self.context - 1

    def reset(self) -> None:
        self.position, self._past, self._newest = 0, [], []

    def feed(self, tokens: list[int]) -> Tensor:
        return self.feed_all(tokens, keep=1)[0]

    def feed_all(self, tokens: list[int], keep: int | None = None) -> Tensor:
        """The logits after each token, or after each of the last `keep`."""
        check_room(self.position + len(tokens), self.context)
        is_prompt, rows = self.position == 0 or len(tokens) > 1, []
        while tokens:
            # Near the end of the context the past outgrows the prefill graph's window.
            is_prefill = self._prefill and is_prompt and self.position <= self.context - self.model.prefill_length
            length = self.model.prefill_length if is_prefill else 1
            rows.append(self._call(is_prefill, length, tokens[:length])[-(keep or length) :].copy())
            tokens = tokens[length:]
        return self.model.dequantized(numpy.concatenate(rows)[-(keep or 0) :])

    def _call(self, is_prefill: bool, length: int, tokens: list[int]) -> Array:
        model, count = self.model, len(tokens)
        past = self._arranged(self.context - length) if length < self.context else []
        filled, windows = past[0].filled if past else slice(0), [None, model.window][: 1 + model.takes_window_mask]
        logits, new = model.call(
            is_prefill,
            tokens + [0] * (length - count),
            [attention_mask(length, self.context, filled, model.mask_dtype, window) for window in windows],
            range(self.position, self.position + length),
            [layer for cache in past for layer in cache.window],
        )
        halves = (new[: model.layers], new[model.layers :])
        self._newest = [
            along(numpy.stack(half), axis, slice(count)) for half, axis in zip(halves, TOKEN_AXES, strict=True)
        ]
        self.position += count
        return logits[:count]

    def _arranged(self, width: int) -> list[KvUpdater]:
        """Keys and values in windows of `width`. They are copied only when the graph changes."""
        model, before = self.model, self._past
        if not before or before[0].width != width:
            outer = (model.layers, 1, model.heads)
            shapes = ((*outer, model.head_dim, width), (*outer, width, model.head_dim))
            self._past = [self._updater(s, model.cache_dtype, axis) for s, axis in zip(shapes, TOKEN_AXES, strict=True)]
            for cache, old in zip(self._past, before, strict=False):
                cache.append(old.contents)
        for cache, new in zip(self._past, self._newest, strict=False):
            cache.append(new)
        return self._past
