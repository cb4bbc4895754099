"""From transformers' tensors of an encoder to ours, which have no norm weights and a residual in Hartley's basis.

That basis puts the residual's mean into the first channel, and spreads its few outliers over all the others.
"""

from functools import lru_cache

import torch
from torch import Tensor

from pteline.checkpoint.names import TOWER
from pteline.ir.model import Weights
from pteline.model.encoders.graph import (
    PROJECTOR,
    PROJECTOR_OUT,
    STEM_FIRST,
    STEM_MIX,
    STEM_POSITIONS,
    STEM_SECOND,
    encoder_graph,
)
from pteline.model.encoders.places import (
    CLASS_TOKEN,
    CONVOLUTIONS,
    FIRST_NORM,
    PATCHES,
    their_names,
    their_projector,
)
from pteline.model.encoders.spec import EncoderSpec
from pteline.model.hartley import hartley

Affine = tuple[Tensor, Tensor]  # a weight and a bias


class FoldedEncoder:
    """`output_basis` rotates the result, to suit a decoder whose residual is rotated."""

    def __init__(self, spec: EncoderSpec, theirs: Weights, output_basis: Tensor | None = None) -> None:
        self._spec, self._theirs, self._output_basis, self._names = spec, theirs, output_basis, their_names(spec)
        self._basis = hartley(spec.hidden_size).float()
        # Only norms read the residual of most towers. There the mean is never written, and stays zero.
        self._written = self._basis * (torch.arange(spec.hidden_size) >= spec.final_norm)
        parts = encoder_graph(spec).parts.values()
        self._ours = {f"{part.name}.weight" for part in parts} | {f"{p.name}.bias" for p in parts if p.has_bias}
        self._linear = lru_cache(maxsize=1)(self._fold)

    def __contains__(self, name: object) -> bool:
        return name in self._ours

    def __getitem__(self, name: str) -> Tensor:
        part, _, role = name.rpartition(".")
        return (self._positions() if part == STEM_POSITIONS else self._linear(part)[role == "bias"]).contiguous()

    def _positions(self) -> Tensor:
        table = self._theirs[f"{TOWER}{self._names.positions}.weight"].float()
        if self._spec.tower == "clip":
            table = torch.cat([table[:1] + self._theirs[CLASS_TOKEN].float(), table[1:]])
        return table @ self._written

    def _fold(self, part: str) -> Affine:
        names, is_sound = self._names, self._spec.tower == "whisper"
        if part in (STEM_FIRST, STEM_SECOND):
            return self._read(CONVOLUTIONS[part == STEM_SECOND]) if is_sound else self._writer(self._read(PATCHES))
        if part == STEM_MIX:
            identity = torch.eye(len(self._basis)), torch.zeros(len(self._basis))
            return self._writer(identity if is_sound else self._reader(identity, FIRST_NORM))
        if part.startswith(PROJECTOR):
            return self._projector(part)
        _, index, _, kind = part.split(".")
        layer = f"{TOWER}layers.{index}."
        if kind in ("o_proj", "down_proj"):
            return self._writer(self._read(layer + ("self_attn.out_proj" if kind == "o_proj" else names.down_proj)))
        if kind == "up_proj":
            return self._reader(self._read(layer + names.up_proj), layer + names.mlp_norm)
        return self._reader(self._read(f"{layer}self_attn.{kind}"), layer + names.attention_norm)

    def _projector(self, part: str) -> Affine:
        modules = their_projector(self._spec)
        weight, bias = self._read(module := modules[-1 if part == PROJECTOR_OUT else 0])
        if module == modules[0]:
            norm = TOWER + self._names.final_norm
            weight, bias = self._reader((weight, bias), norm) if self._spec.final_norm else (weight @ self._basis, bias)
        if part == PROJECTOR_OUT and self._output_basis is not None:
            return self._output_basis.T @ weight, bias @ self._output_basis
        return weight, bias

    def _read(self, module: str) -> Affine:
        """A convolution becomes a linear over its window, with the channels innermost."""
        weight, bias = self._theirs[f"{module}.weight"].float().movedim(1, -1).flatten(1), f"{module}.bias"
        return weight, self._theirs[bias].float() if bias in self._theirs else torch.zeros(len(weight))

    def _reader(self, linear: Affine, norm: str) -> Affine:
        """Of one position after a layer norm, or of several side by side."""
        scale, shift = (self._theirs[f"{norm}.{role}"].float() for role in ("weight", "bias"))
        weight = linear[0].reshape(len(linear[0]), -1, len(scale))
        folded = (weight * scale) @ self._basis
        folded[..., 0] = 0
        return folded.flatten(1), linear[1] + (weight @ shift).sum(1)

    def _writer(self, linear: Affine) -> Affine:
        return self._written.T @ linear[0], linear[1] @ self._written
