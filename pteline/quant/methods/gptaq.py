"""The asymmetric calibration of GPTAQ (Li et al., 2025), solved before rounding."""

import torch
from torch import Tensor

from pteline.quant.hessian import Hessian

_GPTAQ_DAMPING = 10.0


def gptaq_weight(weight: Tensor, hessian: Hessian, wanted: Tensor) -> Tensor:
    """Return the weight near `weight` that best gives the float model's outputs y from the quantized model's inputs x.

    `wanted` is the mean of y xᵀ.
    """
    factor = hessian.cholesky(_GPTAQ_DAMPING)
    return weight + torch.cholesky_solve((wanted - weight @ hessian.matrix).T, factor).T
