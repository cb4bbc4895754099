"""Rounding a model one linear after another, each fitted to what the rounded ones before it really give.

The calibration text runs through two copies of a layer at a time: the float one, and the one being rounded.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pteline.model.decoder import AfterAttention, BeforeAttention, Parts, causal_attention
from pteline.model.rope import cos_sin, frequencies
from pteline.model.spec import EMBEDDING, FINAL_NORM, HEAD, layer_name
from pteline.quant.encodings import Encodings
from pteline.quant.gptq import corrected, round_with_feedback
from pteline.quant.methods import Methods
from pteline.quant.rounding import dequantize, round_weight

Rounded = dict[str, tuple[Tensor, Tensor]]  # codes and scales, by part


@dataclass(frozen=True)
class Block:
    name: str
    rounded: Rounded
    error: float  # of the residual after it, as a share of each token's power


@dataclass
class _Moments:
    """Weighted means over tokens, of x xᵀ and of y xᵀ."""

    inputs: Tensor
    cross: Tensor


@torch.no_grad()
def round_blocks(parts: Parts, encodings: Encodings, methods: Methods, windows: list[list[int]]) -> Iterator[Block]:
    rounder = _Rounder(parts, encodings, methods)
    yield rounder.embed(windows)
    for index in range(parts.spec.num_hidden_layers):
        yield rounder.layer(index)
    yield rounder.head()


class _Rounder:
    def __init__(self, parts: Parts, encodings: Encodings, methods: Methods) -> None:
        self.parts, self.grids, self.methods = parts, encodings.weights, methods
        self.exact: list[Tensor] = []  # each window's residual in the float model
        self.actual: list[Tensor] = []  # and in the rounded one
        self.rounded: Rounded = {}

    def embed(self, windows: list[list[int]]) -> Block:
        table, batches = self.parts.weight(EMBEDDING), [torch.tensor([window]) for window in windows]
        self.exact = [table[tokens] for tokens in batches]
        if EMBEDDING in self.grids:
            self.rounded[EMBEDDING] = round_weight(table, self.grids[EMBEDDING])
            table = dequantize(*self.rounded[EMBEDDING])
        self.actual = [table[tokens] for tokens in batches]
        return self._finish(EMBEDDING)

    def layer(self, index: int) -> Block:
        layer, before, after = layer_name(index), BeforeAttention(self.parts, index), AfterAttention(self.parts, index)
        cos, sin = cos_sin(frequencies(self.parts.spec), torch.arange(max(x.shape[1] for x in self.exact)))

        def attend(x: Tensor) -> Tensor:
            return causal_attention(*before(x, cos[:, : x.shape[1]], sin[:, : x.shape[1]])).flatten(2)

        # The float stream always goes first, since rounding replaces a linear's weight.
        following = [x + after.o_proj(attend(x)) for x in self.exact]
        self._round_readers(
            before.norm, {f"{layer}.attn.{n}": getattr(before, n) for n in ("q_proj", "k_proj", "v_proj")}
        )
        self._round_writer(f"{layer}.attn.o_proj", after.o_proj, [attend(x) for x in self.actual], following)
        following = [x + after.down_proj(after.gated(x)) for x in self.exact]
        self._round_readers(after.norm, {f"{layer}.mlp.{n}": getattr(after, n) for n in ("gate_proj", "up_proj")})
        self._round_writer(f"{layer}.mlp.down_proj", after.down_proj, [after.gated(x) for x in self.actual], following)
        return self._finish(layer)

    def head(self) -> Block:
        self._round_readers(self.parts.norm(FINAL_NORM), {HEAD: self.parts.linear(HEAD)})
        return self._finish(HEAD)

    def _round_readers(self, norm: torch.nn.Module, linears: Mapping[str, Any]) -> None:
        """Linears that read the residual should give what they give in the float model."""
        moments = _moments((norm(x), norm(y), None) for x, y in zip(self.actual, self.exact, strict=True))
        for name, linear in linears.items():
            self._round(name, linear, moments.inputs, linear.weight @ moments.cross)

    def _round_writer(self, name: str, linear: Any, inputs: Sequence[Tensor], exact: list[Tensor]) -> None:
        """A linear that adds to the residual should bring it to the float model's, `exact`."""
        bias = 0 if linear.bias is None else linear.bias
        # The next norm divides a token's error by the token's size.
        triples = zip(inputs, self.actual, exact, strict=True)
        moments = _moments((x, y - start - bias, _power(y).rsqrt()) for x, start, y in triples)
        self._round(name, linear, moments.inputs, moments.cross)
        self.exact, self.actual = exact, [start + linear(x) for start, x in zip(self.actual, inputs, strict=True)]

    def _round(self, name: str, linear: Any, moments: Tensor, wanted: Tensor) -> None:
        if (grid := self.grids.get(name)) is None:
            return
        tokens = sum(x.shape[1] for x in self.actual)
        weight = corrected(linear.weight, moments, wanted, tokens) if self.methods.correct else linear.weight
        if self.methods.feedback:
            refinements = self.methods.refinements if grid.bits == 4 else 0
            self.rounded[name] = round_with_feedback(weight, grid, moments, tokens, refinements)
        else:
            self.rounded[name] = round_weight(weight, grid, moments.diagonal())
        linear.weight = dequantize(*self.rounded[name])

    def _finish(self, name: str) -> Block:
        errors = [(_power(x - y) / _power(y)).flatten() for x, y in zip(self.actual, self.exact, strict=True)]
        block = Block(name, self.rounded, float(torch.cat(errors).mean()))
        self.rounded = {}
        return block


def _power(x: Tensor) -> Tensor:
    return x.square().mean(-1, keepdim=True) + 1e-12


def _moments(samples: Iterable[tuple[Tensor, Tensor, Tensor | None]]) -> _Moments:
    inputs, cross, count = torch.tensor(0.0), torch.tensor(0.0), 0
    for x, y, weight in samples:
        x, y = (x[0], y[0]) if weight is None else ((x * weight)[0], (y * weight)[0])
        inputs, cross, count = inputs + x.T @ x, cross + y.T @ x, count + len(x)
    return _Moments(inputs / count, cross / count)
