"""Centring each linear's inputs, and sharing their spread with its weights (SmoothQuant; Xiao et al., 2023).

It takes two more nodes before each linear, and serves a graph whose residual cannot be rotated.
"""

from functools import lru_cache

from torch import Tensor

from pteline.ir.model import Model
from pteline.ir.structure import Structure
from pteline.quant.forms import FACTOR, SHIFT, centred
from pteline.quant.setup import Setup
from pteline.quant.statistics import DEVIATIONS, MEANS

_ROLES = (".weight", ".bias", f"{SHIFT}.weight", f"{FACTOR}.weight")


def centre(model: Model, setup: Setup) -> Model:
    if not setup.encodings.centred:
        return model
    parts = [node.part_name for node in model.graph.with_op("linear") if node.part_name in setup.encodings.weights]
    return Model(centred(model.graph, parts), _CentredWeights(model, parts, setup.statistics))


class _CentredWeights:
    def __init__(self, model: Model, parts: list[str], statistics: dict[str, Tensor]) -> None:
        self._model, self._statistics, self._tensors_of = model, statistics, lru_cache(maxsize=1)(self._centred)
        self._owners = {part + role: part for part in parts for role in _ROLES}
        self._gives_logits = Structure(model.graph).before(model.graph.result).part_name

    def __contains__(self, name: object) -> bool:
        return name in self._owners or name in self._model.weights

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors_of(self._owners[name])[name] if name in self._owners else self._model.weights[name]

    def _centred(self, part: str) -> dict[str, Tensor]:
        weight, bias = self._model.weight(part), self._model.bias(part)
        if part == self._gives_logits:  # what all rows have in common moves every logit alike
            weight = weight - weight.mean(0)
        shift, spread = (self._statistics[part + kind] for kind in (MEANS, DEVIATIONS))
        size = weight.square().mean(0).sqrt()
        factor = ((size + 0.01 * size.mean() + 1e-12) / (spread + 0.01 * spread.mean() + 1e-12)).sqrt()
        tensors = (weight / factor, weight @ shift + (0 if bias is None else bias), shift, factor)
        return {part + role: tensor for role, tensor in zip(_ROLES, tensors, strict=True)}
