"""Writing a `Graph` node by node. Reshapes that follow one another become one, or none."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from pteline.model.graph import Graph, Node

Value = Node


class Builder:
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
        self._weights[f"{node.name}.weight"] = value.reshape(node.shape)
        return node

    def weighted(
        self, op: str, part: str | None, x: Value, shape: Sequence[int], weight: Tensor, bias: Tensor | None = None
    ) -> Value:
        """A weight that is no part gets a name that no recipe knows."""
        if part in self._nodes:
            return self.emit(op, [x], shape, part=part)
        node = self.emit(op, [x], shape, name=part)
        self._weights |= {f"{node.name}.weight": weight} | ({} if bias is None else {f"{node.name}.bias": bias})
        return node

    def cast(self, x: Any, kind: str) -> Any:
        if not isinstance(x, Value):
            return torch.as_tensor(x, dtype=getattr(torch, kind))
        return x if x.dtype == kind else self.emit("cast", [x], x.shape, kind, dtype=kind)

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        x = self._nodes[x.inputs[0]] if x.op == "reshape" else x
        wanted = [max(size, -1) for size in shape]
        shape = [prod(x.shape) // -prod(wanted) if size < 0 else size for size in wanted]
        return x if x.shape == shape else self.emit("reshape", [x], shape, x.dtype, shape=wanted)

    def before_reshape(self, x: Value) -> Value:
        """What `x` was reshaped from, if that has the same rows."""
        source = self._nodes[x.inputs[0]] if x.op == "reshape" else x
        return source if source.shape[-1] == x.shape[-1] else x

    def slice(self, x: Value, axis: int, start: int, stop: int, step: int = 1) -> Value:
        axis %= len(x.shape)
        shape = [*x.shape[:axis], len(range(start, stop, step)), *x.shape[axis + 1 :]]
        return self.emit("slice", [x], shape, x.dtype, axis=axis, start=start, stop=stop, step=step)

    def finish(self, logits: Value) -> tuple[Graph, dict[str, Tensor]]:
        needed = {logits.name, "tokens", "positions"}
        for node in reversed(self._nodes.values()):
            needed |= set(node.inputs) if node.name in needed else set()
        nodes = _with_last([node for node in self._nodes.values() if node.name in needed])
        weights = {name: tensor for name, tensor in self._weights.items() if name.rpartition(".")[0] in needed}
        return Graph(nodes=nodes), weights


def _with_last(nodes: list[Node]) -> list[Node]:
    """After the last attention, only the tokens whose logits are wanted go on."""
    by_name, final = {node.name: node for node in nodes}, [node for node in nodes if node.op == "attention"][-1]
    later, result = set[str](), dict[str, Node]()
    for node in nodes:
        if final.name in node.inputs or not later.isdisjoint(node.inputs):
            later.add(node.name)
            crossing = {n: f"last_{n}" for n in node.inputs if n not in later and by_name[n].op != "constant"}
            for name, last in crossing.items():
                source = by_name[name]
                result.setdefault(
                    last, Node(name=last, op="last", inputs=[name], shape=source.shape, dtype=source.dtype)
                )
            node = node.model_copy(update={"inputs": [crossing.get(name, name) for name in node.inputs]})
        result[node.name] = node
    return list(result.values())
