"""What the stock runner keeps for a graph: a column for every token, in two tensors for each layer that asks."""

from collections.abc import Iterable

from pteline.ir.graph import Graph, Node


def cache_heads(graph: Graph) -> int:
    """The runner takes one number for all layers."""
    return graph.with_op("attention")[0].attention.kv_heads


def cache_sizes(graph: Graph, nodes: Iterable[Node] | None = None) -> dict[str, int]:
    """Return the head size of each cache that these nodes read, by its scope and in the runner's order.

    A convolution keeps its input there, half of the channels as keys and half as values.
    """
    sizes, heads = {}, cache_heads(graph)
    for node in graph.nodes if nodes is None else nodes:
        if node.op == "attention":
            sizes[graph.cache_owners[node.name].scope] = node.attention.key_size
        elif node.op == "delay":
            sizes[node.scope] = node.shape[-1] // (2 * heads)
    return sizes
