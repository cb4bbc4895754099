"""Which methods quantize uses, and how an `effort` chooses them. Needs no torch."""

from collections.abc import Sequence
from math import ceil
from typing import Literal

from pteline.quant.encodings import Encodings
from pteline.records import Record

Effort = Literal["draft", "fast", "default", "best"]
EFFORTS: tuple[Effort, ...] = ("draft", "fast", "default", "best")
TOKENS: dict[Effort, int] = {"draft": 2048, "fast": 4096, "default": 16384, "best": 65536}
FISHER_TOKENS, LONG_FISHER_TOKENS = 2048, 8192  # of calibrate's backward pass
_LEAST_SPAN = 2048  # columns; a Hessian this small costs little


class Methods(Record):
    """Rotation and the factored head are not here but in the encodings, since a backend's graph depends on them."""

    smooth: bool = True  # SmoothQuant, on the MLP's inner channels
    gptq: bool = True  # without it, weights are rounded to nearest (RTN)
    gptaq: bool = True  # asymmetric calibration: each linear makes up for the error of all before it
    fisher: bool = True  # weigh first tokens, and the rows of queries and keys, by Fisher information
    needs_full_rank: bool = False  # whether a linear with fewer inputs than columns is rounded to nearest
    tokens: int = TOKENS["default"]
    seed: int = 0


def methods_for(effort: Effort, encodings: Encodings, tokens: int | None, seed: int) -> Methods:
    """`tokens` is the config's, if it gives a number."""
    if tokens is None:
        # At 8 bits there is little error to learn from, and a quarter of the text is enough.
        tokens = TOKENS[effort] // (1 if any(scheme.bits == 4 for scheme in encodings.weights.values()) else 4)
    elif effort in ("draft", "fast"):
        tokens = max(1, tokens * TOKENS[effort] // TOKENS["default"])
    return Methods(fisher=effort != "draft", tokens=tokens, seed=seed)


def fisher_tokens(effort: Effort, has_size_limit: bool) -> int:
    """A size limit needs the pass, but cannot lengthen it: its recipe.yaml must make the same file without it."""
    if effort == "draft":
        return FISHER_TOKENS * has_size_limit
    return LONG_FISHER_TOKENS if effort == "best" else FISHER_TOKENS


def hessian_width(part: str, shape: Sequence[int], encodings: Encodings, tokens: int) -> int:
    """Return how many of a linear's columns share a Hessian, if it adds to the residual.

    Factoring takes the cube of that, and few tokens say little about pairs among many more columns.
    """
    (rows, columns), scheme = shape, encodings.weights[part]
    if encodings.centred or not scheme.group_size or scheme.scale_dtype == "multiple":  # the whole row has a scale
        return columns
    spans = ceil(columns / max(rows, tokens, _LEAST_SPAN))
    return scheme.group_size * ceil(columns / scheme.group_size / spans)


def estimated_core_seconds(methods: Methods, parameters: int) -> float:
    """Fitted to runs of 135 million to 8 billion parameters, on a server core that multiplies bfloat16."""
    return parameters * (4e-11 * methods.tokens + 2.2e-7)
