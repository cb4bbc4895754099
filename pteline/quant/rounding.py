"""Rounding weights to integers, with searched scales."""

import torch
from torch import Tensor

from pteline.quant.encodings import BLOCK_MULTIPLES, WeightEncoding

# Candidate scales, as multiples of the smallest scale that clips nothing.
_CANDIDATES = {4: torch.linspace(0.70, 1.16, 24).tolist(), 8: torch.linspace(0.88, 1.02, 8).tolist()}
# Rows are rounded in slices that stay in the processor's cache through the whole search.
_SLICE_VALUES = 1 << 17
# Kernels refuse a scale that is zero or subnormal, as an all-zero group's would be.
_SMALLEST_SCALE = 1e-20


def round_weight(weight: Tensor, encoding: WeightEncoding, importance: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Integers [rows, columns] and scales [rows, groups] with the least squared error, weighted for each column."""
    columns = weight.shape[1]
    group = encoding.group_size or columns
    # The floor keeps a column that calibration never excited from being treated as worthless.
    importance = torch.ones(columns) if importance is None else importance + 0.01 * importance.median() + 1e-12
    slices = weight.split(max(1, _SLICE_VALUES // columns))
    results = [
        _search(rows.float().view(len(rows), -1, group), encoding, importance.view(-1, group)) for rows in slices
    ]
    return torch.cat([codes for codes, _ in results]).view(weight.shape), torch.cat([scales for _, scales in results])


def dequantize(codes: Tensor, scales: Tensor) -> Tensor:
    return (codes.view(*scales.shape, -1) * scales.float().unsqueeze(-1)).view(codes.shape)


def _search(groups: Tensor, encoding: WeightEncoding, importance: Tensor) -> tuple[Tensor, Tensor]:
    low, high = encoding.limits
    dtype = torch.float32 if encoding.scale_dtype == "multiple" else getattr(torch, encoding.scale_dtype)
    floor = max(_SMALLEST_SCALE, torch.finfo(dtype).tiny)

    def storable(scales: Tensor) -> Tensor:
        return scales.clamp(min=floor).to(dtype).float()

    def codes_for(scales: Tensor) -> Tensor:
        return (groups / scales).round_().clamp_(low, high)

    def error_of(scales: Tensor) -> Tensor:
        return codes_for(scales).mul_(scales).sub_(groups).square_().mul_(importance).sum(-1, keepdim=True)

    unclipped = torch.maximum(groups.amax(-1, keepdim=True) / high, groups.amin(-1, keepdim=True) / low)
    best = storable(unclipped)
    least = error_of(best)
    for multiple in _CANDIDATES[encoding.bits]:
        scales = storable(unclipped * multiple)
        error = error_of(scales)
        best, least = torch.where(error < least, scales, best), torch.minimum(error, least)
    if encoding.scale_dtype == "multiple":
        # A row's largest scale stays as it is, so the unit can be recovered from the scales.
        unit = best.amax(1, keepdim=True) / BLOCK_MULTIPLES
        below, above = ((best / unit).floor().clamp(min=1) * unit, (best / unit).ceil() * unit)
        best = torch.where(error_of(below) <= error_of(above), below, above)
    return codes_for(best).to(torch.int8), best.squeeze(-1).to(dtype)
