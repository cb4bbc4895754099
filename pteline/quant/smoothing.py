"""SmoothQuant (Xiao et al., 2023) on each MLP's inner channels, which no folded rotation can reach."""

from collections.abc import Mapping

from torch import Tensor

from pteline.model.decoder import Weights
from pteline.quant.statistics import SHARES

# How much of a channel's magnitude moves from the activation into down_proj's column.
_STRENGTH = 0.5
_LIMIT = 8.0


def smoothing_factors(shares: Tensor) -> Tensor:
    """`shares` is each channel's mean share of a token's power."""
    return (shares / shares.median().clamp(min=1e-20)).pow(_STRENGTH / 2).clamp(1 / _LIMIT, _LIMIT)


def inner_factors(statistics: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        name.removesuffix(SHARES): smoothing_factors(shares)
        for name, shares in statistics.items()
        if name.endswith(SHARES)
    }


class SmoothedWeights:
    """Divides the rows of up_proj by an MLP's factors, and multiplies the columns of down_proj."""

    def __init__(self, weights: Weights, factors: Mapping[str, Tensor]) -> None:
        self._weights = weights
        self._factors = factors

    def __contains__(self, name: object) -> bool:
        return name in self._weights

    def __getitem__(self, name: str) -> Tensor:
        tensor, mlp = self._weights[name], name.rsplit(".", 2)[0]
        if name.endswith(".down_proj.weight"):
            return tensor * self._factors[mlp].to(tensor.device)
        if ".up_proj." in name:
            return tensor / self._factors[mlp].to(tensor.device).view(-1, *[1] * (tensor.dim() - 1))
        return tensor
