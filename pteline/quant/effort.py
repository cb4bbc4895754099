"""Which methods quantize uses, and how an `effort` chooses them. Needs no torch."""

from typing import Literal

from pteline.quant.encodings import Encodings
from pteline.records import Record

Effort = Literal["draft", "fast", "default", "best"]
EFFORTS: tuple[Effort, ...] = ("draft", "fast", "default", "best")
TOKENS: dict[Effort, int] = {"draft": 3072, "fast": 4096, "default": 16384, "best": 65536}
FISHER_TOKENS = 6144  # calibrate's backward pass, at any effort but draft


class Methods(Record):
    """Rotation and the factored head are not here but in the encodings, since a backend's graph depends on them."""

    smooth: bool = True  # SmoothQuant, on the MLP's inner channels
    gptq: bool = True  # without it, weights are rounded to nearest (RTN)
    gptaq: bool = True  # asymmetric calibration: each linear makes up for the error of all before it
    refinements: int = 2  # rounds of coordinate descent on the scales and codes of 4-bit linears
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
    refinements = {"default": 2, "best": 6}.get(effort, 0)
    return Methods(refinements=refinements, fisher=effort != "draft", tokens=tokens, seed=seed)


def estimated_core_seconds(methods: Methods, parameters: int) -> float:
    """Fitted to runs of models of 135 million and 1.7 billion parameters on server cores."""
    return parameters * (1.5e-10 * methods.tokens + 6e-7 + 1e-7 * methods.refinements)
