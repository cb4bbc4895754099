"""The operator that the pass puts in attention's place. This is its definition; a backend has its own spelling."""

from typing import Any

import torch
from torch import Tensor

from pteline.ir.graph import AttentionShape
from pteline.ir.torch_operators import attend


@torch.library.custom_op("pteline::paged_attention", mutates_args=("key_pool", "value_pool"))
def _paged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_pool: Tensor,
    value_pool: Tensor,
    block_tables: Tensor,
    past_lengths: Tensor,
    sequence_starts: Tensor,
    scale: float,
    window: int | None,
    slopes: list[float] | None,
) -> Tensor:
    """Tokens are [tokens, heads, size], and pools [blocks, block size, heads, size]."""
    shape, size, results = shape_of(q, k, v, scale, window, slopes), key_pool.shape[1], []
    for table, past, start, stop in zip(block_tables, past_lengths, sequence_starts, sequence_starts[1:], strict=False):
        positions = torch.arange(int(past + stop - start))
        blocks, offsets = table[positions // size], positions % size
        for pool, new in ((key_pool, k), (value_pool, v)):
            pool[blocks[past:], offsets[past:]] = new[start:stop]
        results.append(attend(shape, q[start:stop], key_pool[blocks, offsets], value_pool[blocks, offsets]))
    return torch.cat(results)


@_paged_attention.register_fake
def _result_like(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    return q.new_empty(*q.shape[:2], v.shape[2])


def shape_of(q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, slopes: Any) -> AttentionShape:
    sizes = {"heads": q.shape[1], "kv_heads": k.shape[1], "key_size": k.shape[2], "value_size": v.shape[2]}
    return AttentionShape(scale=scale, window=window, slopes=slopes, **sizes)


PAGED_ATTENTION = torch.ops.pteline.paged_attention.default
