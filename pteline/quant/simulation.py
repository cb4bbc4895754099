"""The quantized model in float arithmetic: what a correct .pte must compute."""

from pathlib import Path

import torch
from torch import Tensor, nn

from pteline.checkpoint.weights import weights_in
from pteline.model.decoder import Parts
from pteline.model.spec import ModelSpec
from pteline.quant.encodings import ENCODINGS_FILE, Encodings, input_name
from pteline.quant.rounding import dequantize


class DynamicRounding(nn.Module):
    """Rounds each token's values to 256 levels that span them and include zero."""

    def forward(self, x: Tensor) -> Tensor:
        low, high = x.amin(-1, keepdim=True).clamp(max=0), x.amax(-1, keepdim=True).clamp(min=0)
        scale = ((high - low) / 255).clamp(min=torch.finfo(torch.float32).tiny)
        zero = (-low / scale).round()
        return (x / scale).round_().add_(zero).clamp_(0, 255).sub_(zero).mul_(scale)


class QuantizedParts(Parts):
    """Reads the quantize stage's folder. Activations stay in float."""

    def __init__(self, spec: ModelSpec, folder: Path) -> None:
        super().__init__(spec, weights_in(folder))
        self.encodings = Encodings.read(folder / ENCODINGS_FILE)

    def codes_and_scales(self, name: str) -> tuple[Tensor, Tensor]:
        return self.weights[f"{name}.weight"], self.weights[f"{name}.scales"]

    def weight(self, name: str) -> Tensor:
        return dequantize(*self.codes_and_scales(name)) if name in self.encodings.weights else super().weight(name)


class SimulatedParts(QuantizedParts):
    """Rounds activations too."""

    def linear(self, name: str) -> nn.Module:
        linear = super().linear(name)
        return nn.Sequential(DynamicRounding(), linear) if input_name(name) in self.encodings.activations else linear
