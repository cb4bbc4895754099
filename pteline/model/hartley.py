"""An orthogonal matrix that spreads each channel over all of them."""

import math

import torch
from torch import Tensor


def hartley(size: int) -> Tensor:
    """In float64. Any size has one, no entry is above sqrt(2 / size), and its first row and column are constant."""
    steps = torch.arange(size)
    angles = (steps.outer(steps) % size).double() * (2 * math.pi / size)
    return (angles.cos() + angles.sin()) / math.sqrt(size)
