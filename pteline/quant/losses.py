"""The KL that each weight would add at each precision: its measured sensitivity times its measured rounding error."""

from collections.abc import Mapping

from torch import Tensor

from pteline.model.decoder import Parts
from pteline.model.spec import EMBEDDING, HEAD, HEAD_MIX
from pteline.quant.allocation import Losses
from pteline.quant.encodings import WeightEncoding, common_rows
from pteline.quant.gptq import share_left
from pteline.quant.rounding import dequantize, round_weight
from pteline.quant.sensitivity import EMBEDDING_CURVATURE, FREQUENCIES, ROWS, table_moments

_SAMPLED_ROWS = 64


def estimate_losses(
    parts: Parts, choices: Mapping[str, list[WeightEncoding]], sensitivity: dict[str, Tensor]
) -> Losses:
    losses = {}
    for name, grids in choices.items():
        weight = parts.weight(name)
        powers = weight.norm(dim=1).square() / weight.shape[1]
        if_all_lost = float(_row_costs(name, parts, sensitivity) @ powers)
        sample = weight[:: max(1, len(weight) // _SAMPLED_ROWS)]
        losses[name] = {grid: if_all_lost * _share_lost(sample, grid) for grid in grids}
    if parts.has(HEAD_MIX):  # at 4 bits, the commonest rows are rounded twice and lose next to nothing
        frequencies = sensitivity[FREQUENCIES]
        rare = float(frequencies[common_rows(parts.spec) :].sum() / frequencies.sum().clamp(min=1e-20))
        losses[HEAD] = {grid: kl * (rare if grid.bits == 4 else 1) for grid, kl in losses[HEAD].items()}
    return losses


def _row_costs(name: str, parts: Parts, sensitivity: dict[str, Tensor]) -> Tensor:
    frequencies = sensitivity[FREQUENCIES]
    if name == EMBEDDING:
        shares = frequencies / frequencies.sum().clamp(min=1e-20)
        return shares * sensitivity[EMBEDDING_CURVATURE] * parts.spec.hidden_size / 2
    if name == HEAD:
        moments = table_moments(parts, sensitivity)
        return frequencies * float(moments.matrix.diagonal().sum() * share_left(moments.damped())) / 2
    return sensitivity[name + ROWS]


def _share_lost(rows: Tensor, grid: WeightEncoding) -> float:
    errors = (dequantize(*round_weight(rows, grid)) - rows).square().sum(1)
    return float((errors / rows.square().sum(1).clamp(min=1e-30)).mean())
