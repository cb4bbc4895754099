"""Writing a traced graph, whose weights are tensors at hand. Reshapes in a row become one, or none."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from pteline.errors import InputError
from pteline.ir.graph import POSITIONS, TOKENS, Node, Part
from pteline.ir.interpreter import needed

Value = Node


class TraceBuilder:
    def __init__(self) -> None:
        self._nodes: dict[str, Node] = {}
        self._weights: dict[str, Tensor] = {}

    def emit(
        self, op: str, inputs: Sequence[Value | Tensor], shape: Sequence[int], kind: str = "float32", /, **settings: Any
    ) -> Value:
        names = [(self._constant(each) if isinstance(each, Tensor) else each).name for each in inputs]
        name = settings.pop("name", None) or f"{op}_{len(self._nodes)}"
        self._nodes[name] = Node(name=name, op=op, inputs=names, shape=shape, dtype=kind, settings=settings)
        return self._nodes[name]

    def _constant(self, value: Tensor) -> Value:
        node = self.emit("constant", [], value.shape or [1], str(value.dtype).removeprefix("torch."))
        return self._with_part(node, value.reshape(node.shape))

    def weighted(
        self, op: str, part: str | None, x: Value, shape: Sequence[int], weight: Tensor, bias: Tensor | None = None
    ) -> Value:
        """A weight that has no name gets one that no recipe knows."""
        if part in self._nodes:
            raise InputError(f"it uses the weight {part} twice, and each use would be rounded for itself")
        return self._with_part(self.emit(op, [x], shape, name=part), weight, bias)

    def _with_part(self, node: Node, weight: Tensor, bias: Tensor | None = None) -> Value:
        self._weights |= {f"{node.name}.weight": weight} | ({} if bias is None else {f"{node.name}.bias": bias})
        kind: Any = node.op
        self._nodes[node.name] = node.changed(part=Part(node.name, kind, tuple(weight.shape), bias is not None))
        return self._nodes[node.name]

    def cast(self, x: Any, kind: str) -> Any:
        if not isinstance(x, Value):
            return torch.as_tensor(x, dtype=getattr(torch, kind))
        return x if x.dtype == kind else self.emit("cast", [x], x.shape, kind, dtype=kind)

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        x = self._nodes[x.inputs[0]] if x.op == "reshape" else x
        wanted = [max(size, -1) for size in shape]
        shape = [prod(x.shape) // -prod(wanted) if size < 0 else size for size in wanted]
        return x if x.shape == shape else self.emit("reshape", [x], shape, x.dtype)

    def before_reshape(self, x: Value) -> Value:
        """What `x` was reshaped from, if that has the same rows."""
        source = self._nodes[x.inputs[0]] if x.op == "reshape" else x
        return source if source.shape[-1] == x.shape[-1] else x

    def slice(self, x: Value, axis: int, start: int, stop: int, step: int = 1) -> Value:
        axis %= len(x.shape)
        shape = [*x.shape[:axis], len(range(start, stop, step)), *x.shape[axis + 1 :]]
        return self.emit("slice", [x], shape, x.dtype, axis=axis, start=start, stop=stop, step=step)

    def finish(self, logits: Value) -> tuple[list[Node], dict[str, Tensor]]:
        nodes = {node.name: node for node in needed(self._nodes.values(), [logits.name, TOKENS, POSITIONS])}
        return list(nodes.values()), {name: x for name, x in self._weights.items() if name.rpartition(".")[0] in nodes}
