"""Lowering one shard: its prefill and decode graphs go into one context binary, so that they can share weights."""

from functools import reduce
from pathlib import Path

from pteline.backends.qnn.compiler import Binary, compile_graphs, compile_options, read_binary
from pteline.backends.qnn.encoder_graph import PIXELS, encoder_stages, with_encoders_norms
from pteline.backends.qnn.graph import LOGITS, MASK, Cache, cache_names, place, residual_name, run_layers
from pteline.backends.qnn.netlist import Netlist, Recorder, Wire
from pteline.backends.qnn.traffic import Traffic, counting
from pteline.backends.sharding import SHARD_FILE, Shard
from pteline.model.encoder import encoder_of
from pteline.model.spec import ModelSpec
from pteline.quant.simulation import QuantizedParts
from pteline.records import Stored
from pteline.runtime.media_contracts import STATIC_ENCODER

BINARY_FILE = "context.bin"
CONTENTS_FILE = "contents.json"
OPTIONS_FILE = "options.bin"
TOKENS = "tokens"
EMBEDDINGS = "embeddings"
POSITIONS = "positions"


class CompiledShard(Stored):
    """The graphs' inputs and outputs by stable name, each in the order in which the runtime binds them."""

    binary: Binary
    inputs: dict[str, list[str]]
    outputs: dict[str, list[str]]
    traffic: dict[str, Traffic]


def lower_shard(
    out: Path,
    spec: ModelSpec,
    shard: Path,
    soc: str,
    ar_lengths: dict[str, int],
    max_seq_len: int,
    weight_sharing: bool,
    qnn_sdk: str,
) -> None:
    """`qnn_sdk`, the compiler's version, is here to be part of the key."""
    parts, layers = QuantizedParts(spec, shard), Shard.read(shard / SHARD_FILE).layers
    graphs = {method: record_graph(parts, layers, length, max_seq_len) for method, length in ar_lengths.items()}
    write_shard(out, graphs, compile_options(soc, parts.encodings.arithmetic == "float16", weight_sharing))


def lower_encoder(out: Path, spec: ModelSpec, quantized: Path, soc: str, qnn_sdk: str) -> None:
    """Into one graph, in a binary of its own."""
    parts, encoder = QuantizedParts(with_encoders_norms(spec), quantized), encoder_of(spec)
    ops, tile = Recorder(parts), Wire((1, *encoder.input_shape))
    rows = reduce(lambda x, stage: stage(x), encoder_stages(ops, encoder), tile)
    (out / OPTIONS_FILE).write_bytes(options := compile_options(soc, parts.encodings.arithmetic == "float16", False))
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


def record_graph(parts: QuantizedParts, layers: range, length: int, context: int) -> Netlist:
    """The graph that takes `length` tokens a call. If that is the whole context, it has no positions and no past."""
    spec, ops, inputs = parts.spec, Recorder(parts), {}

    def feed(name: str, *shape: int) -> Wire:
        is_index = name in (TOKENS, POSITIONS)
        inputs[name] = Wire(shape, None if is_index or name == EMBEDDINGS else ops.encoding(name), is_index=is_index)
        return inputs[name]

    if layers.start:
        x = feed(residual_name(layers.start), 1, 1, length, spec.hidden_size)
    else:
        x = feed(EMBEDDINGS, 1, length, spec.hidden_size) if spec.encoder else feed(TOKENS, 1, length)
    mask, width = feed(MASK, 1, 1, length, context), context - length
    placements = place(ops, spec, layers, length, context, mask, feed(POSITIONS, 1, length) if width else None)
    heads, names = spec.num_key_value_heads, [cache_names(layer) for layer in layers]
    past = [
        Cache(feed(name.keys, 1, heads, spec.head_dim, width), feed(name.values, 1, heads, width, spec.head_dim))
        for name in (names if width else [])
    ]
    x, caches = run_layers(ops, spec, layers, x, placements, past)
    is_last = layers.stop == spec.num_hidden_layers
    outputs = {LOGITS: ops.reshape(x, *x.shape[1:])} if is_last else {residual_name(layers.stop): x}
    for name, cache in zip(names, caches, strict=True):
        outputs |= {name.keys: cache.keys, name.values: cache.values}
    return Netlist(ops.nodes, inputs, outputs)
