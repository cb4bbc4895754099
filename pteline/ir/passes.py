"""Rewriting a graph for a runner. Needs no torch."""

from pteline.ir.graph import STATEFUL, Graph, Node
from pteline.ir.interpreter import needed


def for_last_tokens(graph: Graph, shares_caches: bool = False) -> Graph:
    """Return a graph in which only the tokens whose logits are wanted go on after the last node that mixes them.

    The backend maps the `last` nodes that pick them. If it `shares_caches`, layers that only read one come after.
    """
    nodes, picked, owners = graph.nodes, set[str](), graph.cache_owners
    causal = [node for node in graph.with_op("attention") if node.attention.is_causal]
    keepers = {(owners[node.name] if shares_caches else node).name for node in causal}
    if not (final := next((node for node in nodes[::-1] if node.op in STATEFUL or node.name in keepers), None)):
        return graph
    earlier = {node.name: node for node in nodes[: nodes.index(final) + 1]}

    def pick(node: Node) -> list[Node]:
        if node.name in earlier:
            return [node]
        inputs = node.inputs[:1] if node.op == "attention" else node.inputs
        crossing = {name: f"last.{name}" for name in inputs if name in earlier and min(earlier[name].shape) < 0}
        new = [earlier[name] for name in crossing if name not in picked]
        picked.update(crossing)
        lasts = [Node(name=crossing[n.name], op="last", inputs=[n.name], shape=n.shape, dtype=n.dtype) for n in new]
        return [*lasts, node.changed(inputs=[crossing.get(name, name) for name in node.inputs])]

    return graph.rewritten(pick)


def from_embeddings(graph: Graph) -> Graph:
    """Return a graph that takes embeddings, if the runner merges those of the tokens with an encoder's."""
    before = {node.name for merge in graph.with_op("media") for node in needed(graph.nodes, merge.inputs)}
    return graph.rewritten(
        lambda node: [node.changed(op="input", inputs=[]) if node.op == "media" else node] * (node.name not in before)
    )
