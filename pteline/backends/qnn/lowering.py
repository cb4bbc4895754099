"""Lowering one shard: its prefill and decode graphs go into one context binary, so that they can share weights."""

from pathlib import Path
from typing import Any

from pteline.backends.qnn.attention import place
from pteline.backends.qnn.caches import cache_heads, cache_sizes
from pteline.backends.qnn.compiler import Binary, compile_graphs, compile_options, read_binary
from pteline.backends.qnn.netlist import Netlist, Recorder, Wire
from pteline.backends.qnn.operators import PIXELS, NpuOperators
from pteline.backends.qnn.ops import MASK, Cache, cache_names
from pteline.backends.qnn.traffic import Traffic, counting
from pteline.backends.sharding import SHARD_FILE, Shard
from pteline.ir.graph import MEDIA, POSITIONS, TOKENS, by_name
from pteline.ir.passes import from_embeddings
from pteline.quant.simulation import QuantizedModel
from pteline.records import Stored
from pteline.runtime.media_contracts import STATIC_ENCODER

BINARY_FILE = "context.bin"
CONTENTS_FILE = "contents.json"
OPTIONS_FILE = "options.bin"
EMBEDDINGS = "embeddings"
NEW = ".new"  # a suffix to a cache's name: what an earlier shard has added to it in this call


class CompiledShard(Stored):
    """The graphs' inputs and outputs by stable name, each in the order in which the runtime binds them."""

    binary: Binary
    inputs: dict[str, list[str]]
    outputs: dict[str, list[str]]
    traffic: dict[str, Traffic]


def lower_shard(
    out: Path, shard: Path, soc: str, ar_lengths: dict[str, int], max_seq_len: int, weight_sharing: bool
) -> None:
    model, layers = QuantizedModel(shard), Shard.read(shard / SHARD_FILE).layers
    graphs = {method: record_graph(model, layers, length, max_seq_len) for method, length in ar_lengths.items()}
    write_shard(out, graphs, compile_options(soc, model.encodings.arithmetic == "float16", weight_sharing))


def lower_encoder(out: Path, shard: Path, soc: str) -> None:
    """Lower it into one graph, in a binary of its own."""
    graph = (model := QuantizedModel(shard)).graph
    ops, tile = Recorder(model), Wire((1, *graph.by_name[MEDIA].shape[1:]))
    rows, _ = NpuOperators(ops, graph).run(graph.blocks, tile)
    rows = ops.leave(ops.reshape(rows, *rows.shape[1:]))
    (out / OPTIONS_FILE).write_bytes(options := compile_options(soc, model.encodings.arithmetic == "float16", False))
    write_shard(out, {STATIC_ENCODER: Netlist(ops.nodes, {PIXELS: tile}, {EMBEDDINGS: rows})}, options)


def write_shard(out: Path, graphs: dict[str, Netlist], options: bytes) -> None:
    with counting(list(graphs)) as traffic:
        (out / BINARY_FILE).write_bytes(compile_graphs(graphs, options))
    binary = read_binary((out / BINARY_FILE).read_bytes(), options)
    outputs = {}
    for method, graph in graphs.items():
        ours = {f"output_{name.replace('.', '_')}": name for name in graph.outputs}
        outputs[method] = [ours[port.name] for port in binary.graphs[method].outputs]
    inputs = {method: list(graph.inputs) for method, graph in graphs.items()}
    CompiledShard(binary=binary, inputs=inputs, outputs=outputs, traffic=traffic).write(out / CONTENTS_FILE)


def record_graph(model: QuantizedModel, layers: range, length: int, context: int) -> Netlist:
    """Return the graph that takes `length` tokens a call. If that is the whole context, it has no positions or past."""
    graph, ops, inputs = from_embeddings(model.graph), Recorder(model), dict[str, Wire]()
    operators, blocks = NpuOperators(ops, graph), graph.blocks_around(layers)
    edge, nodes, width = operators.edge_of(blocks), by_name(blocks).values(), context - length

    def feed(name: str, *shape: int) -> Wire:
        is_index, is_float = name in (TOKENS, POSITIONS), name == EMBEDDINGS
        encoding = None if is_index or is_float else ops.encoding(name.removesuffix(NEW))
        return inputs.setdefault(name, Wire(shape, encoding, is_index=is_index))

    def feed_cache(scope: str, size: int, tokens: int, suffix: str = "") -> Cache[Wire]:
        names, heads = cache_names(scope), cache_heads(graph)
        return Cache(
            feed(names.keys + suffix, 1, heads, size, tokens), feed(names.values + suffix, 1, heads, tokens, size)
        )

    shape, embedded, outputs = (1, length, *edge.shape[2:]), graph.blocks[0].result, dict[str, Wire]()
    x = feed(edge.name, 1, *shape) if layers.start else feed(TOKENS if edge.name == TOKENS else EMBEDDINGS, *shape)
    mask = feed(MASK, 1, 1, length, context)
    placement = place(ops, nodes, length, context, mask, feed(POSITIONS, 1, length) if width else None)
    sizes, given = cache_sizes(graph, nodes), dict[str, Any]()
    past = {scope: feed_cache(scope, size, width) for scope, size in sizes.items() if width}
    if not layers.start:
        given = operators.read_again(graph.blocks, x, first := operators.run(blocks[:1], x)[0])
        x, blocks = first, blocks[1:]
        outputs |= {embedded: x} if given and layers.stop < len(graph.layers) else {}
    elif operators.read_again(blocks, None, None):
        given = {TOKENS: feed(TOKENS, 1, length), embedded: feed(embedded, 1, *shape)}
    own = {node.scope for node in nodes}
    given |= {scope: feed_cache(scope, size, length, NEW) for scope, size in sizes.items() if scope not in own}
    x, new = operators.run(blocks, x, placement, past, given)
    outputs[blocks[-1].result] = ops.reshape(x, *x.shape[1:]) if blocks[-1].result == graph.result else x
    for scope, cache in new.items():
        outputs |= {cache_names(scope).keys: cache.keys, cache_names(scope).values: cache.values}
    read = {wire for node in ops.nodes for wire in node.inputs}  # a shard without attention needs no mask
    return Netlist(ops.nodes, {name: wire for name, wire in inputs.items() if wire in read}, outputs)
