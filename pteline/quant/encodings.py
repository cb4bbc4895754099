"""The table of encodings: how each tensor is represented, by its stable name. Every graph is stamped from it."""

import re
from collections import Counter, defaultdict
from typing import Literal

from pteline.model.spec import ModelSpec, Part, all_parts
from pteline.records import Record, Stored

ENCODINGS_FILE = "encodings.json"


class WeightEncoding(Record):
    """Symmetric integers times one positive scale for each group of columns, or for each row if there are no groups."""

    bits: Literal[4, 8]
    group_size: int | None = None
    scale_dtype: Literal["float32", "float16", "bfloat16"] = "float32"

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


class Encodings(Stored):
    """Weights go by their part's name, and a linear's input by `<name>.input`. What is not listed is float32."""

    weights: dict[str, WeightEncoding] = {}
    activations: dict[str, ActivationEncoding] = {}

    def stored_bytes(self, part: Part) -> int:
        bias = 4 * part.shape[0] if part.has_bias else 0
        encoding = self.weights.get(part.name)
        if encoding is None:
            return 4 * part.size + bias
        scales = part.size // (encoding.group_size or part.shape[1])
        return part.size * encoding.bits // 8 + scales * (4 if encoding.scale_dtype == "float32" else 2) + bias


def input_name(linear: str) -> str:
    return f"{linear}.input"


class Precision(Record):
    """The layers that share one encoding."""

    layers: list[str]
    weights: str
    inputs: str
    stored_bytes: int


def precision_table(spec: ModelSpec, encodings: Encodings) -> list[Precision]:
    groups: dict[tuple[str, str], list[Part]] = defaultdict(list)
    for part in all_parts(spec):
        inputs = "dynamic int8" if input_name(part.name) in encodings.activations else "float32"
        weights = str(encodings.weights.get(part.name, "float32"))
        groups[weights, "tokens" if part.kind == "embedding" else inputs].append(part)
    return [
        Precision(
            layers=_abbreviated([part.name for part in parts], spec.num_hidden_layers),
            weights=weights,
            inputs=inputs,
            stored_bytes=sum(map(encodings.stored_bytes, parts)),
        )
        for (weights, inputs), parts in groups.items()
    ]


def _abbreviated(names: list[str], layer_count: int) -> list[str]:
    """Write `layers.*.name` where every layer has it."""
    patterns = {name: re.sub(r"^layers\.\d+", "layers.*", name) for name in names}
    counts = Counter(patterns.values())
    return list(
        dict.fromkeys(pattern if counts[pattern] == layer_count else name for name, pattern in patterns.items())
    )
