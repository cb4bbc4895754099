"""Chaining lowered pieces around paged attention, for our own decoder or a traced one."""

from collections.abc import Callable
from functools import partial
from math import ceil
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram, export

from pteline.backends.writing import metadata_of, write_program
from pteline.backends.xnnpack.aliasing import add_aliases
from pteline.backends.xnnpack.calls import PieceCall
from pteline.backends.xnnpack.chain import Chain, chain_of
from pteline.backends.xnnpack.graph_pieces import GraphPiece, cut_graph
from pteline.backends.xnnpack.lowering import PIECES_FILE, LoweredShard
from pteline.backends.xnnpack.paging import CopyBlock, PagedAttention, Pool, Tables
from pteline.backends.xnnpack.parts import XnnpackParts
from pteline.checkpoint.tokenizer import TokenSettings
from pteline.model.graph import GRAPH_FILE, AttentionShape, Graph, own_attentions
from pteline.model.graph_runner import module_of, modules_of, run_node
from pteline.model.spec import ModelSpec
from pteline.runtime.contracts import COPY_METHOD, PAGED_METHOD, PoolShape
from pteline.runtime.kernels import load_kernels
from pteline.store.bundle import MODEL_FILE

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


class _OwnBody(nn.Module):
    def __init__(self, lookup: nn.Module, chain: Chain) -> None:
        super().__init__()
        self.lookup, self.chain = lookup, chain

    def forward(self, tokens: Tensor, positions: Tensor, attend: Attend, kept: Tensor) -> Tensor:
        return self.chain(self.lookup(tokens[None]), positions, attend, lambda x: x.flatten(0, 1).index_select(0, kept))


class _TracedBody(nn.Module):
    def __init__(self, graph: Graph, parts: XnnpackParts, folder: Path) -> None:
        super().__init__()
        self.result, steps, lowered = (
            graph.nodes[-1].name,
            cut_graph(graph),
            LoweredShard.read(folder / PIECES_FILE).pieces,
        )
        read = {name for step in steps if not isinstance(step, GraphPiece) for name in step.inputs}
        self.steps = [*(node for node in graph.nodes if node.op == "constant" and node.name in read), *steps]
        self.layers = [node.name for node in graph.nodes if node.op == "attention"]

        def call_of(piece: GraphPiece) -> PieceCall:
            return PieceCall(lowered[piece.name], folder, lambda x: [(x.shape[0], *n.shape[1:]) for n in piece.outputs])

        self.calls = modules_of(call_of(s) if isinstance(s, GraphPiece) else module_of(s, parts) for s in self.steps)

    def forward(self, tokens: Tensor, positions: Tensor, attend: Attend, kept: Tensor) -> Tensor:
        values = {"tokens": tokens, "positions": positions}
        for step, call in zip(self.steps, self.calls, strict=True):
            if isinstance(step, GraphPiece):
                results = call(*(values[node.name] for node in step.inputs))
                values |= zip(
                    (node.name for node in step.outputs), results if len(step.outputs) > 1 else [results], strict=True
                )
            elif step.op == "attention":
                values[step.name] = attend(self.layers.index(step.name), *(values[name] for name in step.inputs))
            elif step.name not in values:
                values[step.name] = run_node(step, call, [values[name] for name in step.inputs], None, kept)
        return values[self.result]


class _Paged(nn.Module):
    def __init__(self, body: nn.Module, layers: list[AttentionShape], pool: PoolShape, most_tokens: int) -> None:
        super().__init__()
        self.body, self.attention, self.pool, self.most_tokens = body, PagedAttention(layers), pool, most_tokens
        self.pools = nn.ModuleList(Pool(layer, pool) for layer in layers)

    def forward(self, tokens: Tensor, block_tables: Tensor, past_lengths: Tensor, sequence_starts: Tensor) -> Tensor:
        tables = Tables(tokens.shape[0], block_tables, past_lengths, sequence_starts, self.pool.block_size)

        def attend(layer: int, *qkv: Tensor) -> Tensor:
            return self.attention(layer, self.pools[layer], tables, *qkv)

        return self.body(tokens, tables.positions, attend, tables.last)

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


def assemble(
    out: Path,
    spec: ModelSpec,
    tokens: TokenSettings,
    quantized: Path,
    lowered: list[Path],
    max_seq_len: int,
    prefill_ar_len: int,
    pool: PoolShape,
) -> None:
    load_kernels()
    body: nn.Module
    if spec.traced:
        graph, aliases = Graph.read(quantized / GRAPH_FILE), dict[str, bytes]()
        body, layers = _TracedBody(graph, XnnpackParts(spec, quantized), lowered[0]), graph.attentions
    else:
        lookup, chain, aliases = chain_of(spec, quantized, lowered)
        body, layers = _OwnBody(lookup, chain), own_attentions(spec, max_seq_len)
    paged = _Paged(body, layers, pool, max(prefill_ar_len, pool.sequences))
    blocks = tuple(torch.zeros(1, dtype=torch.int64) for _ in range(2))
    methods = {PAGED_METHOD: paged.exported(max_seq_len), COPY_METHOD: export(CopyBlock(paged.pools), blocks)}
    write_program(
        out / MODEL_FILE, methods, metadata_of(spec, tokens, max_seq_len, prefill_ar_len) | pool.as_metadata()
    )
    add_aliases(out / MODEL_FILE, aliases)
