"""Round to nearest (RTN), with scales that are searched for the least squared error."""

import torch
from torch import Tensor

from pteline.quant.encodings import LPBQ_LEVELS, WeightEncoding
from pteline.quant.kernels import rounding_errors

# Candidate scales, as multiples of the smallest scale that clips nothing. Four times as many gain under 1%.
_CANDIDATES = {4: torch.linspace(0.70, 1.16, 24), 8: torch.linspace(0.88, 1.02, 8)}
# Rows are searched in slices that stay in the processor's cache.
_SLICE_VALUES = 1 << 19
# Kernels refuse a scale that is zero or subnormal, as an all-zero group's would be.
_SMALLEST_SCALE = 1e-20


def round_to_nearest(
    weight: Tensor, encoding: WeightEncoding, importance: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return integers [rows, columns] and scales [rows, groups]."""
    scales = search_scales(weight, encoding, importance)
    codes = (weight.reshape(*scales.shape, -1) / scales.float()[..., None]).round_().clamp_(*encoding.limits)
    return codes.to(torch.int8).view(weight.shape), scales


def search_scales(weight: Tensor, encoding: WeightEncoding, importance: Tensor | None = None) -> Tensor:
    """Return the scales with the least squared error, weighted for each column."""
    columns = weight.shape[1]
    group = encoding.group_size or columns
    # The floor keeps a column that calibration never excited from being treated as worthless.
    importance = (
        weight.new_ones(columns).float() if importance is None else importance + 0.01 * importance.median() + 1e-12
    )
    slices = (rows.float().reshape(len(rows), -1, group) for rows in weight.split(max(1, _SLICE_VALUES // columns)))
    return torch.cat([_search(groups, encoding, importance.view(-1, group)) for groups in slices])


def candidate_scales(groups: Tensor, encoding: WeightEncoding) -> Tensor:
    """The last axis holds a group's values, and then the scales worth trying for it."""
    low, high = encoding.limits
    unclipped = torch.maximum(groups.amax(-1, keepdim=True) / high, groups.amin(-1, keepdim=True) / low)
    return unclipped * _CANDIDATES[encoding.bits].to(groups.device)


def storable(wanted: Tensor, encoding: WeightEncoding, scales: Tensor, group: int) -> Tensor:
    """Return the values nearest to `wanted` that can replace one group's among `scales`, in each row."""
    if encoding.scale_dtype != "multiple":
        return _in_dtype(wanted, dtype_of(encoding))
    like, largest = scales[:, group, None], scales.amax(1, keepdim=True)
    unit = largest / LPBQ_LEVELS
    return torch.where(like == largest, like, (wanted / unit).round().clamp(1, LPBQ_LEVELS) * unit)


def dtype_of(encoding: WeightEncoding) -> torch.dtype:
    return torch.float32 if encoding.scale_dtype == "multiple" else getattr(torch, encoding.scale_dtype)


def _in_dtype(scales: Tensor, dtype: torch.dtype) -> Tensor:
    return scales.clamp(min=max(_SMALLEST_SCALE, torch.finfo(dtype).tiny)).to(dtype).float()


def _search(groups: Tensor, encoding: WeightEncoding, importance: Tensor) -> Tensor:
    def best_of(scales: Tensor) -> Tensor:
        return scales.gather(-1, rounding_errors(groups, scales, importance, encoding.limits).min(-1, True).indices)

    best = best_of(_in_dtype(candidate_scales(groups, encoding), dtype_of(encoding)))
    if encoding.scale_dtype == "multiple":
        # LPBQ. A row's largest scale stays as it is, so the unit can be recovered from the scales.
        unit = best.amax(1, keepdim=True) / LPBQ_LEVELS
        best = best_of(torch.cat([(best / unit).floor().clamp(min=1), (best / unit).ceil()], -1) * unit)
    return best.squeeze(-1).to(dtype_of(encoding))
