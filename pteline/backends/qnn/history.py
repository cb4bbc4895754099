"""A convolution's last few inputs on the NPU, where a graph has no state and the runner only a KV cache.

The runner keeps a column for each real token, and drops those of padding. So the inputs travel as keys and values, and
a call picks the columns before its first position.
"""

from typing import Any

import torch

from pteline.backends.qnn.ops import ROPE, Cache, Ops, cache_names

_HEADS_FIRST = (0, 2, 1, 3)


def with_history(
    ops: Ops[Any], scope: str, x: Any, steps: int, heads: int, positions: Any, past: Cache[Any] | None
) -> tuple[Any, Cache[Any]]:
    """Return `x` after the `steps` tokens before it, and its entries for the cache."""
    names, name, width = cache_names(scope), f"{scope}.history", x.shape[3]
    norms = [ops.cache_norms[each] for each in (names.keys, names.values) if each in ops.cache_norms]
    scales = torch.tensor([scale for norm in norms for scale in norm.scale])

    def as_tokens(cache: Cache[Any]) -> Any:
        halves = [ops.convert(f"{scope}.stored", each) for each in (ops.transpose(cache.keys), cache.values)]
        rows = ops.reshape(ops.transpose(ops.concat(halves, axis=1), _HEADS_FIRST), 1, 1, -1, width)
        return ops.scale(name, rows, scales) if norms else ops.convert(name, rows)

    x = ops.scale(f"{scope}.normed", x, 1 / scales) if norms else x
    keys, values = ops.split(ops.transpose(ops.reshape(x, 1, x.shape[2], 2 * heads, -1), _HEADS_FIRST), 2, axis=1)
    new = Cache(ops.transpose(ops.convert(names.keys, keys)), ops.convert(names.values, values))
    if not past:
        return ops.concat([ops.rows(name, torch.zeros(steps, width), None), as_tokens(new)], axis=2), new
    # For each position that a call can start at, the columns before it.
    columns, first = (
        torch.arange(past.keys.shape[3] + 1)[:, None] + torch.arange(-steps, 0),
        ops.slice(positions, 1, 0, 1),
    )
    recalled = Cache(
        *(ops.take(x, axis, columns.clamp(min=0), first) for x, axis in ((past.keys, 3), (past.values, 2)))
    )
    exists = ops.reshape(ops.rows(ROPE, (columns >= 0).float(), first), 1, 1, steps, 1)
    return ops.concat([ops.multiply(name, as_tokens(recalled), exists), as_tokens(new)], axis=2), new
