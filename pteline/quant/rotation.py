"""Folding norms into the linears and rotating the residual stream. The model's function stays the same.

A few channels of the first token's residual are thousands of times larger than the rest. A rotation spreads them over
all channels, so that one fixed range can serve every token. It evens out the weights as well.
"""

import math

import torch
from torch import Tensor

from pteline.model.decoder import Weights
from pteline.model.spec import EMBEDDING, FINAL_NORM, HEAD, ModelSpec

_SLICE_ROWS = 4096


def mixing_matrix(size: int) -> Tensor:
    """An orthogonal matrix with no entry above sqrt(2 / size): Hartley's, which any size has, with random signs."""
    steps = torch.arange(size)
    angles = (steps.outer(steps) % size).double() * (2 * math.pi / size)
    signs = torch.randint(2, (size, 1), generator=torch.Generator().manual_seed(0)) * 2 - 1
    return (signs * (angles.cos() + angles.sin()) / math.sqrt(size)).float()


class RotatedWeights:
    """Each head's values are rotated too, between v_proj and o_proj, which evens out the cache."""

    def __init__(self, spec: ModelSpec, weights: Weights) -> None:
        self._weights = weights
        self._stream, self._head = mixing_matrix(spec.hidden_size), mixing_matrix(spec.head_dim)

    def __contains__(self, name: object) -> bool:
        return name in self._weights

    def __getitem__(self, name: str) -> Tensor:
        part, _, role = name.rpartition(".")
        kind, tensor = part.rpartition(".")[2], self._weights[name]
        if kind == FINAL_NORM:
            return torch.ones(tensor.shape)
        if role == "weight":
            tensor = self._with_rotated_input(part, kind, tensor)
        if kind in ("o_proj", "down_proj"):
            return self._stream.T @ tensor.float()
        if kind == "v_proj":
            by_head = tensor.float().view(len(tensor) // len(self._head), len(self._head), -1)
            return (self._head.T @ by_head).view(tensor.shape)
        return tensor

    def _with_rotated_input(self, part: str, kind: str, weight: Tensor) -> Tensor:
        if kind == "down_proj":
            return weight
        if kind == "o_proj":
            return (weight.float().view(len(weight), -1, len(self._head)) @ self._head).view(weight.shape)
        matrix = self._stream
        if kind != EMBEDDING:
            norm = FINAL_NORM if kind == HEAD else f"{part.rpartition('.')[0]}.norm"
            matrix = self._weights[f"{norm}.weight"].float()[:, None] * matrix
        result = torch.empty(weight.shape)
        for rows, destination in zip(weight.split(_SLICE_ROWS), result.split(_SLICE_ROWS), strict=True):
            torch.matmul(rows.float(), matrix, out=destination)
        return result
