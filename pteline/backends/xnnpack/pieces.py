"""The stateless pieces of the decoder that each become one delegate call.

A piece reaches from one layer's attention to the next layer's, so a model of N layers makes N + 2 calls, and the
file is the same however many shards it was lowered in.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from pteline.model.decoder import AfterAttention, BeforeAttention, Head, Parts
from pteline.model.spec import ModelSpec


@dataclass(frozen=True)
class Piece:
    """`first` precedes layer 0's attention; `middle` and `last` follow the attention of `layer`."""

    kind: Literal["first", "middle", "last", "head"]
    layer: int

    @property
    def name(self) -> str:
        return f"{self.kind}-{self.layer}"

    def module(self, parts: Parts) -> nn.Module:
        if self.kind == "first":
            return BeforeAttention(parts, self.layer)
        if self.kind == "middle":
            return _BetweenAttentions(parts, self.layer)
        return AfterAttention(parts, self.layer) if self.kind == "last" else Head(parts)

    def input_shapes(self, spec: ModelSpec) -> list[tuple[int, ...]]:
        """Shapes for one token. Axis 1 counts tokens, and is dynamic in every piece but the head."""
        residual, attended, rope = _residual(spec), _heads(spec, spec.num_attention_heads), _heads(spec, 1)
        return {
            "first": [residual, rope, rope],
            "middle": [residual, attended, rope, rope],
            "last": [residual, attended],
            "head": [(1, spec.hidden_size)],
        }[self.kind]

    def output_shapes(self, spec: ModelSpec) -> list[tuple[int, ...]]:
        keys = _heads(spec, spec.num_key_value_heads)
        qkv = [_heads(spec, spec.num_attention_heads), keys, keys]
        return {
            "first": qkv,
            "middle": [_residual(spec), *qkv],
            "last": [_residual(spec)],
            "head": [(1, spec.vocab_size)],
        }[self.kind]

    def example_inputs(self, spec: ModelSpec, chunk: int) -> tuple[tuple[Tensor, ...], tuple[object, ...] | None]:
        """Inputs to trace with, and their dynamic shapes."""
        if self.kind == "head":
            return tuple(torch.zeros(shape) for shape in self.input_shapes(spec)), None
        tokens = token_dimension(chunk)
        inputs = tuple(torch.zeros(1, tokens.max, *shape[2:]) for shape in self.input_shapes(spec))
        return inputs, tuple({1: tokens} for _ in inputs)


def pieces_of(spec: ModelSpec, layers: range) -> list[Piece]:
    final = spec.num_hidden_layers - 1
    pieces = [Piece("first", 0)] if layers.start == 0 else []
    pieces += [Piece("middle", layer) for layer in layers if layer < final]
    return [*pieces, Piece("last", final), Piece("head", final)] if final in layers else pieces


def token_dimension(chunk: int) -> torch.export.Dim:
    # Tracing treats a size of 1 as a constant.
    return torch.export.Dim("tokens", min=1, max=max(chunk, 2))


class _BetweenAttentions(nn.Module):
    def __init__(self, parts: Parts, layer: int) -> None:
        super().__init__()
        self.after = AfterAttention(parts, layer)
        self.before = BeforeAttention(parts, layer + 1)

    def forward(self, x: Tensor, attended: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        x = self.after(x, attended)
        return x, *self.before(x, cos, sin)


def _residual(spec: ModelSpec) -> tuple[int, ...]:
    return (1, 1, spec.hidden_size)


def _heads(spec: ModelSpec, count: int) -> tuple[int, ...]:
    return (1, 1, count, spec.head_dim)
