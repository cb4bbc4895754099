"""The decoder as the NPU runs it, written once against `Ops`. One kind of `Ops` simulates it, another compiles it.

Every tensor is [1, 1, tokens, channels], linears are 1x1 convolutions, and attention is split by head, which is the
form that the NPU runs fastest. Rotation has folded the weight of each norm before a linear into that linear.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor

from pteline.model.rope import cos_sin, frequencies
from pteline.model.spec import FINAL_NORM, HEAD, Attention, ModelSpec, Rope, layer_name
from pteline.quant.encodings import CacheNorm

T = TypeVar("T")

MASK = "mask"
ROPE = "rope"
LOGITS = "logits"


@dataclass(frozen=True)
class Cut:
    """The piece of a linear that one convolution computes."""

    rows: slice | list[int] = field(default_factory=lambda: slice(None))
    columns: list[int] | None = None  # a piece with only some columns has no bias
    silenced: Sequence[int] = ()  # rows that give zero
    factor: float | Tensor = 1.0  # one for all rows, or one for each
    shift: Tensor | None = None  # added to each row's result, after the factor

    def of(self, tensor: Tensor) -> Tensor:
        """Of a weight or a bias, before the factor."""
        if self.silenced:
            tensor = tensor.index_fill(0, torch.tensor(self.silenced), 0)
        return tensor[self.rows] if self.columns is None else tensor[self.rows][:, self.columns]

    def of_weight(self, weight: Tensor) -> Tensor:
        is_plain = isinstance(self.factor, float) and self.factor == 1
        return self.of(weight) if is_plain else self.of(weight) * torch.as_tensor(self.factor).view(-1, 1)

    def of_bias(self, bias: Tensor | None) -> Tensor | None:
        if bias is None or self.columns:
            return self.shift
        return self.of(bias) * self.factor + (0 if self.shift is None else self.shift)


WHOLE = Cut()


class Ops(Protocol[T]):
    """`name` is the result's entry in the table of encodings. Operations without one keep their input's encoding."""

    outliers: Mapping[str, list[int]]
    cache_norms: Mapping[str, CacheNorm]

    def embed(self, name: str, tokens: T) -> T: ...

    def enter(self, name: str, x: T) -> T:
        """From a runner's float32 into the graph's arithmetic."""

    def leave(self, x: T) -> T: ...

    def rows(self, name: str, table: Tensor, positions: T | None) -> T:
        """The rows of a constant table at `positions`, or all of them."""

    def linear(self, name: str, x: T, part: str, cut: Cut = WHOLE) -> T: ...

    def normalize(self, name: str, x: T) -> T: ...

    def weight(self, part: str) -> Tensor: ...

    def scale(self, name: str, x: T, factors: Tensor) -> T:
        """Times a constant: one for each channel, or one for all."""

    def saturate(self, name: str, x: T, factor: float, reach: float) -> T:
        """Times a constant. What then lies beyond `reach` may be cut off, anywhere from there on."""

    def hide(self, mask: T, positions: T | None, limits: Tensor) -> T:
        """Hides a column from a token whose position has reached the limit. Without positions, all are 0."""

    def add(self, name: str, a: T, b: T) -> T: ...

    def multiply(self, name: str, a: T, b: T) -> T: ...

    def matmul(self, name: str, a: T, b: T) -> T: ...

    def sigmoid(self, name: str, x: T) -> T: ...

    def tanh(self, name: str, x: T) -> T: ...

    def gelu(self, name: str, x: T) -> T: ...

    def softmax(self, name: str, x: T) -> T: ...

    def convert(self, name: str, x: T) -> T: ...

    def split(self, x: T, count: int, axis: int) -> Sequence[T]: ...

    def concat(self, parts: Sequence[T], axis: int) -> T: ...

    def reshape(self, x: T, *shape: int) -> T: ...

    def transpose(self, x: T, order: Sequence[int] = (0, 1, 3, 2)) -> T: ...


@dataclass(frozen=True)
class Cache(Generic[T]):
    keys: T  # [1, heads, head_dim, tokens]
    values: T  # [1, heads, tokens, head_dim]


@dataclass(frozen=True)
class Placement(Generic[T]):
    """Where a call's tokens stand: what each may see, and its rotary angles."""

    mask: T
    cos: T
    signed_sin: T


Placements = Mapping[Attention, Placement[T]]


def residual_name(layer: int) -> str:
    """The input of a layer, and so the edge between two shards."""
    return f"residual.{layer}"


def cache_names(layer: int) -> Cache[str]:
    return Cache(f"{layer_name(layer)}.attn.k_cache", f"{layer_name(layer)}.attn.v_cache")


def place(
    ops: Ops[T], spec: ModelSpec, layers: range, length: int, context: int, mask: T, positions: T | None
) -> Placements[T]:
    """Each shard works these out for itself, so nothing but the residual crosses an edge."""
    kinds = list(dict.fromkeys(spec.attention[index] for index in layers))
    ropes = dict.fromkeys(kind.rope for kind in kinds)
    angles = {rope: _angles(ops, rope, spec.head_dim, context, positions) for rope in ropes}
    windows = dict.fromkeys(kind.window_within(context) for kind in kinds)
    masks = {w: _windowed(ops, w, length, context, mask, positions) if w else mask for w in windows}
    return {kind: Placement(masks[kind.window_within(context)], *angles[kind.rope]) for kind in kinds}


def _angles(ops: Ops[T], rope: Rope | None, head_dim: int, context: int, positions: T | None) -> tuple[T, T]:
    cos, sin = (table.view(context, -1) for table in cos_sin(frequencies(rope, head_dim), torch.arange(context)))
    signs = torch.tensor([-1.0, 1.0]).repeat_interleave(head_dim // 2)
    return ops.rows(ROPE, cos, positions), ops.rows(ROPE, sin * signs, positions)


def _windowed(ops: Ops[T], window: int, length: int, context: int, mask: T, positions: T | None) -> T:
    """Under smart_mask a column of the past holds the position of its number. The call's own tokens are a band."""
    rows = length if window < length else 1
    past, own = torch.arange(context - length) + window, torch.full((rows, length), context).triu(1 - window)
    return ops.hide(mask, positions, torch.cat([past.expand(rows, -1), own], 1))


def run_layers(
    ops: Ops[T], spec: ModelSpec, layers: range, x: T, placements: Placements[T], past: Sequence[Cache[T]]
) -> tuple[T, list[Cache[T]]]:
    """To logits or a residual, and each layer's new keys and values. `past` may be empty.

    The first layer takes tokens, or embeddings [1, tokens, channels] if the model has an encoder.
    """
    if layers.start == 0 and spec.encoder:
        x = ops.reshape(ops.enter(residual_name(0), x), 1, 1, -1, spec.hidden_size)
    elif layers.start == 0:
        x = ops.embed(residual_name(0), x)
    caches = []
    for number, index in enumerate(layers):
        x, cache = run_layer(ops, spec, index, x, placements, past[number] if past else None)
        caches.append(cache)
    return run_head(ops, spec, x) if layers.stop == spec.num_hidden_layers else x, caches


def run_head(ops: Ops[T], spec: ModelSpec, x: T) -> T:
    normed, cap = ops.normalize(FINAL_NORM, x), spec.final_logit_softcapping
    if not cap:
        return ops.linear(LOGITS, normed, HEAD)
    uncapped = ops.linear(f"{HEAD}.uncapped", normed, HEAD, Cut(factor=1 / cap))
    return ops.scale(LOGITS, ops.tanh(f"{HEAD}.tanh", uncapped), torch.tensor([cap]))


def run_layer(
    ops: Ops[T], spec: ModelSpec, index: int, x: T, placements: Placements[T], past: Cache[T] | None
) -> tuple[T, Cache[T]]:
    attn, mlp, placement = f"{layer_name(index)}.attn", f"{layer_name(index)}.mlp", placements[spec.attention[index]]
    attended, cache = _attention(ops, spec, index, ops.normalize(f"{attn}.norm", x), placement, past)
    added = ops.linear(f"{attn}.o_proj", attended, f"{attn}.o_proj")
    x = ops.add(f"{attn}.residual", x, _post_norm(ops, attn, added) if spec.post_norms else added)
    normed = ops.normalize(f"{mlp}.norm", x)
    # In a few layers a few channels reach thousands on the first token, and would leave the others two or three steps
    # of a 16-bit range. They go through a small MLP of their own.
    outliers = ops.outliers.get(mlp, [])
    added = _mlp(ops, spec, mlp, mlp, normed, Cut(silenced=outliers), WHOLE)
    if outliers:
        ordinary, added = added, _mlp(ops, spec, f"{mlp}.outliers", mlp, normed, Cut(outliers), Cut(columns=outliers))
        if spec.post_norms:
            added = ops.add(f"{mlp}.sum", ordinary, added)
        else:
            x = ops.add(f"{mlp}.residual", x, ordinary)
    return ops.add(residual_name(index + 1), x, _post_norm(ops, mlp, added) if spec.post_norms else added), cache


def _post_norm(ops: Ops[T], half: str, x: T) -> T:
    name = f"{half}.post_norm"
    return ops.scale(name, ops.normalize(f"{name}.unit", x), ops.weight(name))


def _mlp(ops: Ops[T], spec: ModelSpec, name: str, mlp: str, x: T, inward: Cut, outward: Cut) -> T:
    gate, up = (ops.linear(f"{name}.{part}", x, f"{mlp}.{part}", inward) for part in ("gate_proj", "up_proj"))
    if spec.activation == "silu":
        opened = ops.multiply(f"{name}.silu", gate, ops.sigmoid(f"{name}.sigmoid", gate))
    else:
        opened = ops.gelu(f"{name}.gelu", gate)
    return ops.linear(f"{name}.down_proj", ops.multiply(f"{name}.gated", opened, up), f"{mlp}.down_proj", outward)


def _attention(
    ops: Ops[T], spec: ModelSpec, index: int, x: T, placement: Placement[T], past: Cache[T] | None
) -> tuple[T, Cache[T]]:
    attn, names, width = f"{layer_name(index)}.attn", cache_names(index), spec.head_dim
    cap, heads = spec.attn_logit_softcapping, range(spec.num_key_value_heads)
    # The scales of a normalised cache are folded into the projections, and only its centres take operators.
    is_normed = names.keys in ops.cache_norms
    (key_centers, key_scales), (value_centers, value_scales) = (
        _by_head(ops.cache_norms.get(name), len(heads), width) for name in (names.keys, names.values)
    )

    def project(name: str, part: str, head: int, factor: Tensor, shift: Tensor | None = None) -> T:
        rows = slice(head * width, (head + 1) * width)
        if part == "v" or not spec.qk_norm:
            return ops.linear(name, x, f"{attn}.{part}_proj", Cut(rows, factor=factor, shift=shift))
        unit = ops.normalize(f"{name}.unit", ops.linear(f"{name}.raw", x, f"{attn}.{part}_proj", Cut(rows)))
        return ops.scale(name, unit, ops.weight(f"{attn}.{part}_norm") * factor)

    def score(name: str, query: T, key: T) -> T:
        if not cap:
            return ops.matmul(f"{name}.scores", query, key)
        bounded = ops.tanh(f"{name}.tanh", ops.matmul(f"{name}.uncapped", query, key))
        return ops.scale(f"{name}.scores", bounded, torch.tensor([cap]))

    def rotate(name: str, head: T) -> T:
        swapped = ops.concat(ops.split(head, 2, axis=3)[::-1], axis=3)
        return ops.add(name, ops.multiply(name, head, placement.cos), ops.multiply(name, swapped, placement.signed_sin))

    def stored_key(head: int) -> T:
        key = rotate(f"{attn}.k", project(f"{attn}.k", "k", head, 1 / key_scales[head]))
        if is_normed:
            key = ops.add(f"{attn}.k", key, ops.rows(f"{attn}.k", -(key_centers / key_scales)[head, None], None))
        return ops.transpose(ops.convert(names.keys, key))

    def stored_value(head: int) -> T:
        shift = -(value_centers / value_scales)[head] if is_normed else None
        return ops.convert(names.values, project(f"{attn}.v", "v", head, 1 / value_scales[head], shift))

    keys, values = list(map(stored_key, heads)), list(map(stored_value, heads))
    new = Cache(ops.concat(keys, axis=1), ops.concat(values, axis=1))
    if past:
        keys = [ops.concat(pair, axis=3) for pair in zip(ops.split(past.keys, len(heads), 1), keys, strict=True)]
        values = [ops.concat(pair, axis=2) for pair in zip(ops.split(past.values, len(heads), 1), values, strict=True)]

    attended = []
    for head in range(spec.num_attention_heads):
        name, group = f"{attn}.heads.{head}", head * len(heads) // spec.num_attention_heads
        query = rotate(f"{name}.q", project(f"{name}.q", "q", head, key_scales[group] * width**-0.5 / (cap or 1)))
        masked = ops.add(f"{name}.masked", score(name, query, keys[group]), placement.mask)
        attended.append(ops.matmul(f"{attn}.attended", ops.softmax(f"{name}.softmax", masked), values[group]))
    result, readers = ops.concat(attended, axis=3), spec.num_attention_heads // len(heads)
    if is_normed:  # softmax's weights sum to one, so the centre comes back whole
        scales, centers = (each.repeat_interleave(readers, 0).view(1, -1) for each in (value_scales, value_centers))
        result = ops.scale(f"{attn}.restored", result, scales[0])
        result = ops.add(f"{attn}.restored", result, ops.rows(f"{attn}.restored", centers, None))
    return result, new


def _by_head(norm: CacheNorm | None, heads: int, width: int) -> tuple[Tensor, Tensor]:
    """Return centres and scales, each [heads, width]."""
    if norm is None:
        return torch.zeros(heads, width), torch.ones(heads, width)
    return torch.tensor(norm.center).view(heads, width), torch.tensor(norm.scale).view(heads, width)
