"""The methods of a file with a paged cache."""

from functools import partial
from math import ceil

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram, export

from pteline.backends.modules import GraphModule
from pteline.backends.xnnpack.paging import CopyBlock, PagedAttention, Pool, Tables
from pteline.ir.graph import POSITIONS, TOKENS, Node
from pteline.runtime.contracts import COPY_METHOD, PAGED_METHOD, PoolShape


def paged_methods(body: GraphModule, pool: PoolShape, context: int, chunk: int) -> dict[str, ExportedProgram]:
    paged, blocks = _Paged(body, pool, context, max(chunk, pool.sequences)), torch.zeros(2, 1, dtype=torch.int64)
    copy = export(CopyBlock(paged.pools), tuple(block.clone() for block in blocks))
    return {PAGED_METHOD: paged.exported(context), COPY_METHOD: copy}


class _Paged(nn.Module):
    def __init__(self, body: GraphModule, pool: PoolShape, context: int, most_tokens: int) -> None:
        super().__init__()
        layers = {node.name: node.attention.within(context) for node in body.with_op("attention")}
        self.body, self.names, self.pool, self.most_tokens = body, list(layers), pool, most_tokens
        self.attention = PagedAttention(list(layers.values()))
        self.pools = nn.ModuleList(Pool(layer, pool) for layer in layers.values())

    def forward(self, tokens: Tensor, block_tables: Tensor, past_lengths: Tensor, sequence_starts: Tensor) -> Tensor:
        tables = Tables(tokens.shape[0], block_tables, past_lengths, sequence_starts, self.pool.block_size)

        def attend(node: Node, *qkv: Tensor) -> Tensor:
            return self.attention(index := self.names.index(node.name), self.pools[index], tables, *qkv)

        def last(node: Node, x: Tensor) -> Tensor:
            return x.index_select(node.token_axis, tables.last)

        (logits,) = self.body({TOKENS: tokens[None], POSITIONS: tables.positions}, attention=attend, last=last)
        return logits.flatten(0, -2)

    def exported(self, context: int) -> ExportedProgram:
        # Memory is planned as if there were two sequences at least, which leaves a lone one a token short.
        most = (self.most_tokens + 1, self.pool.sequences, ceil(context / self.pool.block_size))
        # Tracing takes a size of 1 as constant, and sizes that are equal in the example as the same.
        tokens, sequences, blocks = (Dim.DYNAMIC(min=1, max=max(size, 5)) for size in most)
        inputs = tuple(map(partial(torch.zeros, dtype=torch.int64), ((5,), (2, 4), (2,), (3,))))
        starts = Dim.DYNAMIC(min=2, max=max(most[1], 5) + 1)
        return export(
            self, inputs, dynamic_shapes=({0: tokens}, {0: sequences, 1: blocks}, {0: sequences}, {0: starts})
        )
