"""Whisper's log-mel features, in operators that a graph can hold. The host runs the same modules."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from pteline.model.encoders.preprocessing import SoundSettings

_HIGHEST_HERTZ = 8000.0
_QUIETEST, _DECADES = 1e-10, 8.0


class MelPower(nn.Module):
    """From frames of samples to the power in each band. The Fourier transform is two products."""

    def __init__(self, settings: SoundSettings) -> None:
        from transformers.audio_utils import mel_filter_bank

        super().__init__()
        size, bins = settings.n_fft, settings.n_fft // 2 + 1
        angles = (torch.arange(bins).outer(torch.arange(size)) % size).double() * (2 * math.pi / size)
        self.real, self.imaginary = (
            nn.Buffer((x * torch.hann_window(size)).float()) for x in (angles.cos(), angles.sin())
        )
        bank = mel_filter_bank(
            bins, settings.feature_size, 0.0, _HIGHEST_HERTZ, settings.sampling_rate, "slaney", "slaney"
        )
        self.bands = nn.Buffer(torch.from_numpy(bank).T.float().contiguous())

    def forward(self, frames: Tensor) -> Tensor:
        real, imaginary = functional.linear(frames, self.real), functional.linear(frames, self.imaginary)
        return functional.linear(real * real + imaginary * imaginary, self.bands)


def log_mel(samples: Tensor, settings: SoundSettings, power_of: Callable[[Tensor], Tensor]) -> Tensor:
    """From samples [count] to [chunks, bins, frames]. The last chunk is filled with silence."""
    length, half = settings.chunk_samples, settings.n_fft // 2
    chunks = (samples.shape[0] + length - 1) // length
    samples = functional.pad(samples, (0, chunks * length - samples.shape[0]))
    mirrored = functional.pad(samples[None], (half, half), mode="reflect")[0]
    frames = mirrored.unfold(0, settings.n_fft, settings.hop_length)[: chunks * settings.chunk_frames]
    power = power_of(frames.reshape(chunks, settings.chunk_frames, settings.n_fft))
    decades = power.clamp(min=_QUIETEST).log10()
    return ((torch.maximum(decades, decades.amax((0, 1, 2)) - _DECADES) + 4) / 4).transpose(1, 2).contiguous()
