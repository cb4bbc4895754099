"""An encoder's method, and for sounds the one that makes its features."""

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram, export

from pteline.backends.modules import Applied, OneInput
from pteline.backends.xnnpack.calls import Calls, DelegateCall
from pteline.backends.xnnpack.delegates import compile_piece
from pteline.ir.graph import MEDIA, Node
from pteline.media.mel import MelPower, log_mel
from pteline.media.pictures import normalization
from pteline.model.encoders.preprocessing import Preprocessing, SoundSettings
from pteline.runtime.media_contracts import ENCODER_METHODS, FEATURES_METHOD

_MOST_CHUNKS = 10  # in one call; a runner sets memory aside for all of them


class _Features(nn.Module):
    def __init__(self, sound: SoundSettings) -> None:
        super().__init__()
        power = compile_piece("features", MelPower(sound), (torch.zeros(1, sound.chunk_frames, sound.n_fft),))
        self.sound, self.power = sound, DelegateCall(power, lambda x: [x.new_empty(*x.shape[:2], sound.feature_size)])

    def forward(self, samples: Tensor) -> Tensor:
        return log_mel(samples, self.sound, lambda frames: self.power(frames)[0])


def media_methods(calls: Calls, preprocessing: Preprocessing, context: int) -> dict[str, ExportedProgram]:
    graph, name = calls.model.graph, ENCODER_METHODS[preprocessing.medium]
    shape, width = graph.by_name[MEDIA].shape[1:], graph.width
    steps = [OneInput(calls.module(graph.result), attention=_fused_attention), Applied(lambda x: x.view(1, -1, width))]
    if picture := preprocessing.picture:
        scale = Applied(
            lambda x, factor, offset: x.float() * factor + offset, *map(torch.from_numpy, normalization(picture))
        )
        return {name: export(nn.Sequential(scale, *steps), (torch.zeros(1, *shape, dtype=torch.uint8),))}
    sound = preprocessing.sound
    assert sound is not None
    most = max(2, min(_MOST_CHUNKS, context // preprocessing.tokens))  # tracing takes a size of 1 as constant
    longest, chunks = most * sound.chunk_samples, Dim("chunks", min=1, max=most)
    features = _Features(sound)
    with torch.fx.experimental._config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        samples = export(features, (torch.zeros(longest),), dynamic_shapes=({0: Dim.DYNAMIC(min=1, max=longest)},))
    encoder = export(nn.Sequential(*steps), (torch.zeros(most, *shape),), dynamic_shapes=({0: chunks},))
    return {name: encoder, FEATURES_METHOD: samples}


def _fused_attention(node: Node, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return torch.ops.llama.custom_sdpa(q, k, v, 0, None, 0.0, False)
