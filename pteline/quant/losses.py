"""The KL that each weight would add at each precision: its Fisher information times its measured rounding error."""

from collections.abc import Mapping

from torch import Tensor

from pteline.ir.model import Model
from pteline.model.spec import HEAD
from pteline.quant.allocation import Losses
from pteline.quant.encodings import WeightEncoding
from pteline.quant.fisher import CURVATURE, ROWS, table_hessian
from pteline.quant.forms import HEAD_MIX, common_rows
from pteline.quant.methods.rtn import round_to_nearest
from pteline.quant.simulation import dequantize
from pteline.quant.statistics import FREQUENCIES

_SAMPLED_ROWS = 64


def estimate_losses(model: Model, choices: Mapping[str, list[WeightEncoding]], fisher: dict[str, Tensor]) -> Losses:
    losses = {}
    for name, schemes in choices.items():
        if name not in model.graph.parts:  # tracing found no use of it
            losses[name] = dict.fromkeys(schemes, 0.0)
            continue
        weight = model.weight(name)
        powers = weight.norm(dim=1).square() / weight.shape[1]
        if_all_lost = float(_row_costs(name, model, fisher) @ powers)
        sample = weight[:: max(1, len(weight) // _SAMPLED_ROWS)]
        losses[name] = {scheme: if_all_lost * _share_lost(sample, scheme) for scheme in schemes}
    if HEAD_MIX in model.graph.parts:  # at 4 bits, the commonest rows are rounded twice and lose next to nothing
        frequencies = fisher[FREQUENCIES]
        rare = float(frequencies[common_rows(model.graph) :].sum() / frequencies.sum().clamp(min=1e-20))
        losses[HEAD] = {scheme: kl * (rare if scheme.bits == 4 else 1) for scheme, kl in losses[HEAD].items()}
    return losses


def _row_costs(name: str, model: Model, fisher: dict[str, Tensor]) -> Tensor:
    frequencies = fisher[FREQUENCIES]
    if model.graph.parts[name].kind == "embedding":
        shares = frequencies / frequencies.sum().clamp(min=1e-20)
        return shares * fisher[name + CURVATURE] * model.graph.parts[name].shape[1] / 2
    if name == HEAD:
        hessian = table_hessian(model, fisher)
        return frequencies * float(hessian.matrix.diagonal().sum() * hessian.share_left()) / 2
    return fisher[name + ROWS]


def _share_lost(rows: Tensor, scheme: WeightEncoding) -> float:
    errors = (dequantize(*round_to_nearest(rows, scheme)) - rows).square().sum(1)
    return float((errors / rows.square().sum(1).clamp(min=1e-30)).mean())
