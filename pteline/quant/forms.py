"""How the methods that add or remove weights change a graph. Needs no torch."""

from collections.abc import Container

from pteline.ir.builder import Builder
from pteline.ir.graph import TOKENS, Graph, Node, Part
from pteline.ir.structure import Structure
from pteline.model.spec import EMBEDDING, HEAD

# What is factored out of the two tables: a square matrix for each, and the mean row.
EMBEDDING_MIX = "embedding.mix"
HEAD_MIX = "head.mix"
HEAD_MEAN = "head.mean"
# What rounding lost of the head's first rows, which a tokenizer gives to its commonest tokens. Its last row is zero.
HEAD_COMMON = "head.common"
SHIFT, FACTOR = ".shift", ".factor"  # suffixes to a centred linear's name

_MOST_COMMON_ROWS = 4096


def common_rows(graph: Graph) -> int:
    return min(graph.parts[HEAD].shape[0] // 8 + 1, _MOST_COMMON_ROWS)


def can_rotate(graph: Graph) -> bool:
    return Structure(graph).residual() is not None


def factored(graph: Graph, parts: Container[str]) -> Graph:
    """Return it with those of the tables' factors that are among `parts`."""
    if HEAD_MIX not in parts:
        return graph
    width = graph.parts[HEAD].shape[1]
    common = Part(HEAD_COMMON, "linear", (common_rows(graph), width)) if HEAD_COMMON in parts else None

    def lookup(b: Builder, node: Node) -> Node:
        x = b.add(node.changed(name=EMBEDDING))
        if common:
            limits = {"low": None, "high": common.shape[0] - 1}
            tokens = b.add(graph.by_name[TOKENS].changed(name="common", op="clamp", inputs=[TOKENS], settings=limits))
            lost = b.add(node.changed(name="embedding.common", inputs=[tokens.name], part=common))
            x = b.op("add", "embedding.sum", x, lost)
        return b.linear(EMBEDDING_MIX, x, width, has_bias=True)

    def head(b: Builder, node: Node) -> Node:
        mixed = b.linear(HEAD_MIX, normed := graph.by_name[node.inputs[0]], width)
        logits = b.add(node.changed(name=HEAD, inputs=[mixed.name]))
        if common:
            first, rest = b.linear(HEAD_COMMON, mixed, common.shape[0]), node.shape[-1] - common.shape[0]
            logits = b.op(
                "add", "head.sum", logits, b.op("pad", "head.padded", first, shape=node.shape, widths=[0, rest])
            )
        return b.op("add", "head.whole", logits, b.linear(HEAD_MEAN, normed, 1))

    def replace(node: Node) -> list[Node]:
        if not (write := {HEAD: head, EMBEDDING: EMBEDDING_MIX in parts and lookup}.get(node.part_name)):
            return [node]
        (b := Builder()).start_block("")
        b.named(node.name, write(b, node))
        return b.blocks[0].nodes

    return graph.rewritten(replace)


def with_folded_norms(graph: Graph) -> Graph:
    """Return it without the weights of the norms that read the residual."""
    residual = Structure(graph).residual()
    folded = set(residual.readers.values()) - {""} if residual else set()
    return graph.rewritten(lambda node: [node.changed(part=None) if node.part_name in folded else node])


def centred(graph: Graph, parts: Container[str]) -> Graph:
    """Return it with a shift and a factor before each linear among `parts`, and a bias in it."""

    def replace(node: Node) -> list[Node]:
        if not (node.part and node.op == "linear" and node.part.name in parts):
            return [node]
        nodes, inputs, width = list[Node](), node.inputs, node.part.shape[1]
        for op, name in (("sub", node.name + SHIFT), ("mul", node.name + FACTOR)):
            nodes += [
                Node(name=name, op="constant", inputs=[], shape=[width], part=Part(name, "constant", (width,))),
                Node(name=f"{name}.{op}", op=op, inputs=[*inputs, name], shape=[*node.shape[:-1], width]),
            ]
            inputs = [nodes[-1].name]
        return [*nodes, node.changed(inputs=inputs, part=Part(node.part.name, "linear", node.part.shape, True))]

    return graph.rewritten(replace)
