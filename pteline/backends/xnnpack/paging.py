"""Paged attention in stock kernels.

A call writes its keys and values into the pools, and gathers each sequence's own into rows of one length. One delegate
then attends for all sequences, with the heads that share keys as rows of one product.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from pteline.backends.xnnpack.calls import DelegateCall
from pteline.backends.xnnpack.delegates import Delegate, compile_piece
from pteline.ir.graph import AttentionShape
from pteline.runtime.contracts import PoolShape


class Pool(nn.Module):
    """One layer's. A row holds one head of one slot, so that a gather can put the heads apart."""

    def __init__(self, layer: AttentionShape, pool: PoolShape) -> None:
        super().__init__()
        self.block_rows = pool.block_size * layer.kv_heads
        # Only the shapes are exported, and memory that is never written costs nothing.
        self.keys = nn.Buffer(torch.empty(1, pool.blocks * self.block_rows, 1, layer.key_size))
        self.values = nn.Buffer(torch.empty(1, pool.blocks * self.block_rows, 1, layer.value_size))


class CopyBlock(nn.Module):
    def __init__(self, pools: nn.ModuleList) -> None:
        super().__init__()
        self.pools: Any = pools

    def forward(self, source: Tensor, destination: Tensor) -> Tensor:
        counts = dict.fromkeys(pool.block_rows for pool in self.pools)
        rows = {n: [block * n + torch.arange(n) for block in (source, destination)] for n in counts}
        for pool in self.pools:
            for store in (pool.keys, pool.values):
                _write(store, store.index_select(1, rows[pool.block_rows][0]), rows[pool.block_rows][1])
        return destination.clone()


@dataclass(frozen=True)
class _Indices:
    written: Tensor  # the pool's row for each head of each token
    read: Tensor  # [sequences, kv heads, keys]
    queries: Tensor  # [sequences, heads, queries], among the heads of all tokens
    results: Tensor  # the way back
    bias: Tensor  # [sequences times kv heads, heads in a group times queries, keys]


class Tables:
    """What follows from a call's tables, worked out once for all layers of one shape."""

    def __init__(self, count: int, tables: Tensor, past: Tensor, starts: Tensor, size: int) -> None:
        begins, ends = starts[:-1], starts[1:]
        self.last = ends - 1
        tokens = torch.arange(count)
        self._owners = (tokens[:, None] >= ends[None]).sum(1)
        self._offsets = tokens - begins.index_select(0, self._owners)
        self.positions = past.index_select(0, self._owners) + self._offsets
        slots = (tables[:, :, None] * size + torch.arange(size)).flatten(1)
        self._sequences, self._keys = slots.shape
        self._written = slots.flatten().index_select(0, self._owners * self._keys + self.positions)
        # A slot that a sequence has not written may hold anything, NaN too, so its first is read in that place.
        self._read = torch.where(torch.arange(self._keys) < (past + ends - begins)[:, None], slots, slots[:, :1])
        self._longest = count - self._sequences + 1  # no sequence brings more tokens, and that follows from shapes
        self._asking = torch.minimum(begins[:, None] + torch.arange(self._longest), self.last[:, None])
        asking_at = self.positions.index_select(0, self._asking.flatten()).float()
        self._distances = asking_at[:, None] - torch.arange(self._keys, dtype=torch.float32)
        self._known: dict[tuple[object, ...], _Indices] = {}

    def indices(self, layer: AttentionShape) -> _Indices:
        if (key := (layer.heads, layer.kv_heads, layer.window, layer.slopes)) not in self._known:
            self._known[key] = self._indices(layer)
        return self._known[key]

    def _indices(self, layer: AttentionShape) -> _Indices:
        heads, kv_heads, longest = torch.arange(layer.heads), torch.arange(layer.kv_heads), self._longest
        seen = (self._distances >= 0) & (self._distances < layer.window) if layer.window else self._distances >= 0
        rows = (
            torch.arange(self._sequences)[:, None, None] * longest + 0 * heads[:, None] + torch.arange(longest)
        ).flatten()
        bias = torch.where(seen, 0.0, -torch.inf).index_select(0, rows)
        if layer.slopes:
            distances = self._distances.index_select(0, rows).view(self._sequences, layer.heads, longest, self._keys)
            bias = bias - (distances * torch.tensor(layer.slopes)[:, None, None]).view(bias.shape)
        return _Indices(
            written=(self._written[:, None] * layer.kv_heads + kv_heads).flatten(),
            read=(self._read[:, None] * layer.kv_heads + kv_heads[:, None]).flatten(),
            queries=(self._asking[:, None] * layer.heads + heads[:, None]).flatten(),
            results=((self._owners[:, None] * layer.heads + heads) * longest + self._offsets[:, None]).flatten(),
            bias=bias.view(self._sequences * layer.kv_heads, layer.heads // layer.kv_heads * longest, self._keys),
        )


class _Products(nn.Module):
    def forward(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: Tensor) -> Tensor:
        return torch.bmm((torch.bmm(q * scale, k.permute(0, 2, 1)) + bias).softmax(-1), v)


@cache
def _products() -> Delegate:
    """A delegate resizes itself to its inputs, so this one serves every model."""
    shapes = ((2, 3, 8), (2, 5, 8), (2, 5, 8), (2, 3, 5), (1,))
    return compile_piece("attention", _Products(), tuple(map(torch.zeros, shapes)))


class PagedAttention(nn.Module):
    def __init__(self, layers: Sequence[AttentionShape]) -> None:
        super().__init__()
        self.layers = layers

        def make_result(q: Tensor, k: Tensor, v: Tensor, *_: Tensor) -> list[Tensor]:
            return [q.new_empty(*q.shape[:2], v.shape[2])]

        self.products = nn.ModuleList(DelegateCall(_products(), make_result) for _ in layers)

    def forward(self, index: int, pool: Pool, tables: Tables, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Each has its tokens' heads on its last axis but one. So does the result."""
        layer = self.layers[index]
        at = tables.indices(layer)
        groups, rows, keys = at.bias.shape
        _write(pool.keys, k, at.written)
        _write(pool.values, v, at.written)
        inputs = (
            q.reshape(-1, layer.key_size).index_select(0, at.queries).view(groups, rows, layer.key_size),
            pool.keys.index_select(1, at.read).view(groups, keys, layer.key_size),
            pool.values.index_select(1, at.read).view(groups, keys, layer.value_size),
            at.bias,
            torch.tensor([layer.scale]),
        )
        (attended,) = self.products[index](*inputs)
        attended = attended.view(groups * rows, layer.value_size).index_select(0, at.results)
        return attended.view(*q.shape[:-1], layer.value_size)


def _write(store: Tensor, new: Tensor, rows: Tensor) -> None:
    torch.ops.llama.update_cache_with_indices(new.reshape(1, -1, 1, store.shape[3]), store, 0, rows[None])
