"""The rotations R1 and R2 of QuaRot (Ashkboos et al., 2024) and SpinQuant (Liu et al., 2024), fixed and not learned.

Norms are folded into the linears, and the model's function stays the same. A few channels of the first token's residual
are outliers, thousands of times the rest. R1 spreads them over all channels, so that one fixed range can serve every
token. It evens out the weights as well.
"""

import torch
from torch import Tensor

from pteline.model.decoder import Weights
from pteline.model.hartley import hartley
from pteline.model.spec import (
    EMBEDDING,
    EMBEDDING_MIX,
    FINAL_NORM,
    HEAD,
    HEAD_MEAN,
    HEAD_MIX,
    MEDIA,
    ModelSpec,
    feeds_linears,
)

_SLICE_ROWS = 4096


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


class RotatedWeights:
    """R1 rotates the residual. R2 rotates each head's values, between v_proj and o_proj, which evens out the cache."""

    def __init__(self, spec: ModelSpec, weights: Weights, seed: int = 0) -> None:
        self._weights, device = weights, weights[f"{FINAL_NORM}.weight"].device
        self._r1, self._r2 = (rotation_matrix(size, seed).to(device) for size in (spec.hidden_size, spec.head_dim))
        if spec.post_norms:  # their weights scale each channel of the residual, and no linear follows to take them
            self._r1 = torch.eye(spec.hidden_size).to(device)

    def __contains__(self, name: object) -> bool:
        return name in self._weights

    def __getitem__(self, name: str) -> Tensor:
        part, _, role = name.rpartition(".")
        kind, tensor = part.rpartition(".")[2], self._weights[name]
        if f"{part}.mix.weight" in self._weights:
            return tensor  # a factored table does not touch the residual
        if kind.endswith("norm"):
            return torch.ones_like(tensor, dtype=torch.float32) if feeds_linears(part) else tensor
        if role == "weight":
            tensor = self._with_rotated_input(part, kind, tensor)
        if kind in ("o_proj", "down_proj") or part == EMBEDDING_MIX:
            return self._r1.T @ tensor.float()
        if kind == "v_proj":
            by_head = tensor.float().view(len(tensor) // len(self._r2), len(self._r2), -1)
            return (self._r2.T @ by_head).view(tensor.shape)
        return tensor

    def _with_rotated_input(self, part: str, kind: str, weight: Tensor) -> Tensor:
        if kind == "down_proj" or part == EMBEDDING_MIX:
            return weight
        if kind == "o_proj":
            return (weight.float().view(len(weight), -1, len(self._r2)) @ self._r2).view(weight.shape)
        if kind in (EMBEDDING, MEDIA):
            return product_in_slices(weight, self._r1)
        norm = FINAL_NORM if part in (HEAD, HEAD_MEAN, HEAD_MIX) else f"{part.rpartition('.')[0]}.norm"
        return product_in_slices(weight, self._weights[f"{norm}.weight"].float()[:, None] * self._r1)
