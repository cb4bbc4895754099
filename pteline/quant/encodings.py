"""The table of encodings: how each tensor is represented, by its stable name. Every graph is stamped from it."""

import ctypes
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Literal

from pteline.ir.graph import Graph, Part
from pteline.model.graphs import graph_of, media_graph_of
from pteline.model.spec import EMBEDDING, HEAD, ModelSpec
from pteline.quant.forms import HEAD_COMMON, HEAD_MIX, centred, factored, with_folded_norms
from pteline.records import Record, Stored

ENCODINGS_FILE = "encodings.json"
LAYER_ERRORS_FILE = "layer_errors.json"
LPBQ_LEVELS = 16

Dtype = Literal["float32", "float16", "uint16", "uint8"]
BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "uint16": 2, "uint8": 1, "multiple": 1}


class WeightEncoding(Record):
    """Symmetric integers times one positive scale for each group of columns, or for each row if there are no groups."""

    bits: Literal[4, 8]
    group_size: int | None = None
    # `multiple` is Qualcomm's LPBQ: a whole number from 1 to LPBQ_LEVELS, times one float32 for the row.
    scale_dtype: Literal["float32", "float16", "bfloat16", "multiple"] = "float32"

    @property
    def limits(self) -> tuple[int, int]:
        # 8-bit kernels may negate a weight, so -128 stays unused.
        return (-8, 7) if self.bits == 4 else (-127, 127)

    def __str__(self) -> str:
        return f"int{self.bits}, " + (f"groups of {self.group_size}" if self.group_size else "per channel")


class ActivationEncoding(Record):
    """Asymmetric integers whose range is measured for each token while the model runs."""

    kind: Literal["dynamic"] = "dynamic"
    bits: Literal[8] = 8


class StaticEncoding(Record):
    """Unsigned integers with a fixed range: a value is (code - zero_point) * scale."""

    bits: int
    scale: float
    zero_point: int

    @classmethod
    def spanning(cls, low: float, high: float, bits: int, least_span: float) -> "StaticEncoding":
        """The range is widened to hold zero, and the scale is a float32."""
        low, high = min(low, 0.0), max(high, 0.0)
        scale = ctypes.c_float(max(high - low, least_span) / (2**bits - 1)).value
        return cls(bits=bits, scale=scale, zero_point=round(-low / scale))

    @property
    def top(self) -> int:
        return 2**self.bits - 1

    def __str__(self) -> str:
        return f"uint{self.bits}, scale {self.scale:.9g}, zero point {self.zero_point}"


class CacheNorm(Record):
    """A cache holds (x - center) / scale. Each has one entry for each channel of each head."""

    center: list[float]
    scale: list[float]


class Encodings(Stored):
    """Weights go by their part's name, and a linear's input by `<name>.input`. What is not listed is float."""

    weights: dict[str, WeightEncoding] = {}
    activations: dict[str, ActivationEncoding] = {}
    rotated: bool = False
    centred: bool = False  # each rounded linear has a shift and a factor before it
    shared_table: bool = False  # the embedding reads the head's bytes
    weights_only: bool = False  # no linear's input is rounded
    arithmetic: Dtype = "float32"  # of the tensors between operators
    cache: Dtype = "float32"
    ranges: dict[str, StaticEncoding] = {}  # of integer arithmetic; empty until quantize has measured them
    outliers: dict[str, list[int]] = {}  # for an MLP, the inner channels that have ranges of their own
    cache_norms: dict[str, CacheNorm] = {}  # of an 8-bit cache under 16-bit arithmetic

    @property
    def float_dtype(self) -> Dtype:
        return "float16" if self.arithmetic == "float16" else "float32"

    def applied_to(self, graph: Graph) -> Graph:
        """Return the graph that the float model's becomes."""
        graph = factored(graph, self.weights)
        graph = with_folded_norms(graph) if self.rotated else graph
        return centred(graph, self.weights) if self.centred else graph

    def with_weights(self, schemes: Mapping[str, WeightEncoding]) -> "Encodings":
        """With these schemes, and with what follows from a factored head's."""
        weights = {name: scheme for name, scheme in (self.weights | dict(schemes)).items() if name != HEAD_COMMON}
        if HEAD_MIX in weights:
            weights |= {EMBEDDING: weights[HEAD]} if self.shared_table else {}
            weights |= {HEAD_COMMON: weights[HEAD]} if weights[HEAD].bits == 4 else {}
        inputs = {input_name(name): ActivationEncoding() for name in weights if name != EMBEDDING}
        is_dynamic = self.arithmetic == "float32" and not self.weights_only
        return self.model_copy(update={"weights": weights, "activations": inputs if is_dynamic else {}})

    def describe(self, part: Part) -> str:
        if self.shared_table and part.name == EMBEDDING:
            return "the head's"
        scheme = self.weights.get(part.name)
        if scheme and scheme.group_size == part.shape[1]:
            scheme = scheme.model_copy(update={"group_size": None})
        return str(scheme or self.float_dtype)

    def stored_bytes(self, part: Part) -> int:
        if self.shared_table and part.name == EMBEDDING:
            return 0
        bias = 4 * part.shape[0] if part.has_bias else 0
        encoding = self.weights.get(part.name)
        return bias + (weight_bytes(part, encoding) if encoding else BYTES[self.float_dtype] * part.size)


def weight_bytes(part: Part, encoding: WeightEncoding) -> int:
    scales = part.size // (encoding.group_size or part.shape[1])
    return part.size * encoding.bits // 8 + scales * BYTES[encoding.scale_dtype]


class LayerErrors(Stored):
    """After each block, the error that rounded weights leave in the residual, as a share of a token's power."""

    errors: dict[str, float]


def input_name(linear: str) -> str:
    return f"{linear}.input"


class Precision(Record):
    """The layers that share one encoding."""

    layers: list[str]
    weights: str
    inputs: str
    stored_bytes: int


def precisions_of(spec: ModelSpec, encodings: Encodings, encoder: Encodings | None = None) -> list[Precision]:
    rows, media = _precisions(graph_of(spec), encodings, ""), media_graph_of(spec)
    return rows + (_precisions(media, encoder, "encoder.") if media and encoder else [])


def _precisions(graph: Graph, encodings: Encodings, prefix: str) -> list[Precision]:
    groups: dict[tuple[str, str], list[Part]] = defaultdict(list)
    for part in (part for parts in encodings.applied_to(graph).parts_by_block.values() for part in parts):
        inputs = "dynamic int8" if input_name(part.name) in encodings.activations else encodings.arithmetic
        groups[encodings.describe(part), "tokens" if part.kind == "embedding" else inputs].append(part)
    return [
        Precision(
            layers=[prefix + name for name in abbreviated([part.name for part in parts], len(graph.layers))],
            weights=weights,
            inputs=inputs,
            stored_bytes=sum(map(encodings.stored_bytes, parts)),
        )
        for (weights, inputs), parts in groups.items()
    ]


def abbreviated(names: list[str], layer_count: int) -> list[str]:
    """Write `layers.*.name` where every layer has it."""
    patterns = {name: re.sub(r"^layers\.\d+", "layers.*", name) for name in names}
    counts = Counter(patterns.values())
    return list(
        dict.fromkeys(pattern if counts[pattern] == layer_count else name for name, pattern in patterns.items())
    )
