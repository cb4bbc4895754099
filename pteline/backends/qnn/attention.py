"""Attention on the NPU, one head at a time, over the cache that the runner holds."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pteline.backends.qnn.ops import ROPE, Cache, Cut, Ops, cache_names
from pteline.ir.graph import Node
from pteline.ir.rope import angles

Head = Callable[[str, Cut], Any]  # computes some rows of the queries, keys or values, under a name


@dataclass(frozen=True)
class Placement:
    """Where a call's tokens stand: what each attention may see, and the cosines and signed sines of each angle."""

    masks: Mapping[str, Any]
    tables: Mapping[str, tuple[Any, Any]]
    positions: Any


def place(ops: Ops[Any], nodes: Iterable[Node], length: int, context: int, mask: Any, positions: Any) -> Placement:
    """Each shard works this out for itself, so nothing but the residual crosses an edge."""
    nodes = list(nodes)
    tables = {node.name: _tables(ops, node, context, positions) for node in nodes if node.op == "angles"}
    windows = {node.name: node.attention.within(context).window for node in nodes if node.op == "attention"}
    masks = {
        w: _windowed(ops, w, length, context, mask, positions) if w else mask for w in dict.fromkeys(windows.values())
    }
    return Placement({name: masks[window] for name, window in windows.items()}, tables, positions)


def _tables(ops: Ops[Any], node: Node, context: int, positions: Any) -> tuple[Any, Any]:
    table = angles(torch.arange(context), **node.settings).view(context, -1)
    signs = torch.tensor([-1.0, 1.0]).repeat_interleave(table.shape[1] // 2)
    return ops.rows(ROPE, table.cos(), positions), ops.rows(ROPE, table.sin() * signs, positions)


def _windowed(ops: Ops[Any], window: int, length: int, context: int, mask: Any, positions: Any) -> Any:
    """Under smart_mask a column of the past holds the position of its number. The call's own tokens are a band."""
    rows = length if window < length else 1
    past, own = torch.arange(context - length) + window, torch.full((rows, length), context).triu(1 - window)
    return ops.hide(mask, positions, torch.cat([past.expand(rows, -1), own], 1))


def attend_to_all(ops: Ops[Any], node: Node, q: Head, k: Head, v: Head) -> Any:
    """Return the heads' results side by side, without a cache. The names give tensors a decoder's kinds of range."""
    layer, names, results = node.attention, cache_names(attn := node.scope), []
    for head in range(layer.heads):
        name, rows = f"{attn}.heads.{head}", _rows(node, head)
        query = q(f"{name}.q", Cut(rows, factor=layer.scale))
        key, value = (
            ops.convert(names.keys, k(f"{attn}.k", Cut(rows))),
            ops.convert(names.values, v(f"{attn}.v", Cut(rows))),
        )
        scores = ops.matmul(f"{name}.masked", query, ops.transpose(key))
        results.append(ops.matmul(node.name, ops.softmax(f"{name}.softmax", scores), value))
    return ops.concat(results, axis=3)


def new_entries(ops: Ops[Any], node: Node, k: Head, v: Head) -> Cache[list[Any]]:
    """Return each head's keys and values as they are stored.

    The scales of a normalised cache are folded into the projections, and only its centres take operators.
    """
    attn, names, heads = node.scope, cache_names(node.scope), range(node.attention.kv_heads)
    is_normed, ((key_centers, key_scales), (value_centers, value_scales)) = (
        names.keys in ops.cache_norms,
        _norms(ops, node),
    )

    def stored_key(head: int) -> Any:
        key = k(f"{attn}.k", Cut(_rows(node, head), factor=1 / key_scales[head]))
        if is_normed:
            key = ops.add(f"{attn}.k", key, ops.rows(f"{attn}.k", -(key_centers / key_scales)[head, None], None))
        return ops.transpose(ops.convert(names.keys, key))

    def stored_value(head: int) -> Any:
        shift = -(value_centers / value_scales)[head] if is_normed else None
        cut = Cut(_rows(node, head), factor=1 / value_scales[head], shift=shift)
        return ops.convert(names.values, v(f"{attn}.v", cut))

    return Cache(list(map(stored_key, heads)), list(map(stored_value, heads)))


def after_past(ops: Ops[Any], new: Cache[list[Any]], past: Cache[Any] | None) -> Cache[list[Any]]:
    if not past:
        return new
    return Cache(
        [ops.concat(pair, axis=3) for pair in zip(ops.split(past.keys, len(new.keys), 1), new.keys, strict=True)],
        [ops.concat(pair, axis=2) for pair in zip(ops.split(past.values, len(new.keys), 1), new.values, strict=True)],
    )


def attend(ops: Ops[Any], node: Node, owner: Node, mask: Any, q: Head, seen: Cache[list[Any]]) -> Any:
    """Return the heads' results side by side. `owner` is the attention that stored the cache, which may be this one."""
    layer, attn, readers = node.attention, node.scope, node.attention.heads // node.attention.kv_heads
    (_, key_scales), (value_centers, value_scales) = _norms(ops, owner)

    def score(name: str, query: Any, key: Any) -> Any:
        if not layer.cap:
            return ops.matmul(f"{name}.scores", query, key)
        bounded = ops.tanh(f"{name}.tanh", ops.matmul(f"{name}.uncapped", query, key))
        return ops.scale(f"{name}.scores", bounded, torch.tensor([layer.cap]))

    attended = []
    for head in range(layer.heads):
        name, group = f"{attn}.heads.{head}", head // readers
        query = q(f"{name}.q", Cut(_rows(node, head), factor=key_scales[group] * layer.scale / (layer.cap or 1)))
        masked = ops.add(f"{name}.masked", score(name, query, seen.keys[group]), mask)
        attended.append(ops.matmul(node.name, ops.softmax(f"{name}.softmax", masked), seen.values[group]))
    result = ops.concat(attended, axis=3)
    if cache_names(owner.scope).keys in ops.cache_norms:  # softmax's weights sum to one, so the centre comes back whole
        scales, centers = (each.repeat_interleave(readers, 0).view(1, -1) for each in (value_scales, value_centers))
        result = ops.scale(f"{attn}.restored", result, scales[0])
        result = ops.add(f"{attn}.restored", result, ops.rows(f"{attn}.restored", centers, None))
    return result


def _rows(node: Node, head: int) -> slice:
    return slice(head * node.attention.key_size, (head + 1) * node.attention.key_size)


def _norms(ops: Ops[Any], owner: Node) -> list[tuple[Tensor, Tensor]]:
    """Return the centres and scales of the keys and of the values, each [heads, width]."""
    names, shape = cache_names(owner.scope), (owner.attention.kv_heads, owner.attention.key_size)
    return [
        (torch.tensor(norm.center).view(shape), torch.tensor(norm.scale).view(shape))
        if norm
        else (torch.zeros(shape), torch.ones(shape))
        for norm in map(ops.cache_norms.get, (names.keys, names.values))
    ]
