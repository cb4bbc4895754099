"""YAQA (Tseng et al., 2025) lets a linear's rows make up for one another's errors, as its columns do in GPTQ."""

import torch
from torch import Tensor

from pteline.quant.encodings import WeightEncoding
from pteline.quant.hessian import Hessian
from pteline.quant.methods.gptq import GptqSolver
from pteline.quant.simulation import dequantize

_OUTPUT_DAMPING = 0.1  # a share of the mean; it also covers distances that no calibration window has
_ROW_TURNS = 8


def _damped(outputs: Tensor) -> Tensor:
    """`outputs` is [heads, head_dim, head_dim]: what an error in each pair of a head's outputs costs."""
    damped = outputs.double()
    diagonal = damped.diagonal(dim1=1, dim2=2)
    diagonal.add_(_OUTPUT_DAMPING * diagonal.mean(1, keepdim=True) + 1e-30)
    return damped


def share_left_by_rows(outputs: Tensor) -> Tensor:
    """Return the share of the error that is left once rows have made up for one another."""
    damped = _damped(outputs)
    return torch.linalg.cholesky(damped).diagonal(0, 1, 2).square().sum() / damped.diagonal(0, 1, 2).sum()


def gptq_by_head(weight: Tensor, encoding: WeightEncoding, hessian: Hessian, outputs: Tensor) -> tuple[Tensor, Tensor]:
    """Round queries or keys so that a head's later rows make up for earlier ones."""
    solver, (heads, width, _) = GptqSolver(encoding, hessian), outputs.shape
    order = outputs.diagonal(dim1=1, dim2=2).argsort(dim=1, descending=True, stable=True)[..., None]
    costs = _damped(outputs).take_along_dim(order, 1).take_along_dim(order.mT, 2)
    rows, turn, results = weight.view(heads, width, -1).take_along_dim(order, 1), -(-width // _ROW_TURNS), []
    for start in range(0, width, turn):
        now, later = slice(start, start + turn), slice(start + turn, width)
        rounded = solver.round(rows[:, now].flatten(0, 1))
        results.append([tensor.view(heads, -1, tensor.shape[1]) for tensor in rounded])
        error = rows[:, now] - dequantize(*rounded).view(rows[:, now].shape)
        rows[:, later] += torch.linalg.solve(costs[:, later, later], costs[:, later, now]).float() @ error
    codes, scales = (torch.cat(turns, 1).take_along_dim(order.argsort(1), 1) for turns in zip(*results, strict=True))
    return codes.flatten(0, 1), scales.flatten(0, 1)
