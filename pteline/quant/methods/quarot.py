"""The rotations R1 and R2 of QuaRot (Ashkboos et al., 2024) and SpinQuant (Liu et al., 2024), fixed and not learned.

Norms are folded into the linears, and the model's function stays the same. A few channels of the first token's residual
are outliers, thousands of times the rest. R1 spreads them over all channels, so that one fixed range can serve every
token. It evens out the weights as well.
"""

import torch
from torch import Tensor

from pteline.ir.graph import MEDIA
from pteline.ir.model import Model
from pteline.ir.structure import Structure
from pteline.model.hartley import hartley
from pteline.quant.forms import with_folded_norms
from pteline.quant.setup import Setup

_SLICE_ROWS = 4096


def rotate(model: Model, setup: Setup) -> Model:
    return rotated(model, setup.methods.seed) if setup.encodings.rotated else model


def rotated(model: Model, seed: int = 0) -> Model:
    return Model(with_folded_norms(model.graph), _RotatedWeights(model, seed))


def rotation_matrix(size: int, seed: int) -> Tensor:
    """Return Hartley's matrix with random signs. Unlike Hadamard's, it exists for every size."""
    signs = torch.randint(2, (size, 1), generator=torch.Generator().manual_seed(seed)) * 2 - 1
    return (signs * hartley(size)).float()


def product_in_slices(weight: Tensor, matrix: Tensor) -> Tensor:
    """Never holds a float32 copy of the weight beside the result."""
    result = matrix.new_empty(weight.shape)
    for rows, destination in zip(weight.split(_SLICE_ROWS), result.split(_SLICE_ROWS), strict=True):
        torch.matmul(rows.float(), matrix, out=destination)
    return result


class _RotatedWeights:
    """R1 rotates the residual. R2 rotates each head's values, between v_proj and o_proj, which evens out the cache."""

    def __init__(self, model: Model, seed: int) -> None:
        structure, graph = Structure(model.graph), model.graph
        residual, width = structure.residual(), graph.by_name[graph.blocks[0].result].shape[-1]
        assert residual is not None
        self._weights, self._residual = model.weights, residual
        # The weights of norms after a writer scale each channel of the residual, and no linear follows to take them.
        self._r1 = torch.eye(width) if residual.is_normed else rotation_matrix(width, seed)
        pairs = structure.values_and_outputs()
        r2 = {size: rotation_matrix(size, seed) for size in {size for _, _, size in pairs}}
        self._values, self._outputs = ({pair[side]: r2[pair[2]] for pair in pairs} for side in (0, 1))

    def __contains__(self, name: object) -> bool:
        return name in self._weights

    def __getitem__(self, name: str) -> Tensor:
        tensor, (part, _, role), residual = self._weights[name], name.rpartition("."), self._residual
        r1 = self._r1.to(tensor.device)
        if part in residual.tables or part == MEDIA:
            return product_in_slices(tensor, r1)
        if part in residual.readers and role == "weight":
            tensor = product_in_slices(tensor, self._weights[f"{residual.readers[part]}.weight"].float()[:, None] * r1)
        if part in self._outputs and role == "weight":
            r2 = self._outputs[part].to(tensor.device)
            tensor = (tensor.float().view(len(tensor), -1, len(r2)) @ r2).view(tensor.shape)
        if part in self._values:
            r2 = self._values[part].to(tensor.device)
            return (r2.T @ tensor.float().view(len(tensor) // len(r2), len(r2), -1)).view(tensor.shape)
        return r1.T @ tensor.float() if part in residual.writers else tensor
