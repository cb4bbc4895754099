"""Cutting a graph into pieces that each become one delegate call, and the nodes that stock kernels run.

A piece is linears with the arithmetic around them, and reaches at most from where one layer mixes tokens to where the
next does. So the file is the same however many shards it was lowered in. XNNPACK cannot slice a tensor of dynamic size,
so that stays out.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from pteline.backends.modules import GraphModule
from pteline.ir.graph import POSITIONS, STATEFUL, Graph, Node
from pteline.ir.passes import for_last_tokens

# A delegate resizes itself to its inputs at every call, so tracing with a fixed count gives the same bytes as tracing
# with a symbolic one, in under half the time, and any prefill length can use them.
_TRACED_TOKENS = 128
_DELEGATED = {
    *("linear", "add", "sub", "mul", "div", "pow", "rsqrt", "mean", "layer_norm", "rms_norm", "rope", "softcap"),
    *("tanh", "sigmoid", "relu", "silu", "gelu", "gelu_tanh", "quick_gelu"),
}


@dataclass(frozen=True)
class Piece:
    block: str  # in which its stretch of the graph begins
    nodes: list[Node]  # with its constants
    inputs: list[Node]
    outputs: list[Node]
    count: int  # the size of the dynamic axis in its example

    @property
    def name(self) -> str:
        return f"{self.nodes[-1].name}.call"

    def example_inputs(self) -> tuple[Tensor, ...]:
        return tuple(torch.zeros(sized(node, self.count)) for node in self.inputs)


def sized(node: Node, count: int) -> list[int]:
    return [count if size == -1 else size for size in node.shape]


def cut_graph(graph: Graph) -> tuple[list[Node], dict[str, Piece]]:
    """Return nodes in which each piece is a `call`, and a `pick` for each of its results; and the pieces by name."""
    graph, nodes, pieces = for_last_tokens(graph, shares_caches=True), list[Node](), dict[str, Piece]()
    every, blocks = graph.nodes, {node.name: block.name for block in graph.blocks[::-1] for node in block.nodes}
    mixers = {blocks[node.name]: place for place, node in list(enumerate(every))[::-1] if node.op in STATEFUL}
    starts = sorted([*mixers.values(), *(place for place, node in enumerate(every) if node.op == "attention")])
    for stretch in (every[start:stop] for start, stop in pairwise([0, *starts, len(every)])):
        for group in _groups(stretch, graph):
            if len(group) == 1 and group[0].op != "linear":
                nodes += group
                continue
            piece = _piece(blocks[stretch[0].name], group, graph)
            pieces[piece.name] = piece
            nodes.append(Node(name=piece.name, op="call", inputs=[node.name for node in piece.inputs], shape=[]))
            for index, node in enumerate(piece.outputs):
                nodes.append(node.changed(op="pick", inputs=[piece.name], settings={"index": index}, part=None))
    return nodes, pieces


def _groups(waiting: list[Node], graph: Graph) -> Iterator[list[Node]]:
    """Yield the nodes of each piece together and any other alone, in an order in which they can run."""
    left = {node.name for node in waiting}

    def take(is_delegated: bool) -> list[Node]:
        taken = []
        for node in waiting:
            if node.name in left and _can_delegate(node, graph) == is_delegated and left.isdisjoint(node.inputs):
                taken.append(node)
                left.remove(node.name)
        return taken

    while left:
        yield from ([node] for node in take(False))
        for group in _connected(take(True)):
            # Little arithmetic is not worth a call. A convolution's taps are.
            ops = {each.op for node in group for each in (node, *map(graph.by_name.__getitem__, node.inputs))}
            is_piece = any(node.op == "linear" for node in group) or "delay" in ops
            yield from [group] if is_piece else ([node] for node in group)


def _can_delegate(node: Node, graph: Graph) -> bool:
    tensors = [each for each in (node, *(graph.by_name[name] for name in node.inputs)) if each.op != "constant"]
    if node.op in ("reshape", "pad"):  # only of the axes after the tokens
        return all(each.dtype == "float32" and each.shape[:2] == [1, -1] for each in tensors)
    if node.op not in _DELEGATED or node.settings.get("exponent", 2) not in (2, 3):
        return False
    return all(each.dtype == "float32" and (each.shape[0] == -1 or each.shape[:2] == [1, -1]) for each in tensors)


def _connected(nodes: list[Node]) -> list[list[Node]]:
    groups: list[set[str]] = []
    for node in nodes:
        names = {node.name, *node.inputs}
        touching = [group for group in groups if not names.isdisjoint(group)]
        groups = [*(group for group in groups if group not in touching), names.union(*touching)]
    return [[node for node in nodes if node.name in group] for group in groups]


def _piece(block: str, nodes: list[Node], graph: Graph) -> Piece:
    own, names = {node.name for node in nodes}, dict.fromkeys(name for node in nodes for name in node.inputs)
    read = [graph.by_name[name] for name in names if name not in own]
    wanted = {graph.result, *(name for node in graph.nodes if node.name not in own for name in node.inputs)}
    return Piece(
        block=block,
        nodes=[*(node for node in read if node.op == "constant"), *nodes],
        inputs=[node for node in read if node.op != "constant"],
        outputs=[node for node in nodes if node.name in wanted],
        count=_TRACED_TOKENS if POSITIONS in graph.by_name else 1,
    )


class PieceModule(nn.Module):
    def __init__(self, piece: Piece, module_of: Callable[[Node], nn.Module | None]) -> None:
        super().__init__()
        self.piece, self.body = piece, GraphModule(piece.nodes, [node.name for node in piece.outputs], module_of)

    def extra_repr(self) -> str:
        """Return its form, without the names, so that each layer's piece can be stamped from the first one's."""
        every = [*self.piece.inputs, *self.piece.nodes]
        numbers = {node.name: number for number, node in enumerate(every)}
        wiring = [(n.op, n.settings, [numbers[name] for name in n.inputs]) for n in self.piece.nodes]
        return repr(([node.shape for node in every], wiring, [numbers[node.name] for node in self.piece.outputs]))

    def forward(self, *inputs: Tensor) -> Sequence[Tensor]:
        return self.body({node.name: x for node, x in zip(self.piece.inputs, inputs, strict=True)})
