"""Which methods quantize uses, and how an `effort` chooses them. Needs no torch."""

from typing import Literal

from pteline.quant.encodings import Encodings
from pteline.records import Record

Effort = Literal["fast", "default", "best"]
EFFORTS: tuple[Effort, ...] = ("fast", "default", "best")


class Methods(Record):
    """Rotation is not here but in the encodings, since a backend's graph may depend on it."""

    smooth: bool = True  # even out the MLP's inner channels
    feedback: bool = True  # GPTQ: later columns make up for the rounding of earlier ones
    correct: bool = True  # each linear makes up for the error of all before it
    refinements: int = 2  # rounds of refitting the scales and codes of 4-bit linears
    window_stride: int = 1  # use every nth calibration window


def methods_for(effort: Effort, encodings: Encodings) -> Methods:
    if effort == "best":
        return Methods(refinements=8)
    # At 8 bits there is little error to learn from, and a quarter of the text is enough.
    has_four_bits = any(grid.bits == 4 for grid in encodings.weights.values())
    return Methods(window_stride=(1 if has_four_bits else 4) * (4 if effort == "fast" else 1))


def estimated_core_seconds(methods: Methods, parameters: int, tokens: int) -> float:
    """Fitted to runs of a model of 135 million parameters on a 2.6 GHz server core."""
    return parameters * (7e-11 * tokens / methods.window_stride + 2.5e-7 + 5e-8 * methods.refinements)
