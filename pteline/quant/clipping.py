"""Choosing where to clip a tensor by the error that it leaves, from a histogram of magnitudes."""

import torch
from torch import Tensor

_BINS_PER_OCTAVE = 16
_LOWEST_OCTAVE, _OCTAVES = -16, 36
_BINS = _BINS_PER_OCTAVE * _OCTAVES


def magnitude_counts(x: Tensor) -> Tensor:
    """The bins are fixed and logarithmic, so counts from different calls add up."""
    bins = x.abs().log2_().sub_(_LOWEST_OCTAVE).mul_(_BINS_PER_OCTAVE).clamp_(0, _BINS - 1)
    return torch.bincount(bins.flatten().int(), minlength=_BINS).cpu()


def best_limit(counts: Tensor, bits: int) -> float:
    """The magnitude at which the squared errors of clipping and of rounding are least together."""
    tops = 2 ** (torch.arange(1, _BINS + 1, dtype=torch.float64) / _BINS_PER_OCTAVE + _LOWEST_OCTAVE)
    clipping = (tops[None] - tops[:, None]).clamp(min=0).square() @ counts.double()
    rounding = counts.sum() * (2 * tops / (2**bits - 1)).square() / 12
    return float(tops[(clipping + rounding).argmin()])
