"""SmoothQuant (Xiao et al., 2023) on the inner channels of each gated MLP, which no folded rotation can reach."""

from collections.abc import Mapping

from torch import Tensor

from pteline.ir.graph import Graph
from pteline.ir.model import Model, Weights
from pteline.ir.structure import Structure
from pteline.quant.setup import Setup
from pteline.quant.statistics import SHARES

# How much of a channel's magnitude moves from the activation into down_proj's column.
_STRENGTH = 0.5
_LIMIT = 8.0


def smooth(model: Model, setup: Setup) -> Model:
    return Model(model.graph, SmoothedWeights(model.graph, model.weights, factors_of(model.graph, setup)))


def factors_of(graph: Graph, setup: Setup) -> dict[str, Tensor]:
    """Return what each gated linear's inputs are divided by, under its name."""
    if not (setup.methods.smooth and setup.encodings.weights) or setup.encodings.centred:
        return {}
    return {part: smoothing_factors(setup.statistics[part + SHARES]) for part in Structure(graph).gated_linears()}


def smoothing_factors(shares: Tensor) -> Tensor:
    """`shares` is each channel's mean share of a token's power."""
    return (shares / shares.median().clamp(min=1e-20)).pow(_STRENGTH / 2).clamp(1 / _LIMIT, _LIMIT)


class SmoothedWeights:
    """Divides the rows of up_proj by an MLP's factors, and multiplies the columns of down_proj."""

    def __init__(self, graph: Graph, weights: Weights, factors: Mapping[str, Tensor]) -> None:
        self._weights, self._columns = weights, factors
        self._rows = {up: factors[down] for down, up in Structure(graph).gated_linears().items() if down in factors}

    def __contains__(self, name: object) -> bool:
        return name in self._weights

    def __getitem__(self, name: str) -> Tensor:
        tensor, (part, _, role) = self._weights[name], name.rpartition(".")
        if part in self._columns and role == "weight":
            return tensor * self._columns[part]
        if part in self._rows:
            return tensor / self._rows[part].view(-1, *[1] * (tensor.dim() - 1))
        return tensor
