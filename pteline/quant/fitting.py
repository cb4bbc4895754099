"""Rounding one linear, given what it receives and what it should give."""

import torch
from torch import Tensor

from pteline.quant.effort import hessian_width
from pteline.quant.fisher import FIRST, OUTPUTS
from pteline.quant.hessian import Hessian, Products, WindowRows
from pteline.quant.methods.gptaq import gptaq_weight
from pteline.quant.methods.gptq import gptq
from pteline.quant.methods.rtn import round_to_nearest
from pteline.quant.methods.yaqa import gptq_by_head
from pteline.quant.setup import Setup
from pteline.quant.simulation import dequantize

Rounded = tuple[Tensor, Tensor]  # codes and scales
# Without Fisher information. Every later token attends to the first, so it matters most where attention reads it.
_FIRST_TOKEN_WORTH = 100.0


def round_weight(part: str, weight: Tensor, hessian: Hessian | None, setup: Setup) -> Rounded:
    scheme, methods = setup.encodings.weights[part], setup.methods
    if not (hessian and methods.gptq):
        return round_to_nearest(weight, scheme, hessian.matrix.diagonal() if hessian else None)
    if scheme.bits == 4 and methods.fisher and part + OUTPUTS in setup.fisher:
        return gptq_by_head(weight, scheme, hessian, setup.fisher[part + OUTPUTS])
    return gptq(weight, scheme, hessian)


def fitted_reader(
    part: str, weight: Tensor, errors: Products, feeds_attention: bool, setup: Setup
) -> tuple[Tensor, Hessian]:
    """Return the weight to round, with its Hessian. `errors` pairs its inputs with their errors."""
    hessian, cross = errors.means(_first_token_worth(part, setup, _FIRST_TOKEN_WORTH * feeds_attention))
    return gptaq_weight(weight, hessian, weight, cross) if setup.methods.gptaq else weight, hessian


def round_writer(part: str, weight: Tensor, examples: list[WindowRows], setup: Setup) -> tuple[Rounded, Products]:
    """A wide one goes in spans of columns. Each has a Hessian of its own, and makes up for the spans before it.

    Also returns the last span's products. The examples are used up.
    """

    def take_off(start: int, share: Tensor) -> None:
        share = share.to(setup.dtype)
        for given, wanted, _ in examples:
            wanted.sub_(given[:, start : start + share.shape[1]].to(setup.dtype) @ share.T)

    width, pieces = hessian_width(part, weight.shape, setup.encodings, sum(len(each.x) for each in examples)), []
    if width < weight.shape[1]:
        take_off(width, weight[:, width:])
    for start in range(0, weight.shape[1], width):
        span, following = slice(start, start + width), weight[:, start + width : start + 2 * width]
        products = Products((each._replace(x=each.x[:, span]) for each in examples), setup.dtype)
        hessian, cross = products.means(_first_token_worth(part, setup, 0.0))
        fitted = weight[:, span]
        if setup.methods.gptaq:
            fitted = gptaq_weight(fitted, hessian, cross.addmm_(fitted, hessian.matrix, alpha=-1))
        pieces.append(round_weight(part, fitted, hessian, setup))
        if following.numel():
            take_off(start, torch.cat([dequantize(*pieces[-1]), -following], 1))
    codes, scales = (torch.cat(each, 1) for each in zip(*pieces, strict=True))
    return (codes, scales), products


def _first_token_worth(part: str, setup: Setup, default: float) -> float:
    return float(setup.fisher.get(part + FIRST, 0) if setup.methods.fisher else default)
