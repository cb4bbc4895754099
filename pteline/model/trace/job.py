"""The job that gives a traced model its graph and weights."""

from itertools import pairwise
from math import prod
from pathlib import Path

from safetensors.torch import save_file

from pteline.errors import InputError
from pteline.ir.graph import GRAPH_FILE, Block, Graph, Node
from pteline.model.graphs import graph_of
from pteline.model.reader import Checkpoint
from pteline.model.spec import EMBEDDING
from pteline.model.trace.flattening import Names, flatten
from pteline.model.trace.loading import linears_of
from pteline.model.trace.paged_attention import to_paged_attention
from pteline.model.trace.reference import whole_model
from pteline.model.trace.tracing import trace_step
from pteline.process.progress import report_progress


def trace_model(out: Path, checkpoint: Checkpoint, context: int) -> None:
    """The graph is checked against transformers' code up to `context`."""
    model = whole_model(checkpoint)
    linears = {linear.weight.data_ptr(): name for name, linear in linears_of(model).items()}
    names = Names(linears, {model.get_input_embeddings().weight.data_ptr(): EMBEDDING})
    try:
        step = trace_step(model)
        report_progress(1, 2)
        nodes, weights = flatten(to_paged_attention(step, context).module, names)
        graph = _in_blocks(nodes, graph_of(checkpoint.spec))
    except InputError as error:
        raise InputError(
            f"This {checkpoint.spec.model_type} cannot get a paged cache: {error}. Use another model, or if only long "
            "texts are at fault, a lower max_seq_len."
        ) from None
    graph.write(out / GRAPH_FILE)
    save_file({name: each.contiguous().clone() for name, each in weights.items()}, out / "weights.safetensors")


def _in_blocks(nodes: list[Node], outline: Graph) -> Graph:
    """Cut before each layer and after the last, where the least is carried across."""
    places = {node.name: place for place, node in enumerate(nodes)}
    last_uses = {name: place for place, node in enumerate(nodes) for name in node.inputs}
    products = [place for place, node in enumerate(nodes) if node.op in ("embedding", "linear")]
    layers = [
        [places[n.name] for n in layer.nodes if n.op == "linear" and n.name in places] for layer in outline.layers
    ]

    def carried(cut: int) -> int:
        return sum(abs(prod(node.shape)) for node in nodes[:cut] if last_uses.get(node.name, 0) >= cut)

    ends = [max(place for place in products if place < min(layers[0])), *map(max, layers)]
    cuts = [min(range(end + 1, products[products.index(end) + 1] + 1), key=carried) for end in ends]
    spans = zip(outline.blocks, pairwise([0, *cuts, len(nodes)]), strict=True)
    return Graph(blocks=[Block(name=block.name, nodes=nodes[a:b]) for block, (a, b) in spans], is_tied=outline.is_tied)
