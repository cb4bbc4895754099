"""The asymmetric calibration of GPTAQ (Li et al., 2025), solved before rounding."""

import torch
from torch import Tensor

from pteline.quant.hessian import Hessian

_GPTAQ_DAMPING = 10.0


def gptaq_weight(weight: Tensor, hessian: Hessian, *missing: Tensor) -> Tensor:
    """Return the weight near `weight` that best gives the float model's outputs y from the quantized model's inputs x.

    The product of `missing` is the mean of (y - weight x) xᵀ.
    """
    inverse = torch.cholesky_inverse(hessian.cholesky(_GPTAQ_DAMPING))
    return torch.linalg.multi_dot([*missing, inverse]).add_(weight)
