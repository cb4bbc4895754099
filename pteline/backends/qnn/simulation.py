"""The NPU's graph in float arithmetic, with each result rounded as the NPU stores it."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from pteline.backends.qnn.encoder_graph import encoder_stages, with_encoders_norms
from pteline.backends.qnn.graph import MASK, WHOLE, Cache, Cut, place, residual_name, run_head, run_layer
from pteline.model.decoder import Parts, WithMedia, with_media
from pteline.model.encoder import encoder_of
from pteline.model.spec import EMBEDDING, ModelSpec
from pteline.quant.encodings import CacheNorm, Encodings
from pteline.quant.simulation import QuantizedParts
from pteline.runtime.hybrid import HIDDEN

Rounding = Callable[[str, Tensor], Tensor]

_CHUNK = 512  # so that scores grow with the context, not with its square


def no_rounding(name: str, x: Tensor) -> Tensor:
    return x


def _rounding_of(encodings: Encodings) -> Rounding:
    """Works in place, on results that nothing else holds yet."""

    def to_half(name: str, x: Tensor) -> Tensor:
        return x.half().float()

    def to_range(name: str, x: Tensor) -> Tensor:
        scheme = encodings.ranges[name]
        # The NPU's 16-bit softmax rounds down, so each position of the context loses half a step of attention.
        rounds_down = scheme.bits == 16 and name.endswith(".softmax")
        codes = x.div_(scheme.scale).floor_() if rounds_down else x.div_(scheme.scale).round_()
        return codes.clamp_(-scheme.zero_point, scheme.top - scheme.zero_point).mul_(scheme.scale)

    return to_half if encodings.arithmetic == "float16" else to_range


class Simulator:
    """`Ops` on tensors. It keeps the weights that it has read until `forget` is called."""

    def __init__(self, parts: Parts, rounding: Rounding, encodings: Encodings) -> None:
        self.outliers: Mapping[str, list[int]] = encodings.outliers
        self.cache_norms: Mapping[str, CacheNorm] = encodings.cache_norms
        self.parts = parts
        self.round = rounding
        self._weights: dict[str, tuple[Tensor, Tensor | None]] = {}

    def forget(self) -> None:
        self._weights.clear()

    def _read(self, part: str) -> tuple[Tensor, Tensor | None]:
        if part not in self._weights:
            self._weights[part] = self.parts.weight(part), self.parts.bias(part)
        return self._weights[part]

    def embed(self, name: str, tokens: Tensor) -> Tensor:
        return self.round(name, with_media(self._read(EMBEDDING)[0].__getitem__, tokens, self.parts.media())[None])

    def enter(self, name: str, x: Tensor) -> Tensor:
        return self.convert(name, x)

    def leave(self, x: Tensor) -> Tensor:
        return x

    def rows(self, name: str, table: Tensor, positions: Tensor | None) -> Tensor:
        return self.round(name, (table[None].clone() if positions is None else table[positions])[None])

    def linear(self, name: str, x: Tensor, part: str, cut: Cut = WHOLE) -> Tensor:
        weight, bias = self._read(part)
        return self.round(name, functional.linear(x, cut.of_weight(weight), cut.of_bias(bias)))

    def normalize(self, name: str, x: Tensor) -> Tensor:
        return self.round(name, x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.parts.spec.rms_norm_eps))

    def weight(self, part: str) -> Tensor:
        return self._read(part)[0]

    def scale(self, name: str, x: Tensor, factors: Tensor) -> Tensor:
        return self.round(name, x * factors)

    def saturate(self, name: str, x: Tensor, factor: float, reach: float) -> Tensor:
        return self.round(name, (x * factor).clamp_(-reach, reach))

    def hide(self, mask: Tensor, positions: Tensor | None, limits: Tensor) -> Tensor:
        reached = limits <= (0 if positions is None else positions.view(-1, 1))
        return self.round(MASK, mask.masked_fill(reached, HIDDEN))

    def add(self, name: str, a: Tensor, b: Tensor) -> Tensor:
        return self.round(name, a + b)

    def multiply(self, name: str, a: Tensor, b: Tensor) -> Tensor:
        return self.round(name, a * b)

    def matmul(self, name: str, a: Tensor, b: Tensor) -> Tensor:
        return self.round(name, a @ b)

    def sigmoid(self, name: str, x: Tensor) -> Tensor:
        return self.round(name, x.sigmoid())

    def tanh(self, name: str, x: Tensor) -> Tensor:
        return self.round(name, x.tanh())

    def gelu(self, name: str, x: Tensor) -> Tensor:
        return self.round(name, functional.gelu(x, approximate="tanh"))

    def softmax(self, name: str, x: Tensor) -> Tensor:
        return self.round(name, x.softmax(-1))

    def convert(self, name: str, x: Tensor) -> Tensor:
        return self.round(name, x.clone())

    def split(self, x: Tensor, count: int, axis: int) -> Sequence[Tensor]:
        return x.chunk(count, axis)

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return torch.cat(list(parts), axis)

    def reshape(self, x: Tensor, *shape: int) -> Tensor:
        return x.reshape(shape)

    def transpose(self, x: Tensor, order: Sequence[int] = (0, 1, 3, 2)) -> Tensor:
        return x.permute(*order)


def simulator_of(
    spec: ModelSpec, quantized: Path, rounding: Rounding | None = None, rows: Tensor | None = None
) -> Simulator:
    """`rows` are what negative tokens stand for."""
    parts = QuantizedParts(spec, quantized)
    if rows is not None:
        parts.weights = WithMedia(parts.weights, rows)
    return Simulator(parts, rounding or _rounding_of(parts.encodings), parts.encodings)


@torch.no_grad()
def simulate(
    ops: Simulator,
    windows: list[list[int]],
    on_layer: Callable[[int, int], None] = lambda done, total: None,
    on_cache: Callable[[int, int, Cache[Tensor]], None] = lambda window, layer, cache: None,
) -> Callable[[int, slice | list[int]], Tensor]:
    """Run windows with one layer in memory at a time. The result gives the logits of a window at some positions."""
    spec = ops.parts.spec
    residuals = [ops.embed(residual_name(0), torch.tensor([window])) for window in windows]
    for index in range(spec.num_hidden_layers):
        ops.forget()
        for number, x in enumerate(residuals):
            residuals[number], cache = _run_in_chunks(ops, index, x)
            on_cache(number, index, cache)
        on_layer(index + 1, spec.num_hidden_layers)
    ops.forget()
    return lambda number, positions: run_head(ops, spec, residuals[number][:, :, positions])[0, 0]


def _run_in_chunks(ops: Simulator, index: int, x: Tensor) -> tuple[Tensor, Cache[Tensor]]:
    spec, results, past, start = ops.parts.spec, [], None, 0
    for chunk in x.split(_CHUNK, 2):
        stop = start + (length := chunk.shape[2])
        mask = ops.convert(MASK, torch.full((1, 1, length, stop), HIDDEN).triu(start + 1))
        positions = torch.arange(start, stop)[None] if start else None
        placements = place(ops, spec, range(index, index + 1), length, stop, mask, positions)
        result, new = run_layer(ops, spec, index, chunk, placements, past)
        past = Cache(torch.cat([past.keys, new.keys], 3), torch.cat([past.values, new.values], 2)) if past else new
        results.append(result)
        start = stop
    assert past is not None
    return torch.cat(results, 2), past


@torch.no_grad()
def simulate_encoder(spec: ModelSpec, quantized: Path, tiles: Tensor, rounding: Rounding | None = None) -> Tensor:
    """From normalised tiles to their rows, with one stage in memory at a time."""
    ops, streams = simulator_of(with_encoders_norms(spec), quantized, rounding), tiles.split(1)
    for stage in encoder_stages(ops, encoder_of(spec)):
        ops.forget()
        streams = tuple(map(stage, streams))
    return torch.cat(streams).flatten(0, 1)
