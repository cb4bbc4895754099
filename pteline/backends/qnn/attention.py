"""Attention on the NPU, one head at a time, over the cache that the runner holds."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pteline.backends.qnn.ops import ROPE, Cache, Cut, Ops, cache_names
from pteline.ir.graph import Node
from pteline.ir.rope import angles
from pteline.quant.encodings import CacheNorm

Head = Callable[[str, Cut], Any]  # computes some rows of the queries, keys or values, under a name


@dataclass(frozen=True)
class Placement:
    """Where a call's tokens stand: what each attention may see, and the cosines and signed sines of each angle."""

    masks: Mapping[str, Any]
    tables: Mapping[str, tuple[Any, Any]]


def place(ops: Ops[Any], nodes: Iterable[Node], length: int, context: int, mask: Any, positions: Any) -> Placement:
    """Each shard works this out for itself, so nothing but the residual crosses an edge."""
    nodes = list(nodes)
    tables = {node.name: _tables(ops, node, context, positions) for node in nodes if node.op == "angles"}
    windows = {node.name: node.attention.within(context).window for node in nodes if node.op == "attention"}
    masks = {
        w: _windowed(ops, w, length, context, mask, positions) if w else mask for w in dict.fromkeys(windows.values())
    }
    return Placement({name: masks[window] for name, window in windows.items()}, tables)


def _tables(ops: Ops[Any], node: Node, context: int, positions: Any) -> tuple[Any, Any]:
    table = angles(torch.arange(context), **node.settings).view(context, -1)
    signs = torch.tensor([-1.0, 1.0]).repeat_interleave(table.shape[1] // 2)
    return ops.rows(ROPE, table.cos(), positions), ops.rows(ROPE, table.sin() * signs, positions)


def _windowed(ops: Ops[Any], window: int, length: int, context: int, mask: Any, positions: Any) -> Any:
    """Under smart_mask a column of the past holds the position of its number. The call's own tokens are a band."""
    rows = length if window < length else 1
    past, own = torch.arange(context - length) + window, torch.full((rows, length), context).triu(1 - window)
    return ops.hide(mask, positions, torch.cat([past.expand(rows, -1), own], 1))


def attend(
    ops: Ops[Any], node: Node, placement: Placement | None, past: Cache[Any] | None, q: Head, k: Head, v: Head
) -> tuple[Any, Cache[Any] | None]:
    """Return the heads' results side by side, and the new keys and values if there is a cache."""
    layer, attn, names, width = node.attention, node.scope, cache_names(node.scope), node.attention.key_size

    def rows(head: int) -> slice:
        return slice(head * width, (head + 1) * width)

    def without_cache(name: str, head: int) -> Any:
        """These names give its tensors the kinds of range that a decoder's have."""
        query = q(f"{name}.q", Cut(rows(head), factor=layer.scale))
        key, value = (
            ops.convert(to, x(of, Cut(rows(head))))
            for x, of, to in ((k, f"{attn}.k", names.keys), (v, f"{attn}.v", names.values))
        )
        scores = ops.matmul(f"{name}.masked", query, ops.transpose(key))
        return ops.matmul(node.name, ops.softmax(f"{name}.softmax", scores), value)

    if not (layer.is_causal and placement):
        return ops.concat([without_cache(f"{attn}.heads.{head}", head) for head in range(layer.heads)], axis=3), None

    # The scales of a normalised cache are folded into the projections, and only its centres take operators.
    is_normed, heads, readers = names.keys in ops.cache_norms, range(layer.kv_heads), layer.heads // layer.kv_heads
    (key_centers, key_scales), (value_centers, value_scales) = (
        _by_head(ops.cache_norms.get(name), len(heads), width) for name in (names.keys, names.values)
    )

    def score(name: str, query: Any, key: Any) -> Any:
        if not layer.cap:
            return ops.matmul(f"{name}.scores", query, key)
        bounded = ops.tanh(f"{name}.tanh", ops.matmul(f"{name}.uncapped", query, key))
        return ops.scale(f"{name}.scores", bounded, torch.tensor([layer.cap]))

    def stored_key(head: int) -> Any:
        key = k(f"{attn}.k", Cut(rows(head), factor=1 / key_scales[head]))
        if is_normed:
            key = ops.add(f"{attn}.k", key, ops.rows(f"{attn}.k", -(key_centers / key_scales)[head, None], None))
        return ops.transpose(ops.convert(names.keys, key))

    def stored_value(head: int) -> Any:
        shift = -(value_centers / value_scales)[head] if is_normed else None
        return ops.convert(names.values, v(f"{attn}.v", Cut(rows(head), factor=1 / value_scales[head], shift=shift)))

    keys, values = list(map(stored_key, heads)), list(map(stored_value, heads))
    new = Cache(ops.concat(keys, axis=1), ops.concat(values, axis=1))
    if past:
        keys = [ops.concat(pair, axis=3) for pair in zip(ops.split(past.keys, len(heads), 1), keys, strict=True)]
        values = [ops.concat(pair, axis=2) for pair in zip(ops.split(past.values, len(heads), 1), values, strict=True)]

    attended = []
    for head in range(layer.heads):
        name, group = f"{attn}.heads.{head}", head // readers
        query = q(f"{name}.q", Cut(rows(head), factor=key_scales[group] * layer.scale / (layer.cap or 1)))
        masked = ops.add(f"{name}.masked", score(name, query, keys[group]), placement.masks[node.name])
        attended.append(ops.matmul(node.name, ops.softmax(f"{name}.softmax", masked), values[group]))
    result = ops.concat(attended, axis=3)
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
