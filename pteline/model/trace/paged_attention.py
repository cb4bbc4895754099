"""The pass: each attention and its cache update become paged attention over that layer's two pools.

As in OpenVINO's SDPAToPagedAttention, the batch of a decoding step becomes the tokens of all sequences, end to end.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from pteline.errors import InputError
from pteline.ir.graph import AttentionShape
from pteline.model.trace.measuring import measure_sites
from pteline.model.trace.paged_operator import PAGED_ATTENTION
from pteline.model.trace.probing import (
    POSITIONS,
    TOKENS,
    DecodeGraph,
    ProbeValues,
    UnpageableError,
    is_batch_size,
    traced_shape,
)
from pteline.model.trace.sites import Site, find_sites

aten = torch.ops.aten
_TABLES = ("block_tables", "past_lengths", "sequence_starts")
_ASSERTIONS = (aten._assert_tensor_metadata.default, aten._assert_scalar.default, aten._assert_async.msg)


@dataclass(frozen=True)
class PagedProgram:
    """`module` takes tokens and positions, each [tokens, 1], then the three tables, then each layer's two pools."""

    module: fx.GraphModule
    layers: list[AttentionShape]

    def pools(self, blocks: int, block_size: int) -> list[Tensor]:
        sizes = [(layer.kv_heads, size) for layer in self.layers for size in (layer.key_size, layer.value_size)]
        return [torch.zeros(blocks, block_size, *size) for size in sizes]


def to_paged_attention(program: ExportedProgram, context: int) -> PagedProgram:
    """It converts every layer, or raises with the node and the reason.

    `program` is a functional decoding step with a dynamic batch and past. It takes `input_ids`, maybe `attention_mask`
    and `position_ids`, and its caches. Its first result is the logits.
    """
    unlifted, graph = program.module(check_guards=False), fx.Graph()
    graph.output(graph.graph_copy(unlifted.graph, {})[0])  # type: ignore[index]
    for node in [node for node in graph.nodes if node.target in _ASSERTIONS]:
        graph.erase_node(node)
    step = DecodeGraph(fx.GraphModule(unlifted, graph))
    if not (sites := find_sites(step)):
        raise InputError("the graph has no attention over a cache")
    layers = measure_sites(step, sites, context)

    with graph.inserting_before(next(iter(graph.nodes))):
        tokens, positions = graph.placeholder("tokens"), graph.placeholder("positions")
        tables = [graph.placeholder(name) for name in _TABLES]
        pools = [[graph.placeholder(f"{kind}_pool_{n}") for kind in ("key", "value")] for n in range(len(sites))]
    # From the end, since a query can be the result of the attention before it.
    for site, layer, own in reversed(list(zip(sites, layers, pools, strict=True))):
        _replace(graph, site, layer, [*own, *tables])
    graph.eliminate_dead_code(_must_stay)
    _add_positions(step, positions, context)
    for node in [node for node in graph.nodes if is_batch_size(node)]:
        node.args = (tokens, 0)
    for name, new in ((TOKENS, tokens), (POSITIONS, positions)):
        if name in step.inputs:
            step.inputs[name].replace_all_uses_with(new)
    graph.eliminate_dead_code(_must_stay)
    _remove_dead_inputs(step)
    step.module.recompile()
    return PagedProgram(step.module, layers)


def _must_stay(node: fx.Node) -> bool:
    return node.op in ("placeholder", "output")


def _replace(graph: fx.Graph, site: Site, layer: AttentionShape, state: list[fx.Node]) -> None:
    shapes = [(layer.heads, layer.key_size), (layer.kv_heads, layer.key_size), (layer.kv_heads, layer.value_size)]
    with graph.inserting_before(site.result):
        pairs = zip((site.query, site.keys.new, site.values.new), shapes, strict=True)
        qkv = [graph.call_function(aten.reshape.default, (node, [-1, *shape])) for node, shape in pairs]
        settings = (layer.scale, layer.window, layer.slopes and list(layer.slopes))
        paged = graph.call_function(PAGED_ATTENTION, (*qkv, *state, *settings))
        result = graph.call_function(aten.reshape.default, (paged, [-1, *traced_shape(site.result)[1:]]))
    site.result.replace_all_uses_with(result)


def _add_positions(step: DecodeGraph, positions: fx.Node, context: int) -> None:
    """Where the graph works a token's position out from its cache's length or its mask, it now takes it."""
    graph = step.graph
    for node in list(reversed(graph.nodes)):
        if node.users and node in step.from_length - step.from_tokens and _is_one_integer_a_row(step, node):
            offsets = {
                int(value) - past for past in range(1, context) for value in ProbeValues(step, past)(node).flatten()
            }
            if len(offsets) == 1:
                with graph.inserting_after(node):
                    shape = [-1, 1, *traced_shape(node)[2:]]
                    shaped = graph.call_function(aten.reshape.default, (positions, shape))
                with graph.inserting_after(shaped):
                    node.replace_all_uses_with(graph.call_function(aten.add.Tensor, (shaped, offsets.pop())))
                graph.eliminate_dead_code(_must_stay)


def _is_one_integer_a_row(step: DecodeGraph, node: fx.Node) -> bool:
    example: Any = node.meta.get("val")
    if not isinstance(example, Tensor) or example.dtype not in (torch.int32, torch.int64) or not example.dim():
        return False
    return traced_shape(node)[0] in (1, step.batch) and all(isinstance(n, int) and n == 1 for n in example.shape[1:])


def _remove_dead_inputs(step: DecodeGraph) -> None:
    for name, node in step.inputs.items():
        if node.users:
            # The first reader whose own result is a tensor says more than a size would.
            user = next(iter(node.users))
            while not isinstance(user.meta.get("val"), Tensor) and user.users:
                user = next(iter(user.users))
            raise UnpageableError(user, f"reads {name} or its length outside attention, and a pool has neither")
        step.graph.erase_node(node)
