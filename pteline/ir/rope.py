"""Rotary position embedding, pairing the two halves of a head as Hugging Face does."""

import math
from typing import Any

import torch
from torch import Tensor

from pteline.ir.graph import Rope


def frequencies(rope: dict[str, Any] | None, size: int) -> Tensor:
    """Return radians per position for each channel of a head. Those that do not turn come last in each half."""
    half = torch.zeros(size // 2)
    if rope:
        half[: rope["rotary_dim"] // 2] = _turning(Rope(**rope))
    return torch.cat([half, half])


def _turning(rope: Rope) -> Tensor:
    periods = rope.rope_theta ** (torch.arange(0, rope.rotary_dim, 2, dtype=torch.float32) / rope.rotary_dim)
    if rope.rope_type == "longrope":
        return 1.0 / (torch.tensor(rope.short_factor) * periods)
    plain = 1.0 / periods
    if rope.rope_type in ("default", "linear", "proportional"):
        return plain if rope.rope_type == "default" else plain / rope.factor
    # Channels that turn many times within the trained context stay as they are; slow ones are stretched.
    if rope.rope_type == "llama3":
        turns = rope.original_max_position_embeddings / (2 * math.pi / plain)
        kept = ((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)
    else:
        first, last = (_pair_that_turns(times, rope) for times in (rope.beta_fast, rope.beta_slow))
        first, last = (math.floor(first), math.ceil(last)) if rope.truncate else (first, last)
        first, last = max(first, 0), min(last, rope.rotary_dim - 1)
        kept = 1 - ((torch.arange(len(plain)) - first) / (last - first or 0.001)).clamp(0, 1)
    return (1 - kept) * plain / rope.factor + kept * plain


def _pair_that_turns(times: float, rope: Rope) -> float:
    period = rope.original_max_position_embeddings / (2 * math.pi * times)
    return rope.rotary_dim / 2 * math.log(period, rope.rope_theta)


def angles(positions: Tensor, rope: dict[str, Any] | None, size: int) -> Tensor:
    return angles_at(positions, frequencies(rope, size).to(positions.device))


def angles_at(positions: Tensor, channel_frequencies: Tensor) -> Tensor:
    """Return [1, positions, 1, size]. Computing them leaves no table for a position to overrun."""
    return positions.to(torch.float32).view(1, -1, 1, 1) * channel_frequencies


def rotate_half(x: Tensor) -> Tensor:
    """Map each pair of channels (a, b) to (-b, a)."""
    first, second = x.chunk(2, dim=-1)
    return torch.cat([-second, first], dim=-1)
