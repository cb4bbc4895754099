"""Factoring the head into its mean row, a whitened table and a square matrix. The model's function stays the same.

A few directions hold most of a head's variance, and rounding would spend its steps on them. Whitening moves them into
the square matrix, which keeps 8 bits. A tied embedding gets a matrix of its own, so that one table can serve both.
"""

import torch
from torch import Tensor

from pteline.ir.model import Model
from pteline.model.spec import EMBEDDING, HEAD
from pteline.quant.forms import EMBEDDING_MIX, HEAD_COMMON, HEAD_MEAN, HEAD_MIX, common_rows, factored
from pteline.quant.methods.quarot import rotation_matrix
from pteline.quant.setup import Setup
from pteline.quant.statistics import FREQUENCIES

_SLICE_ROWS = 4096
_LEAST_VARIANCE = 1e-3  # as a share of the mean


def factor_head(model: Model, setup: Setup) -> Model:
    if HEAD_MIX not in (schemes := setup.encodings.weights):
        return model
    frequencies = (setup.fisher or setup.statistics)[FREQUENCIES]
    weights = _FactoredWeights(model, frequencies, setup.encodings.shared_table, setup.methods.seed)
    return Model(factored(model.graph, schemes), weights)


class _FactoredWeights:
    """`frequencies` says how much each row of the head counts."""

    def __init__(self, model: Model, frequencies: Tensor, is_shared: bool, seed: int) -> None:
        mean, self._matrix = _whitening(model.weights[f"{HEAD}.weight"], frequencies, seed)
        self._weights, self._shift = model.weights, mean @ self._matrix
        inverse = torch.linalg.inv(self._matrix.double()).float()
        self._tables = [f"{name}.weight" for name in ([HEAD, EMBEDDING] if is_shared else [HEAD])]
        self._factors = {f"{HEAD_MIX}.weight": inverse, f"{HEAD_MEAN}.weight": mean[None]}
        self._factors[f"{HEAD_COMMON}.weight"] = mean.new_zeros(common_rows(model.graph), len(mean))
        if is_shared:
            self._factors |= {f"{EMBEDDING_MIX}.weight": inverse.T, f"{EMBEDDING_MIX}.bias": mean}

    def __contains__(self, name: object) -> bool:
        return name in self._factors or name in self._weights

    def __getitem__(self, name: str) -> Tensor:
        if name in self._factors:
            return self._factors[name].contiguous()
        tensor = self._weights[name]
        return self._whitened(tensor) if name in self._tables else tensor

    def _whitened(self, table: Tensor) -> Tensor:
        """Never holds a float32 copy of the table beside the result."""
        result = self._matrix.new_empty(table.shape)
        for rows, destination in zip(table.split(_SLICE_ROWS), result.split(_SLICE_ROWS), strict=True):
            torch.matmul(rows.float(), self._matrix, out=destination)
        return result.sub_(self._shift)


def _whitening(table: Tensor, frequencies: Tensor, seed: int) -> tuple[Tensor, Tensor]:
    """The mean row, and the matrix after which the columns of the rest are uncorrelated with equal variance."""
    shares = (frequencies + 1e-20) / (frequencies + 1e-20).sum()
    slices = list(zip(table.split(_SLICE_ROWS), shares.split(_SLICE_ROWS), strict=True))
    mean = torch.stack([weights @ rows.float() for rows, weights in slices]).sum(0)
    covariance = mean.new_zeros(len(mean), len(mean))
    for rows, weights in slices:
        covariance.addmm_((rows - mean).T * weights, rows - mean)
    variances, directions = torch.linalg.eigh(covariance.double())
    spreads = (variances / variances.mean().clamp(min=1e-30)).clamp(min=_LEAST_VARIANCE).sqrt()
    return mean, ((directions / spreads) @ directions.T).float() @ rotation_matrix(len(mean), seed).to(mean.device)
