"""Cutting a traced graph into pieces that each become one delegate call, and the nodes that stock kernels run.

A piece is linears with the arithmetic around them. XNNPACK cannot slice a tensor of dynamic size, so that stays out.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor, nn
from torch.nn import functional

from pteline.backends.xnnpack.parts import SigmoidGelu, XnnpackParts
from pteline.model.graph import Graph, Node
from pteline.model.graph_runner import compute, module_of, modules_of

_TRACED_TOKENS = 128
_PLAIN = ("linear", "add", "sub", "mul", "div", "rsqrt", "tanh", "sigmoid", "relu", "silu", "gelu")
_RESPELLED = ("mean", "layer_norm", "gelu_tanh", "pow")


@dataclass(frozen=True)
class GraphPiece:
    nodes: list[Node]  # with its constants
    inputs: list[Node]
    outputs: list[Node]

    @property
    def name(self) -> str:
        return self.nodes[-1].name

    def example_inputs(self) -> tuple[Tensor, ...]:
        return tuple(torch.zeros(_TRACED_TOKENS, *node.shape[1:]) for node in self.inputs)


def cut_graph(graph: Graph) -> list[Node | GraphPiece]:
    """In an order in which they can run. Constants are left to those that read them."""
    by_name, steps = {node.name: node for node in graph.nodes}, list[Node | GraphPiece]()
    done = {node.name for node in graph.nodes if node.op == "constant"}
    waiting = [node for node in graph.nodes if node.name not in done]

    def take(is_delegated: bool) -> list[Node]:
        taken = []
        for node in waiting:
            if _can_delegate(node, by_name) == is_delegated and done.issuperset(node.inputs):
                taken.append(node)
                done.add(node.name)
        waiting[:] = [node for node in waiting if node.name not in done]
        return taken

    while waiting:
        steps += take(False)
        for group in _connected(take(True)):
            steps += [_piece(group, graph, by_name)] if any(node.op == "linear" for node in group) else group
    return steps


def _can_delegate(node: Node, by_name: dict[str, Node]) -> bool:
    if node.op not in (*_PLAIN, *_RESPELLED) or node.settings.get("exponent", 2) not in (2, 3):
        return False
    tensors = [node, *(by_name[name] for name in node.inputs)]
    return all(each.dtype == "float32" and (each.op == "constant" or each.shape[0] == -1) for each in tensors)


def _connected(nodes: list[Node]) -> list[list[Node]]:
    groups: list[set[str]] = []
    for node in nodes:
        names = {node.name, *node.inputs}
        touching = [group for group in groups if not names.isdisjoint(group)]
        groups = [*(group for group in groups if group not in touching), names.union(*touching)]
    return [[node for node in nodes if node.name in group] for group in groups]


def _piece(nodes: list[Node], graph: Graph, by_name: dict[str, Node]) -> GraphPiece:
    own = {node.name for node in nodes}
    read = [by_name[name] for name in dict.fromkeys(name for node in nodes for name in node.inputs) if name not in own]
    wanted = {graph.nodes[-1].name, *(name for node in graph.nodes if node.name not in own for name in node.inputs)}
    return GraphPiece(
        nodes=[*(node for node in read if node.op == "constant"), *nodes],
        inputs=[node for node in read if node.op != "constant"],
        outputs=[node for node in nodes if node.name in wanted],
    )


class _Mean(nn.Module):
    """XNNPACK has no mean over the last axis, so a product with a constant row takes it."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.average = nn.Buffer(torch.full((1, width), 1 / width))

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.average)


class _LayerNorm(_Mean):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__(width)
        self.eps = nn.Buffer(torch.tensor([eps]))

    def forward(self, x: Tensor) -> Tensor:
        x = x - super().forward(x)
        return x * torch.rsqrt(functional.linear(x * x, self.average, self.eps))


class PieceModule(nn.Module):
    def __init__(self, piece: GraphPiece, parts: XnnpackParts) -> None:
        super().__init__()
        self.piece, widths = piece, {node.name: node.shape[-1] for node in (*piece.inputs, *piece.nodes)}
        makers: dict[str, Callable[[Node], nn.Module]] = {
            "mean": lambda node: _Mean(widths[node.inputs[0]]),
            "layer_norm": lambda node: _LayerNorm(node.shape[-1], node.settings["eps"]),
            "gelu_tanh": lambda node: SigmoidGelu(),
        }
        self.weighted = modules_of(
            makers[node.op](node) if node.op in makers else module_of(node, parts) for node in piece.nodes
        )

    def extra_repr(self) -> str:
        """Its form, without the names, so that each layer's piece can be stamped from the first one's."""
        every = [*self.piece.inputs, *self.piece.nodes]
        numbers = {node.name: number for number, node in enumerate(every)}
        wiring = [(n.op, n.settings, [numbers[name] for name in n.inputs]) for n in self.piece.nodes]
        return repr(([node.shape for node in every], wiring, [numbers[node.name] for node in self.piece.outputs]))

    def forward(self, *inputs: Tensor) -> Sequence[Tensor]:
        values = {node.name: x for node, x in zip(self.piece.inputs, inputs, strict=True)}
        for node, module in zip(self.piece.nodes, self.weighted, strict=True):
            given = [values[name] for name in node.inputs]
            if node.op == "pow":
                values[node.name] = reduce(torch.mul, given * int(node.settings["exponent"]))
            else:
                values[node.name] = compute(node, given) if module is None else module(*given)
        return tuple(values[node.name] for node in self.piece.outputs)
