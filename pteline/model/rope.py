"""Rotary position embedding, pairing the two halves of a head as Hugging Face does."""

import math

import torch
from torch import Tensor, nn

from pteline.model.spec import ModelSpec


def frequencies(spec: ModelSpec) -> Tensor:
    """Radians per position for each channel of a head."""
    rope = spec.rope
    plain = 1.0 / rope.rope_theta ** (torch.arange(0, spec.head_dim, 2, dtype=torch.float32) / spec.head_dim)
    if rope.rope_type == "linear":
        plain = plain / rope.factor
    elif rope.rope_type == "llama3":
        # Channels that turn many times within the trained context stay as they are; slow ones are stretched.
        turns = rope.original_max_position_embeddings / (2 * math.pi / plain)
        kept = ((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)
        plain = (1 - kept) * plain / rope.factor + kept * plain
    return torch.cat([plain, plain])


def cos_sin(channel_frequencies: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Two tables shaped [1, positions, 1, head_dim]."""
    angles = positions.to(torch.float32).view(1, -1, 1, 1) * channel_frequencies
    return angles.cos(), angles.sin()


class QuarterTurn(nn.Module):
    """Maps each pair of channels (a, b) to (-b, a)."""

    def forward(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        return torch.cat([-second, first], dim=-1)
