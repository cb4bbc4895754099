"""Chaining an encoder's lowered pieces into its method, and for sounds into the one that makes its features."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram, export

from pteline.backends.xnnpack.calls import PieceCall
from pteline.backends.xnnpack.encoder_lowering import FEATURES, EncoderPiece, LoweredEncoder
from pteline.backends.xnnpack.lowering import PIECES_FILE
from pteline.checkpoint.preprocessing import Preprocessing, SoundSettings
from pteline.media.mel import log_mel
from pteline.media.pictures import normalization
from pteline.model.encoder import stages
from pteline.model.encoder_spec import EncoderSpec
from pteline.runtime.media_contracts import ENCODER_METHODS, FEATURES_METHOD

_MOST_CHUNKS = 10  # in one call; a runner sets memory aside for all of them


class _Encoder(nn.Module):
    def __init__(self, spec: EncoderSpec, calls: list[list[PieceCall]], preprocessing: Preprocessing) -> None:
        super().__init__()
        self.spec = spec
        self.calls: Any = nn.ModuleList(map(nn.ModuleList, calls))
        if preprocessing.picture:
            self.factor, self.offset = (nn.Buffer(torch.from_numpy(x)) for x in normalization(preprocessing.picture))

    def forward(self, x: Tensor) -> Tensor:
        if self.spec.medium == "image":
            x = x.float() * self.factor + self.offset
        for stage, pieces in zip(stages(self.spec), self.calls, strict=True):
            x = stage.wiring(self.spec, list(pieces), x, _fused_attention)
        return x.view(1, -1, self.spec.output_size)


class _Features(nn.Module):
    def __init__(self, settings: SoundSettings, power: PieceCall) -> None:
        super().__init__()
        self.settings, self.power = settings, power

    def forward(self, samples: Tensor) -> Tensor:
        return log_mel(samples, self.settings, self.power)


def encoder_methods(
    spec: EncoderSpec, preprocessing: Preprocessing, folder: Path, context: int
) -> dict[str, ExportedProgram]:
    def call_of(piece: EncoderPiece) -> PieceCall:
        return PieceCall(piece.lowered, folder, lambda x: [(*x.shape[:2], width) for width in piece.widths])

    blocks, name = LoweredEncoder.read(folder / PIECES_FILE).blocks, ENCODER_METHODS[spec.medium]
    encoder = _Encoder(spec, [list(map(call_of, blocks[stage.block])) for stage in stages(spec)], preprocessing)
    if not (sound := preprocessing.sound):
        return {name: export(encoder, (torch.zeros(1, *spec.input_shape, dtype=torch.uint8),))}
    most = max(2, min(_MOST_CHUNKS, context // spec.tokens))  # tracing takes a size of 1 as constant
    features, longest = _Features(sound, call_of(blocks[FEATURES][0])), most * sound.chunk_samples
    with torch.fx.experimental._config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        samples = export(features, (torch.zeros(longest),), dynamic_shapes=({0: Dim.DYNAMIC(min=1, max=longest)},))
    chunks = Dim("chunks", min=1, max=most)
    return {
        name: export(encoder, (torch.zeros(most, *spec.input_shape),), dynamic_shapes=({0: chunks},)),
        FEATURES_METHOD: samples,
    }


def _fused_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return torch.ops.llama.custom_sdpa(q, k, v, 0, None, 0.0, False)
