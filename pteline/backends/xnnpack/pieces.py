"""The stateless pieces of the decoder that each become one delegate call.

A piece reaches from one layer's attention to the next layer's, so a model of N layers makes N + 2 or N + 3 calls, and
the file is the same however many shards it was lowered in.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from pteline.model.decoder import AfterAttention, BeforeAttention, Head, Parts
from pteline.model.spec import EMBEDDING_MIX, ModelSpec

# A delegate resizes itself to its inputs at every call, so tracing with a fixed count gives the same bytes as tracing
# with a symbolic one, in under half the time, and any prefill length can use them.
_TRACED_TOKENS = 128


@dataclass(frozen=True)
class Piece:
    """`entry` follows a shared table; `first` precedes layer 0's attention; `middle` and `last` follow `layer`'s."""

    kind: Literal["entry", "first", "middle", "last", "head"]
    layer: int

    @property
    def name(self) -> str:
        return f"{self.kind}-{self.layer}"

    def module(self, parts: Parts) -> nn.Module:
        if self.kind == "entry":
            return parts.linear(EMBEDDING_MIX)
        if self.kind == "first":
            return BeforeAttention(parts, self.layer)
        if self.kind == "middle":
            return _BetweenAttentions(parts, self.layer)
        return AfterAttention(parts, self.layer) if self.kind == "last" else Head(parts)

    def input_shapes(self, spec: ModelSpec) -> list[tuple[int, ...]]:
        """Shapes for one token. Axis 1 counts tokens, and is dynamic in every piece but the head."""
        residual, attended, rope = _residual(spec), _heads(spec, spec.num_attention_heads), _heads(spec, 1)
        if self.kind == "head":
            return [(1, spec.hidden_size)]
        return {
            "entry": [residual],
            "first": [residual, rope, rope],
            "middle": [residual, attended, rope, rope],
            "last": [residual, attended],
        }[self.kind]

    def output_shapes(self, spec: ModelSpec) -> list[tuple[int, ...]]:
        keys = _heads(spec, spec.num_key_value_heads)
        qkv = [_heads(spec, spec.num_attention_heads), keys, keys]
        if self.kind == "head":
            return [(1, spec.vocab_size)]
        return {"first": qkv, "middle": [_residual(spec), *qkv]}.get(self.kind, [_residual(spec)])

    def example_inputs(self, spec: ModelSpec) -> tuple[Tensor, ...]:
        shapes = self.input_shapes(spec)
        if self.kind != "head":
            shapes = [(1, _TRACED_TOKENS, *shape[2:]) for shape in shapes]
        return tuple(map(torch.zeros, shapes))


def pieces_of(parts: Parts, layers: range) -> list[Piece]:
    final = parts.spec.num_hidden_layers - 1
    pieces = [Piece("entry", 0)] * parts.has(EMBEDDING_MIX) + [Piece("first", 0)] if layers.start == 0 else []
    pieces += [Piece("middle", layer) for layer in layers if layer < final]
    return [*pieces, Piece("last", final), Piece("head", final)] if final in layers else pieces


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
