"""One encoder for every family, as stages. A `Parts` decides what its linears are, as it does for the decoder.

A stage has stateless pieces, which treat every position alike, and wiring that mixes positions. A backend compiles the
pieces and keeps the wiring. The residual is in a basis whose first channel holds the mean, so a layer norm is an RMS
norm over the other channels.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from pteline.model.decoder import Parts
from pteline.model.encoder_parts import (
    POSITIONS,
    PROJECTOR,
    PROJECTOR_OUT,
    PROJECTOR_UP,
    STEM,
    STEM_FIRST,
    STEM_MIX,
    STEM_SECOND,
    WINDOW,
)
from pteline.model.encoder_spec import EncoderSpec
from pteline.model.spec import ModelSpec, layer_name

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # each [batch, positions, heads, head_dim]
Pieces = Sequence[Callable[..., Tensor]]


@dataclass(frozen=True)
class Stage:
    block: str
    pieces: Callable[[Parts], list[nn.Module]]
    wiring: Callable[[EncoderSpec, Pieces, Tensor, Attend], Tensor]


def encoder_of(spec: ModelSpec) -> EncoderSpec:
    assert spec.encoder is not None
    return spec.encoder


def stages(spec: EncoderSpec) -> list[Stage]:
    stem = Stage(STEM, _sound_stem, _hear) if spec.medium == "audio" else Stage(STEM, _picture_stem, _see)
    names = map(layer_name, range(spec.num_hidden_layers))
    return [stem, *(Stage(n, partial(_layer, n), _run_layer) for n in names), Stage(PROJECTOR, _projector, _project)]


def full_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v).transpose(1, 2)


@torch.no_grad()
def encoded(
    parts: Parts, inputs: Sequence[Tensor], on_stage: Callable[[int, int], None] = lambda done, total: None
) -> list[Tensor]:
    """From normalised tiles or chunks to [tokens, width] for each, with one stage in memory at a time."""
    spec, streams = encoder_of(parts.spec), [x[None] for x in inputs]
    for number, stage in enumerate(every := stages(spec), start=1):
        pieces = stage.pieces(parts)
        streams = [stage.wiring(spec, pieces, x, full_attention) for x in streams]
        on_stage(number, len(every))
    return [x[0] for x in streams]


def squares(x: Tensor, side: int, size: int) -> Tensor:
    """Each square of `size` in a grid of `side` rows, as one position: [1, side², c] to [1, fewer, size² c]."""
    count = side // size
    return x.reshape(count, size, count, -1).transpose(1, 2).reshape(1, count * count, -1)


class _Norm(nn.Module):
    """The mean square is a product, which every backend has."""

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__()
        self.average = nn.Buffer((torch.arange(spec.hidden_size) > 0)[None] / spec.hidden_size)
        self.eps = nn.Buffer(torch.tensor([spec.layer_norm_eps]))

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.rsqrt(functional.linear(x * x, self.average, self.eps))


class _Placed(nn.Module):
    def __init__(self, parts: Parts) -> None:
        super().__init__()
        self.positions = nn.Buffer(parts.weight(POSITIONS))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.positions


class _BeforeAttention(nn.Module):
    def __init__(self, parts: Parts, layer: str) -> None:
        super().__init__()
        self.norm = _Norm(encoder_of(parts.spec))
        self.q_proj, self.k_proj, self.v_proj = (parts.linear(f"{layer}.attn.{name}_proj") for name in "qkv")

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x = self.norm(x)
        return self.q_proj(x), self.k_proj(x), self.v_proj(x)


class _AfterAttention(nn.Module):
    def __init__(self, parts: Parts, layer: str) -> None:
        super().__init__()
        spec = encoder_of(parts.spec)
        up, down = (parts.linear(f"{layer}.mlp.{name}_proj") for name in ("up", "down"))
        self.o_proj = parts.linear(f"{layer}.attn.o_proj")
        self.mlp = nn.Sequential(_Norm(spec), up, parts.activation(spec.activation), down)

    def forward(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.o_proj(attended)
        return x + self.mlp(x)


def _picture_stem(parts: Parts) -> list[nn.Module]:
    spec = encoder_of(parts.spec)
    normed = [_Norm(spec), parts.linear(STEM_MIX)] if spec.tower == "clip" else []
    return [nn.Sequential(parts.linear(STEM_FIRST), _Placed(parts), *normed)]


def _see(spec: EncoderSpec, pieces: Pieces, x: Tensor, _: Attend) -> Tensor:
    used = spec.side * spec.patch_size  # a convolution leaves out a margin that fills no patch
    x = x if used == x.shape[-1] else x[..., :used, :used]
    x = squares(x.permute(0, 2, 3, 1), used, spec.patch_size)
    # CLIP's class token is an empty patch, with its embedding added to that of its position.
    return pieces[0](functional.pad(x, (0, 0, 1, 0)) if spec.tower == "clip" else x)


def _sound_stem(parts: Parts) -> list[nn.Module]:
    first, second = ([parts.linear(name), parts.activation("gelu")] for name in (STEM_FIRST, STEM_SECOND))
    return [nn.Sequential(*first), nn.Sequential(*second, parts.linear(STEM_MIX), _Placed(parts))]


def _hear(spec: EncoderSpec, pieces: Pieces, x: Tensor, _: Attend) -> Tensor:
    x, frames = x.transpose(1, 2), spec.input_shape[1]
    for piece, stride in zip(pieces, (1, spec.patch_size), strict=True):
        x = functional.pad(x, (0, 0, 1, 1))
        x = piece(torch.cat([x[:, start : start + frames : stride] for start in range(WINDOW)], 2))
    return x


def _layer(name: str, parts: Parts) -> list[nn.Module]:
    return [_BeforeAttention(parts, name), _AfterAttention(parts, name)]


def _run_layer(spec: EncoderSpec, pieces: Pieces, x: Tensor, attend: Attend) -> Tensor:
    before, after = pieces
    q, k, v = (each.view(-1, spec.positions, spec.num_attention_heads, spec.head_dim) for each in before(x))
    return after(x, attend(q, k, v).reshape(x.shape))


def _projector(parts: Parts) -> list[nn.Module]:
    spec = encoder_of(parts.spec)
    up = [parts.linear(PROJECTOR_UP), parts.activation(kind)] if (kind := spec.projector_activation) else []
    return [*[_Norm(spec)] * spec.final_norm, nn.Sequential(*up, parts.linear(PROJECTOR_OUT))]


def _project(spec: EncoderSpec, pieces: Pieces, x: Tensor, _: Attend) -> Tensor:
    x = pieces[0](x) if spec.final_norm else x
    if spec.medium == "audio":
        x = x.reshape(-1, spec.tokens, spec.merged * spec.hidden_size)
    elif spec.merge > 1:
        x = squares(x, spec.side, spec.merge)
    return pieces[-1](x[:, 1:] if spec.drops_first else x)
