"""The KL that each weight would add at each precision: its Fisher information times its measured rounding error."""

from collections.abc import Mapping

from torch import Tensor

from pteline.model.decoder import Parts
from pteline.model.spec import EMBEDDING, HEAD, HEAD_MIX
from pteline.quant.allocation import Losses
from pteline.quant.encodings import WeightEncoding, common_rows
from pteline.quant.fisher import EMBEDDING_CURVATURE, FREQUENCIES, ROWS, table_hessian
from pteline.quant.gptq import share_left
from pteline.quant.rounding import dequantize, round_to_nearest

_SAMPLED_ROWS = 64


def estimate_losses(parts: Parts, choices: Mapping[str, list[WeightEncoding]], fisher: dict[str, Tensor]) -> Losses:
    losses = {}
    for name, schemes in choices.items():
        weight = parts.weight(name)
        powers = weight.norm(dim=1).square() / weight.shape[1]
        if_all_lost = float(_row_costs(name, parts, fisher) @ powers)
        sample = weight[:: max(1, len(weight) // _SAMPLED_ROWS)]
        losses[name] = {scheme: if_all_lost * _share_lost(sample, scheme) for scheme in schemes}
    if parts.has(HEAD_MIX):  # at 4 bits, the commonest rows are rounded twice and lose next to nothing
        frequencies = fisher[FREQUENCIES]
        rare = float(frequencies[common_rows(parts.spec) :].sum() / frequencies.sum().clamp(min=1e-20))
        losses[HEAD] = {scheme: kl * (rare if scheme.bits == 4 else 1) for scheme, kl in losses[HEAD].items()}
    return losses


def _row_costs(name: str, parts: Parts, fisher: dict[str, Tensor]) -> Tensor:
    frequencies = fisher[FREQUENCIES]
    if name == EMBEDDING:
        shares = frequencies / frequencies.sum().clamp(min=1e-20)
        return shares * fisher[EMBEDDING_CURVATURE] * parts.spec.hidden_size / 2
    if name == HEAD:
        hessian = table_hessian(parts, fisher)
        return frequencies * float(hessian.matrix.diagonal().sum() * share_left(hessian.damped())) / 2
    return fisher[name + ROWS]


def _share_lost(rows: Tensor, scheme: WeightEncoding) -> float:
    errors = (dequantize(*round_to_nearest(rows, scheme)) - rows).square().sum(1)
    return float((errors / rows.square().sum(1).clamp(min=1e-30)).mean())
