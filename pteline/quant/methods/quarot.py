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
from pteline.model.hartley import hartley, hartley_product
from pteline.quant.forms import with_folded_norms
from pteline.quant.setup import Setup


def rotate(model: Model, setup: Setup) -> Model:
    return rotated(model, setup.methods.seed) if setup.encodings.rotated else model


def rotated(model: Model, seed: int = 0) -> Model:
    return Model(with_folded_norms(model.graph), _RotatedWeights(model, seed))


def rotation_matrix(size: int, seed: int) -> Tensor:
    """Return Hartley's matrix with random signs. Unlike Hadamard's, it exists for every size."""
    return (_signs(size, seed)[:, None] * hartley(size)).float()


def _signs(size: int, seed: int) -> Tensor:
    return torch.randint(2, (size,), generator=torch.Generator().manual_seed(seed)) * 2.0 - 1


class _RotatedWeights:
    """R1 rotates the residual. R2 rotates each head's values, between v_proj and o_proj, which evens out the cache."""

    def __init__(self, model: Model, seed: int) -> None:
        structure, graph = Structure(model.graph), model.graph
        residual, width = structure.residual(), graph.by_name[graph.blocks[0].result].shape[-1]
        assert residual is not None
        self._weights, self._residual = model.weights, residual
        self._signs = _signs(width, seed)
        pairs = structure.values_and_outputs()
        r2 = {size: rotation_matrix(size, seed) for size in {size for _, _, size in pairs}}
        self._values, self._outputs = ({pair[side]: r2[pair[2]] for pair in pairs} for side in (0, 1))

    def __contains__(self, name: object) -> bool:
        return name in self._weights

    def __getitem__(self, name: str) -> Tensor:
        tensor, (part, _, role), residual = self._weights[name], name.rpartition("."), self._residual
        if part in residual.tables or part == MEDIA:
            return self._times_r1(tensor)
        if part in residual.readers and role == "weight":
            norm = residual.readers[part]
            tensor = self._times_r1(tensor, self._weights[f"{norm}.weight"].float() if norm else 1.0)
        if part in self._outputs and role == "weight":
            r2 = self._outputs[part].to(tensor.device)
            tensor = (tensor.float().view(len(tensor), -1, len(r2)) @ r2).view(tensor.shape)
        if part in self._values:
            r2 = self._values[part].to(tensor.device)
            return (r2.T @ tensor.float().view(len(tensor) // len(r2), len(r2), -1)).view(tensor.shape)
        return self._times_r1(tensor.t().contiguous()).t().contiguous() if part in residual.writers else tensor

    def _times_r1(self, rows: Tensor, norm: Tensor | float = 1.0) -> Tensor:
        # The weights of norms after a writer scale each channel of the residual, and no linear follows to take them.
        if self._residual.is_normed:
            return rows.float() * norm
        return hartley_product(rows, self._signs.to(rows.device) * norm)
