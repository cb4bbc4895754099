"""Idefics3's vision encoder as the NPU runs it, against the same `Ops` as the decoder.

The residual's first channel, which would hold the mean, is never written. So the NPU's RMS norm is its layer norm.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch

from pteline.backends.qnn.graph import Cut, Ops, cache_names, residual_name
from pteline.model.encoder import encoder_of
from pteline.model.encoder_parts import POSITIONS, PROJECTOR, PROJECTOR_OUT, STEM_FIRST
from pteline.model.encoder_spec import EncoderSpec
from pteline.model.spec import ModelSpec, layer_name

T = TypeVar("T")

PIXELS = "pixels"

_SLOPE = 2 * math.sqrt(2 / math.pi)
_FACTOR = (0.044715 * _SLOPE) ** (1 / 3)
_SATURATED = 4.5  # from here on, the sigmoid is 0 or 1 to 16 bits


def with_encoders_norms(spec: ModelSpec) -> ModelSpec:
    """`Ops` read the norms' epsilon from the decoder's field."""
    return spec.model_copy(update={"rms_norm_eps": encoder_of(spec).layer_norm_eps})


def encoder_stages(ops: Ops[T], spec: EncoderSpec) -> list[Callable[[T], T]]:
    """In turn they take a normalised tile [1, 3, side, side] to embeddings [1, tokens, width]."""
    layers = (partial(_layer, ops, spec, index) for index in range(spec.num_hidden_layers))
    return [partial(_stem, ops, spec), *layers, partial(_projector, ops, spec)]


def _squares(ops: Ops[T], x: T, count: int, size: int) -> T:
    """Of a grid with `count` squares a side, each `size` positions a side."""
    return ops.reshape(ops.transpose(ops.reshape(x, count, size, count, -1), (0, 2, 1, 3)), 1, 1, count * count, -1)


def _stem(ops: Ops[T], spec: EncoderSpec, tile: T) -> T:
    patches = _squares(ops, ops.transpose(ops.enter(PIXELS, tile), (0, 2, 3, 1)), spec.side, spec.patch_size)
    positions = ops.rows(POSITIONS, ops.weight(POSITIONS), None)
    return ops.add(residual_name(0), ops.linear(STEM_FIRST, patches, STEM_FIRST), positions)


def _layer(ops: Ops[T], spec: EncoderSpec, index: int, x: T) -> T:
    attn, mlp = f"{layer_name(index)}.attn", f"{layer_name(index)}.mlp"
    normed = ops.normalize(f"{attn}.norm", x)
    attended = ops.concat([_head(ops, spec, index, head, normed) for head in range(spec.num_attention_heads)], axis=3)
    x = ops.add(f"{attn}.residual", x, ops.linear(f"{attn}.o_proj", attended, f"{attn}.o_proj"))
    inner = _gelu(ops, mlp, ops.linear(f"{mlp}.up_proj", ops.normalize(f"{mlp}.norm", x), f"{mlp}.up_proj"))
    return ops.add(residual_name(index + 1), x, ops.linear(f"{mlp}.down_proj", inner, f"{mlp}.down_proj"))


def _gelu(ops: Ops[T], mlp: str, x: T) -> T:
    """The tanh form, as x sigmoid(y (y² + c)).

    The NPU's own operator is off by up to 0.002, alike in every channel. In SmolVLM that sums to 7% of an embedding.
    """
    y = ops.saturate(f"{mlp}.scaled", x, _FACTOR, _FACTOR * _SATURATED)
    constant = ops.rows(f"{mlp}.constant", torch.tensor([[_SLOPE / _FACTOR]]), None)
    cubic = ops.multiply(f"{mlp}.cubic", y, ops.add(f"{mlp}.shifted", ops.multiply(f"{mlp}.square", y, y), constant))
    return ops.multiply(f"{mlp}.gelu", x, ops.sigmoid(f"{mlp}.sigmoid", cubic))


def _head(ops: Ops[T], spec: EncoderSpec, index: int, head: int, x: T) -> T:
    """It has no cache and no mask. Their names give its tensors the kinds of range that the decoder's have."""
    attn, names = f"{layer_name(index)}.attn", cache_names(index)
    name, rows = f"{attn}.heads.{head}", slice(head * spec.head_dim, (head + 1) * spec.head_dim)
    query = ops.linear(f"{name}.q", x, f"{attn}.q_proj", Cut(rows, factor=spec.head_dim**-0.5))
    keys = ops.convert(names.keys, ops.linear(f"{attn}.k", x, f"{attn}.k_proj", Cut(rows)))
    values = ops.convert(names.values, ops.linear(f"{attn}.v", x, f"{attn}.v_proj", Cut(rows)))
    scores = ops.matmul(f"{name}.masked", query, ops.transpose(keys))
    return ops.matmul(f"{attn}.attended", ops.softmax(f"{name}.softmax", scores), values)


def _projector(ops: Ops[T], spec: EncoderSpec, x: T) -> T:
    merged = _squares(ops, ops.normalize(f"{PROJECTOR}.norm", x), spec.side // spec.merge, spec.merge)
    return ops.leave(ops.reshape(ops.linear(PROJECTOR_OUT, merged, PROJECTOR_OUT), 1, spec.tokens, spec.output_size))
