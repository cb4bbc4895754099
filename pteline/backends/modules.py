"""A graph as a torch module that ExecuTorch can export. Weights are its buffers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pteline.ir.graph import Node
from pteline.ir.interpreter import evaluate, needed
from pteline.ir.rope import angles_at, frequencies
from pteline.ir.torch_operators import compute
from pteline.quant.encodings import WeightEncoding
from pteline.quant.simulation import QuantizedModel


class Applied(nn.Module):
    """A function of a node's inputs, and then of some constants."""

    def __init__(self, function: Callable[..., Tensor], *constants: Tensor | None) -> None:
        super().__init__()
        self.function, self.names = function, [f"constant_{number}" for number in range(len(constants))]
        for name, constant in zip(self.names, constants, strict=True):
            self.register_buffer(name, constant)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs, *(getattr(self, name) for name in self.names))


class QuantizedEmbedding(nn.Module):
    """ExecuTorch's own kernel."""

    def __init__(self, codes: Tensor, scales: Tensor, encoding: WeightEncoding) -> None:
        super().__init__()
        self.encoding = encoding
        if encoding.bits == 4:
            nibbles = (codes + 8).to(torch.uint8)
            codes = nibbles[:, 0::2] << 4 | nibbles[:, 1::2]
        self.codes = nn.Buffer(codes)
        self.scales = nn.Buffer(scales)

    def forward(self, tokens: Tensor) -> Tensor:
        kernels = torch.ops.quantized_decomposed
        kernel = kernels.embedding_4bit if self.encoding.bits == 4 else kernels.embedding_byte
        return kernel.dtype(self.codes, self.scales, None, *self.encoding.limits, tokens, dtype=torch.float32)


class Modules:
    """Makes a node's module, with the method of its operator's name. Without one, the node is plain torch."""

    def __init__(self, model: QuantizedModel) -> None:
        self.model = model

    def __call__(self, node: Node) -> nn.Module | None:
        return getattr(self, node.op)(node) if hasattr(self, node.op) else None

    def constant(self, node: Node) -> nn.Module:
        return Applied(lambda value: value, self.model.weight(node.part_name))

    def embedding(self, node: Node) -> nn.Module:
        if encoding := self.model.encodings.weights.get(node.part_name):
            return QuantizedEmbedding(*self.codes_and_scales(node), encoding)
        table = self.model.weight(node.part_name).to(getattr(torch, self.model.encodings.float_dtype))
        return Applied(lambda tokens, table: functional.embedding(tokens, table).float(), table)

    def linear(self, node: Node) -> nn.Module:
        return Applied(functional.linear, self.model.weight(node.part_name), self.model.bias(node.part_name))

    def rms_norm(self, node: Node) -> nn.Module | None:
        if not node.part:
            return None
        return Applied(lambda x, weight: weight * compute(node, x), self.model.weight(node.part_name))

    def angles(self, node: Node) -> nn.Module:
        return Applied(angles_at, frequencies(**node.settings))

    def codes_and_scales(self, node: Node) -> tuple[Tensor, Tensor]:
        return self.model.codes_and_scales(node.part_name)


class GraphModule(nn.Module):
    """Computes the wanted nodes. Its caller brings the operators that depend on the cache or the runner."""

    def __init__(self, nodes: Sequence[Node], wanted: Sequence[str], module_of: Callable[[Node], Any]) -> None:
        super().__init__()
        self.nodes, self.wanted = needed(nodes, wanted), wanted
        self.of_nodes: Any = nn.ModuleList(map(module_of, self.nodes))

    def forward(self, given: Mapping[str, Tensor], **others: Callable[..., Tensor]) -> list[Tensor]:
        modules = {node.name: module for node, module in zip(self.nodes, self.of_nodes, strict=True)}

        def apply(node: Node, *inputs: Tensor) -> Tensor:
            module = modules[node.name]
            return others.get(node.op, compute)(node, *inputs) if module is None else module(*inputs)

        return list(evaluate(self.nodes, given, self.wanted, apply).values())

    def with_op(self, op: str) -> list[Node]:
        return [node for node in self.nodes if node.op == op]


class OneInput(nn.Module):
    """A graph with one input and one result."""

    def __init__(self, body: GraphModule, **others: Callable[..., Tensor]) -> None:
        super().__init__()
        self.body, self.others = body, others

    def forward(self, x: Tensor) -> Tensor:
        return self.body({self.body.with_op("input")[0].name: x}, **self.others)[0]
