"""What the nodes of a decoding step depend on, and their values at any length of the past.

The pass knows no model's way to spell a mask. It runs those nodes, and looks at what they give.
"""

from collections.abc import Mapping
from operator import attrgetter
from typing import Any

import torch
from torch import fx

from pteline.errors import InputError

TOKENS, MASK, POSITIONS = "input_ids", "attention_mask", "position_ids"
SIZE = torch.ops.aten.sym_size.int


class UnpageableError(InputError):
    def __init__(self, node: fx.Node, reason: str) -> None:
        module = next((path for path, _ in reversed(node.meta.get("nn_module_stack", {}).values()) if path), None)
        super().__init__(f"the node {node.name}{f' in {module}' if module else ''} {reason}")


class DecodeGraph:
    """A graph that takes one token for each row of a batch. Its inputs, other than the three named, are caches."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.module, self.graph = module, module.graph
        self.inputs = {node.name: node for node in self.graph.find_nodes(op="placeholder")}
        self.caches = [node for name, node in self.inputs.items() if name not in (TOKENS, MASK, POSITIONS)]
        self.batch = traced_shape(self.inputs[TOKENS])[0]
        self.from_tokens = {self.inputs[TOKENS], *self.caches}
        self.from_length = {*self.caches, *filter(None, [self.inputs.get(MASK)])}
        for node in self.graph.nodes:
            if node.target is SIZE:
                if not is_batch_size(node) and node.all_input_nodes[0] in self.from_length:
                    self.from_length.add(node)
                continue
            for reached in (self.from_tokens, self.from_length):
                reached |= {node} if not reached.isdisjoint(node.all_input_nodes) else set()

    def data_inputs(self, node: fx.Node) -> list[fx.Node]:
        return [each for each in node.all_input_nodes if each in self.from_tokens]


class ProbeValues:
    """Values when every row has `past` tokens before it and none is padding. `given` ones are taken as they are."""

    def __init__(self, step: DecodeGraph, past: int, given: Mapping[fx.Node, Any] | None = None) -> None:
        self._step, self.past, self.values = step, past, dict(given or {})

    def __call__(self, argument: Any) -> Any:
        return fx.node.map_arg(argument, self._value)

    def _value(self, node: fx.Node) -> Any:
        if node not in self.values:
            self.values[node] = self._computed(node)
        return self.values[node]

    def _computed(self, node: Any) -> Any:
        if node.op == "call_function":
            return node.target(*self(node.args), **self(node.kwargs))
        if node.op == "get_attr":
            return attrgetter(node.target)(self._step.module)
        example, length = node.meta["val"], self.past + (node.name == MASK)
        shape = [self._step.batch, *(size if isinstance(size, int) else length for size in example.shape[1:])]
        return torch.full((), {MASK: 1, POSITIONS: self.past}.get(node.name, 0), dtype=example.dtype).expand(shape)


def is_batch_size(node: Any) -> bool:
    return node.target is SIZE and node.args[1] == 0 and node.all_input_nodes[0].op == "placeholder"


def traced_shape(node: fx.Node) -> list[int]:
    return [size if isinstance(size, int) else size.node.hint for size in node.meta["val"].shape]
