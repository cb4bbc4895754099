"""An orthogonal matrix that spreads each channel over all of them."""

import math

import torch
from torch import Tensor

_SLICE_VALUES = 1 << 17  # these stay in the processor's cache


def hartley(size: int) -> Tensor:
    """In float64. Any size has one, no entry is above sqrt(2 / size), and its first row and column are constant."""
    steps = torch.arange(size)
    angles = (steps.outer(steps) % size).double() * (2 * math.pi / size)
    return (angles.cos() + angles.sin()) / math.sqrt(size)


def hartley_product(rows: Tensor, factors: Tensor) -> Tensor:
    """Return (rows * factors) @ hartley, by FFT. It never holds a float32 copy of the rows beside the result."""
    result, count = factors.new_empty(rows.shape), max(1, _SLICE_VALUES // len(factors))
    for some, destination in zip(
        rows.reshape(-1, len(factors)).split(count), result.view(-1, len(factors)).split(count), strict=True
    ):
        spectrum = torch.fft.fft(some * factors, norm="ortho")
        torch.sub(spectrum.real, spectrum.imag, out=destination)
    return result
