"""Running a `Graph` in torch. A `Parts` decides what its linears are, and the caller how it attends."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pteline.model.decoder import Parts
from pteline.model.graph import AttentionShape, Graph, Node

Attend = Callable[[AttentionShape, Tensor, Tensor, Tensor], Tensor]

_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "reshape": lambda x, shape: x.reshape(shape),
    "permute": lambda x, order: x.permute(order),
    "slice": lambda x, axis, start, stop, step: torch.ops.aten.slice(x, axis, start, stop, step),
    "cat": lambda *pieces, axis: torch.cat(pieces, axis),
    "pad": lambda x, after: functional.pad(x, (0, after)),
    "gather": lambda x, indices, axis: x.index_select(axis, indices),
    "cast": lambda x, dtype: x.to(getattr(torch, dtype)),
    "pow": lambda x, exponent: x.pow(exponent),
    "mean": lambda x: x.mean(-1, keepdim=True),
    "layer_norm": lambda x, eps: functional.layer_norm(x, x.shape[-1:], eps=eps),
    "clamp": lambda x, low, high: x.clamp(low, high),
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


def compute(node: Node, inputs: Sequence[Tensor]) -> Tensor:
    """Of a node that has no weight and treats each token alone."""
    return (_OPERATIONS.get(node.op) or getattr(torch, node.op))(*inputs, **node.settings)


def token_axis(node: Node) -> int:
    return node.shape.index(-1)


def causal_attention(shape: AttentionShape, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Of one sequence, whose last tokens the queries are."""
    distances = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    bias = torch.where((distances >= 0) & (distances < (shape.window or len(k))), 0.0, -torch.inf)
    if shape.slopes:
        bias = bias - torch.tensor(shape.slopes)[:, None, None] * distances
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    attended = functional.scaled_dot_product_attention(q, k, v, bias.to(q.dtype), scale=shape.scale, enable_gqa=True)
    return attended[0].transpose(0, 1)


def window_inputs(windows: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor, Attend]:
    """The tokens of several windows end to end, their positions, and attention that keeps them apart."""
    lengths = list(map(len, windows))

    def attend(shape: AttentionShape, *qkv: Tensor) -> Tensor:
        return torch.cat(list(map(partial(causal_attention, shape), *(x.split(lengths) for x in qkv))))

    tokens = torch.tensor([token for window in windows for token in window])
    return tokens, torch.cat([torch.arange(length) for length in lengths]), attend


def modules_of(modules: Iterable[Any]) -> Any:
    """A list that torch can see into, with None where a node has no module."""
    return nn.ModuleList(modules)


class GraphRunner(nn.Module):
    """It holds the whole model."""

    def __init__(self, graph: Graph, parts: Parts) -> None:
        super().__init__()
        self.graph = graph
        self.weighted = modules_of(module_of(node, parts) for node in graph.nodes)

    def forward(self, tokens: Tensor, positions: Tensor, attend: Attend, kept: Tensor) -> Tensor:
        """The logits of the tokens whose indices are `kept`."""
        values, last_uses = {"tokens": tokens, "positions": positions}, self.graph.last_uses()
        for node, module in zip(self.graph.nodes, self.weighted, strict=True):
            if node.name not in values:
                values[node.name] = run_node(node, module, [values[name] for name in node.inputs], attend, kept)
            for name in {name for name in node.inputs if last_uses[name] == node.name}:
                del values[name]
        return values[self.graph.nodes[-1].name]


class Constant(nn.Module):
    def __init__(self, value: Tensor) -> None:
        super().__init__()
        self.value = nn.Buffer(value)

    def forward(self) -> Tensor:
        return self.value


def module_of(node: Node, parts: Parts) -> nn.Module | None:
    if node.op == "constant":
        return Constant(parts.weights[f"{node.name}.weight"])
    return parts.linear(node.part) if node.op == "linear" else parts.embedding() if node.op == "embedding" else None


def run_node(
    node: Node, module: nn.Module | None, inputs: list[Tensor], attend: Attend | None, kept: Tensor | None
) -> Tensor:
    if module is not None:
        return module(*inputs)
    if node.op == "last":
        return inputs[0] if kept is None else inputs[0].index_select(token_axis(node), kept)
    return attend(node.attention, *inputs) if attend and node.op == "attention" else compute(node, inputs)
