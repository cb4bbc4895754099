"""quantize for an encoder, one stage in memory at a time. Only 4-bit weights gain from calibration, and wait for it."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pteline.checkpoint.reader import Checkpoint
from pteline.media.attachments import normalized
from pteline.model.decoder import Parts, Weights
from pteline.model.encoder import encoder_of, full_attention, stages
from pteline.model.encoder_parts import encoder_blocks
from pteline.model.spec import ModelSpec
from pteline.process.progress import report_progress
from pteline.quant.encodings import ENCODINGS_FILE, Encodings
from pteline.quant.gptq import Hessian, gptq
from pteline.quant.media_tensors import INPUTS, media_tensor
from pteline.quant.quantizer import save_block
from pteline.quant.rotation import rotation_matrix
from pteline.quant.rounding import dequantize, round_to_nearest
from pteline.quant.sequential import Block, Rounded

_POSITIONS = 8192  # of the calibration media, in all


class _HessianParts(Parts):
    """Keeps the linears that it builds, and sums x xᵀ over the inputs of those that are `watched`."""

    def __init__(self, spec: ModelSpec, weights: Weights, watched: set[str]) -> None:
        super().__init__(spec, weights)
        self.watched = watched
        self.linears: dict[str, Any] = {}
        self.sums: dict[str, tuple[Tensor | float, int]] = {}

    def linear(self, name: str) -> nn.Module:
        def observe(_: nn.Module, inputs: tuple[Tensor]) -> None:
            if name in self.watched:
                x, (total, count) = inputs[0].flatten(0, -2), self.sums.get(name, (0.0, 0))
                self.sums[name] = (total + x.T @ x, count + len(x))

        self.linears[name] = super().linear(name)
        self.linears[name].register_forward_pre_hook(observe)
        return self.linears[name]


@torch.no_grad()
def quantize_encoder(
    out: Path, checkpoint: Checkpoint, encodings: Encodings, rotation_seed: int | None, media: Path | None = None
) -> None:
    """`rotation_seed` is that of the decoder's residual, if it is rotated."""
    spec, schemes = encoder_of(checkpoint.spec), encodings.weights
    weights = checkpoint.encoder_weights(
        None if rotation_seed is None else rotation_matrix(spec.output_size, rotation_seed)
    )
    streams, blocks = list[Tensor](), encoder_blocks(spec)
    if media and any(scheme.bits == 4 for scheme in schemes.values()):
        streams = calibration_inputs(checkpoint, media)
    for number, stage in enumerate(stages(spec), start=1):
        own = [part for part in blocks[stage.block] if part.name in schemes]
        # With fewer inputs than columns, as the projector has, there is too little to learn from.
        count = len(streams) * (spec.positions if number <= spec.num_hidden_layers + 1 else spec.tokens)
        watched = {part.name for part in own if schemes[part.name].bits == 4 and part.shape[1] <= count}
        pieces = stage.pieces(parts := _HessianParts(checkpoint.spec, weights, watched))
        for x in streams if watched else ():
            stage.wiring(spec, pieces, x, full_attention)
        watched.clear()
        rounded: Rounded = {}
        for name, linear in ((part.name, parts.linears[part.name]) for part in own):
            if name in parts.sums:
                total, count = parts.sums.pop(name)
                hessian = Hessian.over(torch.as_tensor(total) / count, count)
                rounded[name] = gptq(linear.weight, schemes[name], hessian)
            else:
                rounded[name] = round_to_nearest(linear.weight, schemes[name])
            linear.weight = dequantize(*rounded[name])
        streams = [stage.wiring(spec, pieces, x, full_attention) for x in streams]
        save_block(out, Block(stage.block, rounded, 0.0), blocks[stage.block], weights, encodings)
        report_progress(number, len(blocks))
    encodings.write(out / ENCODINGS_FILE)


def calibration_inputs(checkpoint: Checkpoint, media: Path) -> list[Tensor]:
    """The first tiles or chunks, each as a batch of one."""
    count = max(2, _POSITIONS // encoder_of(checkpoint.spec).positions)
    return list(normalized(media_tensor(media, INPUTS)[:count], checkpoint.preprocessing).split(1))
