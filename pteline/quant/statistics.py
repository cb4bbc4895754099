"""The power of each inner channel of each MLP in the float model."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from pteline.model.decoder import Parts, Weights, final_residuals
from pteline.model.spec import ModelSpec

STATISTICS_FILE = "statistics.safetensors"
# Suffixes to an MLP's name. The first token can dominate a mean square; it cannot dominate a mean share of the power.
MEAN_SQUARES = ".mean_squares"
SHARES = ".shares"


class _PowerParts(Parts):
    def __init__(self, spec: ModelSpec, weights: Weights) -> None:
        super().__init__(spec, weights)
        self.sums: dict[str, Tensor] = {}

    def linear(self, name: str) -> nn.Module:
        linear = super().linear(name)
        if name.endswith(".down_proj"):
            linear.register_forward_pre_hook(lambda _, inputs: self.observe(name.rpartition(".")[0], inputs[0]))
        return linear

    def observe(self, mlp: str, x: Tensor) -> None:
        squares = x.flatten(0, -2).square()
        shares = squares / squares.sum(1, keepdim=True).clamp(min=1e-20)
        for name, values in ((mlp + MEAN_SQUARES, squares), (mlp + SHARES, shares)):
            self.sums[name] = self.sums.get(name, 0) + values.sum(0)


@torch.no_grad()
def channel_statistics(
    spec: ModelSpec, weights: Weights, windows: list[list[int]], on_layer: Callable[[int, int], None]
) -> dict[str, Tensor]:
    parts = _PowerParts(spec, weights)
    final_residuals(parts, windows, on_layer)
    tokens = sum(map(len, windows))
    return {name: total.cpu() / tokens for name, total in parts.sums.items()}
