"""The quantized model in float arithmetic: what a correct .pte must compute."""

from pathlib import Path

import torch
from torch import Tensor

from pteline.checkpoint.weights import weights_in
from pteline.ir.graph import GRAPH_FILE, Graph, Node
from pteline.ir.model import Model, with_rows
from pteline.ir.torch_operators import TorchOperators
from pteline.model.graphs import graph_of
from pteline.model.spec import ModelSpec
from pteline.quant.encodings import ENCODINGS_FILE, Encodings, input_name


def dequantize(codes: Tensor, scales: Tensor) -> Tensor:
    return (
        codes.to(torch.float32, copy=True).view(*scales.shape, -1).mul_(scales.float().unsqueeze(-1)).view(codes.shape)
    )


class QuantizedModel(Model):
    """Reads a folder of the quantize stage. `rows` are what negative tokens stand for.

    A folder of format version 1 has no graph, which then follows from `spec`.
    """

    def __init__(self, folder: Path, spec: ModelSpec | None = None, rows: Tensor | None = None) -> None:
        self.encodings, path = Encodings.read(folder / ENCODINGS_FILE), folder / GRAPH_FILE
        graph = self.encodings.applied_to(graph_of(spec)) if spec and not path.exists() else Graph.read(path)
        super().__init__(graph, with_rows(weights_in(folder), rows))

    def codes_and_scales(self, part: str) -> tuple[Tensor, Tensor]:
        return self.weights[f"{part}.weight"], self.weights[f"{part}.scales"]

    def weight(self, part: str) -> Tensor:
        return dequantize(*self.codes_and_scales(part)) if part in self.encodings.weights else super().weight(part)


class RoundingOperators(TorchOperators):
    """Rounds the inputs of the linears that round theirs in the file."""

    model: QuantizedModel

    def linear(self, node: Node, x: Tensor) -> Tensor:
        is_rounded = input_name(node.part_name) in self.model.encodings.activations
        return super().linear(node, round_tokens(x) if is_rounded else x)


def round_tokens(x: Tensor) -> Tensor:
    """Round each token's values to 256 levels that span them and include zero."""
    low, high = x.amin(-1, keepdim=True).clamp(max=0), x.amax(-1, keepdim=True).clamp(min=0)
    scale = ((high - low) / 255).clamp(min=torch.finfo(torch.float32).tiny)
    zero = (-low / scale).round()
    return (x / scale).round_().add_(zero).clamp_(0, 255).sub_(zero).mul_(scale)
