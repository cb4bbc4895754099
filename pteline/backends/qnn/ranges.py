"""quantize for the NPU: after the weights are rounded, one pass fixes a range for every tensor of every graph."""

from pathlib import Path

import numpy
from safetensors.torch import load_file
from torch import Tensor

from pteline.backends.qnn.graph import MASK, ROPE
from pteline.backends.qnn.simulation import Simulator, simulate
from pteline.checkpoint.reader import Checkpoint
from pteline.errors import InputError
from pteline.model.spec import ModelSpec, layer_name
from pteline.process.progress import report_progress
from pteline.quant.encodings import ENCODINGS_FILE, Encodings, StaticEncoding, input_name
from pteline.quant.quantizer import quantize
from pteline.quant.simulation import QuantizedParts
from pteline.quant.statistics import STATISTICS_FILE
from pteline.quant.windows import WINDOWS_FILE, Windows

# Other text, and other positions, reach a little further than calibration did. 16 bits can afford the room.
_HEADROOM = {16: 1.4, 8: 1.0}
# Scores are cut off this far below the lowest row maximum seen. What lies below weighs nothing after softmax.
_SCORE_DEPTH = {16: 32.0, 8: 12.0}
_SMALLEST_SPAN = 1e-4
_HEAD_POSITIONS = 128
_MOST_OUTLIERS = 32
# In mean square, against the loudest of the other channels.
_LOUD_LAYER, _LOUD_CHANNEL = 100, 4


class _Observer:
    def __init__(self) -> None:
        self.extremes: dict[str, tuple[float, float]] = {}

    def __call__(self, name: str, x: Tensor) -> Tensor:
        if name.endswith((".scores", ".softmax", ".sigmoid")):
            self.extremes[name] = (0.0, 0.0)  # their ranges are not measured
            return x
        low, high = map(float, (x.amax(-1) if name.endswith(".masked") else x).aminmax())
        if not numpy.isfinite([low, high]).all():
            raise InputError(f"{name} overflows on the calibration text. Use a checkpoint from before it diverged.")
        before = self.extremes.get(name, (low, high))
        self.extremes[name] = (min(low, before[0]), max(high, before[1]))
        return x


def quantize_with_ranges(out: Path, checkpoint: Checkpoint, encodings: Encodings, statistics: Path) -> None:
    quantize(out, checkpoint, encodings, statistics)
    if encodings.arithmetic == "float16":
        return
    windows, observer = Windows.read(statistics / WINDOWS_FILE).windows, _Observer()
    outliers = _outliers(checkpoint.spec, load_file(statistics / STATISTICS_FILE))
    logits_of = simulate(Simulator(QuantizedParts(checkpoint.spec, out), observer, outliers), windows, report_progress)
    for number in range(len(windows)):
        logits_of(number, slice(_HEAD_POSITIONS))
    measured = {"ranges": _ranges(observer.extremes, encodings), "outliers": outliers}
    encodings.model_copy(update=measured).write(out / ENCODINGS_FILE)


def _outliers(spec: ModelSpec, mean_squares: dict[str, Tensor]) -> dict[str, list[int]]:
    found = {}
    for mlp in (f"{layer_name(index)}.mlp" for index in range(spec.num_hidden_layers)):
        power = mean_squares[input_name(f"{mlp}.down_proj")]
        ordinary = power.topk(min(_MOST_OUTLIERS + 1, len(power))).values[-1]
        if power.max() > _LOUD_LAYER * ordinary:
            found[mlp] = (power > _LOUD_CHANNEL * ordinary).nonzero()[:, 0].tolist()
    return found


def _ranges(extremes: dict[str, tuple[float, float]], encodings: Encodings) -> dict[str, StaticEncoding]:
    bits, cache_bits = (8 * numpy.dtype(dtype).itemsize for dtype in (encodings.arithmetic, encodings.cache))
    ranges = {}
    for name, (low, high) in extremes.items():
        kind = name.rpartition(".")[2]
        if kind in ("softmax", "sigmoid"):  # the NPU's kernels fix this range
            ranges[name] = StaticEncoding(bits=bits, scale=2.0**-bits, zero_point=0)
        elif kind in ("k", "v", "k_cache", "v_cache"):  # a product's second operand must be symmetric
            width = cache_bits if kind.endswith("_cache") else bits
            ranges[name] = _symmetric(_HEADROOM[width] * max(-low, high), width)
        elif kind in ("scores", "masked"):
            low, high = extremes[f"{name.rpartition('.')[0]}.masked"]
            room = (_HEADROOM[bits] - 1) * (high - low)
            ranges[name] = _spanning(low - room - _SCORE_DEPTH[bits], high + room, bits)
        else:
            ranges[name] = _spanning(_HEADROOM[bits] * low, _HEADROOM[bits] * high, bits)
    # The top code means 0, and the bottom one takes the highest score to the bottom of its range.
    widest = max(grid.scale * grid.top for name, grid in ranges.items() if name.endswith(".masked"))
    return ranges | {MASK: _spanning(-widest, 0, bits), ROPE: _symmetric(1.0, bits)}


def _spanning(low: float, high: float, bits: int) -> StaticEncoding:
    low, high = min(low, 0.0), max(high, 0.0)
    scale = float(numpy.float32(max(high - low, _SMALLEST_SPAN) / (2**bits - 1)))
    return StaticEncoding(bits=bits, scale=scale, zero_point=round(-low / scale))


def _symmetric(reach: float, bits: int) -> StaticEncoding:
    middle = 2 ** (bits - 1)
    return StaticEncoding(
        bits=bits, scale=float(numpy.float32(max(reach, _SMALLEST_SPAN) / (middle - 1))), zero_point=middle
    )
