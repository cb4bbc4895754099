"""quantize for the NPU: after the weights are rounded, one pass fixes a range for every tensor of every graph."""

from pathlib import Path

import numpy
from safetensors.torch import load_file
from torch import Tensor

from pteline.backends.qnn.cache_norms import measure_cache_norms
from pteline.backends.qnn.ops import MASK, ROPE
from pteline.backends.qnn.simulation import NpuLogits, simulated_rows
from pteline.errors import InputError
from pteline.ir.graph import Graph
from pteline.ir.structure import Structure
from pteline.model.reader import Checkpoint
from pteline.process.progress import report_progress
from pteline.quant.allocation import Budget, Choices
from pteline.quant.clipping import best_limit, magnitude_counts
from pteline.quant.effort import TOKENS, Methods
from pteline.quant.encodings import BYTES, ENCODINGS_FILE, Encodings, StaticEncoding
from pteline.quant.media_tensors import stored_rows
from pteline.quant.methods.quarot import rotation_matrix
from pteline.quant.methods.smoothquant import factors_of
from pteline.quant.quantizer import media_inputs, quantize, quantize_encoder
from pteline.quant.setup import Setup
from pteline.quant.simulation import QuantizedModel
from pteline.quant.statistics import MEAN_SQUARES, STATISTICS_FILE
from pteline.quant.windows import CALIBRATION_WINDOW, WINDOWS_FILE, Windows, repeated

# Other text, and other positions, reach a little further than calibration did. 16 bits can afford the room.
_HEADROOM = {16: 1.4, 8: 1.0}
# Scores are cut off this far below the lowest row maximum seen. What lies below weighs nothing after softmax.
_SCORE_DEPTH = {16: 32.0, 8: 12.0}
_SMALLEST_SPAN = 1e-4
_JOINED = 4
_OPENING_TOKENS = 64
_MOST_OUTLIERS = 32
# In mean square, against the largest of the other channels.
_OUTLIER_LAYER, _OUTLIER_CHANNEL = 100, 4


class _Observer:
    def __init__(self, encodings: Encodings) -> None:
        self.bits, self.cache_bits = (8 * BYTES[dtype] for dtype in (encodings.arithmetic, encodings.cache))
        self.counts: dict[str, Tensor] = {}  # of the 8-bit tensors
        self.extremes: dict[str, tuple[float, float]] = {}
        self.normalised = encodings.cache_norms.keys()

    def __call__(self, name: str, x: Tensor) -> Tensor:
        if name.endswith((".scores", ".softmax", ".sigmoid", ".tanh")):
            self.extremes[name] = (0.0, 0.0)  # their ranges are not measured
            return x
        low, high = map(float, (x.amax(-1) if name.endswith(".masked") else x).aminmax())
        if not numpy.isfinite([low, high]).all():
            raise InputError(f"{name} overflows on the calibration text. Use a checkpoint from before it diverged.")
        before = self.extremes.get(name, (low, high))
        self.extremes[name] = (min(low, before[0]), max(high, before[1]))
        if self.bits_of(name) == 8 and not name.endswith((".masked", MASK, ROPE)):
            self.counts[name] = self.counts.get(name, 0) + magnitude_counts(x)
        return x

    def bits_of(self, name: str) -> int:
        return self.cache_bits if name.endswith("_cache") else self.bits

    def range_of(self, name: str) -> tuple[float, float]:
        """At 16 bits clipping costs more than rounding ever does. At 8 the two are weighed."""
        low, high = self.extremes[name]
        if name not in self.counts:
            return _HEADROOM[self.bits_of(name)] * low, _HEADROOM[self.bits_of(name)] * high
        limit = best_limit(self.counts[name], 8)
        if name in self.normalised:  # its norm allows for positions that calibration does not reach
            return -max(limit, 1.0), max(limit, 1.0)
        return max(low, -limit), min(high, limit)


def quantize_with_ranges(
    out: Path,
    checkpoint: Checkpoint,
    encodings: Encodings,
    methods: Methods,
    statistics: Path | None = None,
    fisher: Path | None = None,
    choices: Choices | None = None,
    size_limit: Budget | None = None,
    described: Path | None = None,
    unfinished: Path | None = None,
) -> None:
    quantize(out, checkpoint, encodings, methods, statistics, fisher, choices, size_limit, described, unfinished)
    if not statistics:  # in float16 nothing has a range
        return
    windows = (text := Windows.read(statistics / WINDOWS_FILE)).spread(max(methods.tokens, TOKENS["default"]))
    # Extremes come with a window's first tokens and with its last positions; a quarter of the latter are enough.
    windows = [w if number % 4 == 0 or min(w) < 0 else w[:_OPENING_TOKENS] for number, w in enumerate(windows)]
    # Short conversations reach few positions, and an app's may go on. So some are also run end to end.
    chats = [text.windows[number] for number in text.scored]
    windows += [repeated(chats[start::_JOINED], CALIBRATION_WINDOW) for start in range(min(_JOINED, len(chats)))]
    rows = stored_rows(statistics)
    model = QuantizedModel(out, rows=rows if rows is None else rows @ rotation_matrix(rows.shape[1], methods.seed))
    outliers = _outliers(model.graph, Setup(encodings, methods, load_file(statistics / STATISTICS_FILE)))
    model.encodings = model.encodings.model_copy(update={"outliers": outliers})
    if (encodings.arithmetic, encodings.cache) == ("uint16", "uint8"):
        norms = measure_cache_norms(model, [w if min(w) < 0 else w[:_OPENING_TOKENS] for w in windows])
        model.encodings = model.encodings.model_copy(update={"cache_norms": norms})
    logits = NpuLogits(model, observer := _Observer(model.encodings))
    for window, state in zip(windows, logits.states(windows, report_progress), strict=True):
        logits.head(state, list(range(len(window))[:_OPENING_TOKENS]))
    model.encodings.model_copy(update={"ranges": _ranges(observer)}).write(out / ENCODINGS_FILE)


def quantize_encoder_with_ranges(
    out: Path, checkpoint: Checkpoint, encodings: Encodings, rotation_seed: int | None, media: Path | None = None
) -> None:
    quantize_encoder(out, checkpoint, encodings, rotation_seed, media)
    if media and encodings.arithmetic != "float16":
        simulated_rows(QuantizedModel(out), media_inputs(checkpoint, media), observer := _Observer(encodings))
        encodings.model_copy(update={"ranges": _ranges(observer)}).write(out / ENCODINGS_FILE)


def _outliers(graph: Graph, setup: Setup) -> dict[str, list[int]]:
    found, factors = {}, factors_of(graph, setup)
    for part in (part for part in Structure(graph).gated_linears() if graph.by_name[part].scope.endswith(".mlp")):
        power = setup.statistics[part + MEAN_SQUARES] / factors.get(part, 1) ** 2
        ordinary = power.topk(min(_MOST_OUTLIERS + 1, len(power))).values[-1]
        if power.max() > _OUTLIER_LAYER * ordinary:
            found[graph.by_name[part].scope] = (power > _OUTLIER_CHANNEL * ordinary).nonzero()[:, 0].tolist()
    return found


def _ranges(observer: _Observer) -> dict[str, StaticEncoding]:
    ranges, bits = {}, observer.bits
    for name in observer.extremes:
        low, high = observer.range_of(name)
        kind = name.rpartition(".")[2]
        if kind in ("softmax", "sigmoid"):  # the NPU's kernels fix this range
            ranges[name] = StaticEncoding(bits=bits, scale=2.0**-bits, zero_point=0)
        elif kind == "tanh":
            ranges[name] = StaticEncoding(bits=bits, scale=2.0 ** (1 - bits), zero_point=2 ** (bits - 1))
        elif kind in ("k", "v", "k_cache", "v_cache"):  # a product's second operand must be symmetric
            ranges[name] = _symmetric(max(-low, high), observer.bits_of(name))
        elif kind in ("scores", "masked"):
            low, high = observer.extremes[f"{name.rpartition('.')[0]}.masked"]
            room = (_HEADROOM[bits] - 1) * (high - low)
            ranges[name] = _spanning(low - room - _SCORE_DEPTH[bits], high + room, bits)
        else:
            ranges[name] = _spanning(low, high, bits)
    # The top code means 0, and the bottom one takes the highest score to the bottom of its range.
    widest = max(scheme.scale * scheme.top for name, scheme in ranges.items() if name.endswith(".masked"))
    return ranges | {MASK: _spanning(-widest, 0, bits), ROPE: _symmetric(1.0, bits)}


def _spanning(low: float, high: float, bits: int) -> StaticEncoding:
    return StaticEncoding.spanning(low, high, bits, _SMALLEST_SPAN)


def _symmetric(reach: float, bits: int) -> StaticEncoding:
    middle = 2 ** (bits - 1)
    return StaticEncoding(
        bits=bits, scale=float(numpy.float32(max(reach, _SMALLEST_SPAN) / (middle - 1))), zero_point=middle
    )
