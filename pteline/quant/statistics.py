"""What the float model's linears see on the calibration text."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from pteline.model.decoder import Parts, Weights, final_residuals
from pteline.model.spec import FINAL_NORM, HEAD, ModelSpec
from pteline.quant.encodings import input_name

STATISTICS_FILE = "statistics.safetensors"


class _ObservedParts(Parts):
    def __init__(self, spec: ModelSpec, weights: Weights) -> None:
        super().__init__(spec, weights)
        self.sums: dict[str, Tensor] = {}

    def linear(self, name: str) -> nn.Module:
        linear = super().linear(name)
        linear.register_forward_pre_hook(lambda _, inputs: self.observe(name, inputs[0]))
        return linear

    def observe(self, name: str, x: Tensor) -> None:
        self.sums[name] = self.sums.get(name, 0) + x.flatten(0, -2).square().sum(0)


@torch.no_grad()
def input_mean_squares(
    spec: ModelSpec, weights: Weights, windows: list[list[int]], on_layer: Callable[[int, int], None]
) -> dict[str, Tensor]:
    """The mean square of each input channel of each linear, by `<name>.input`."""
    parts = _ObservedParts(spec, weights)
    final_norm = parts.norm(FINAL_NORM)
    for residual in final_residuals(parts, windows, on_layer):
        parts.observe(HEAD, final_norm(residual))
    tokens = sum(map(len, windows))
    return {input_name(name): total / tokens for name, total in parts.sums.items()}
