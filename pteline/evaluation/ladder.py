"""What every backend's ladder shares: streamed logits, scores against transformers, and a prompt of several chunks."""

from collections.abc import Callable
from itertools import cycle, islice

import torch
from torch import Tensor

from pteline.checkpoint.reader import Checkpoint
from pteline.evaluation.checks import MAX_LOGIT_ERROR, ROUNDING_MARGIN
from pteline.evaluation.measurements import Score
from pteline.evaluation.metrics import Scorer, Window
from pteline.evaluation.reference import reference_head, reference_states
from pteline.model.decoder import Head, Parts, final_residuals
from pteline.model.graph import AttentionShape, Graph
from pteline.model.graph_runner import GraphRunner, window_inputs

_LONG_PROMPT_SCORED = 32

# The logits of a window, by its index, at its scored positions.
LogitsOf = Callable[[int], Tensor]


def streamed(parts: Parts, windows: list[Window]) -> LogitsOf:
    residuals, head = final_residuals(parts, [window.tokens for window in windows]), Head(parts)
    return lambda index: head(residuals[index][windows[index].scored])


def graph_logits(graph: Graph, parts: Parts, windows: list[Window]) -> LogitsOf:
    runner = GraphRunner(graph, parts)

    def logits_of(index: int) -> Tensor:
        window = windows[index]
        tokens, positions, attend = window_inputs([window.tokens[:-1]])

        # Pythia's scores reach 200,000, where float32 would leave this further from the truth than the file is.
        def attend_exactly(shape: AttentionShape, *qkv: Tensor) -> Tensor:
            return attend(shape, *(x.double() for x in qkv)).float()

        return runner(tokens, positions, attend_exactly, torch.arange(window.first, len(tokens)))

    return logits_of


def reference_logits(checkpoint: Checkpoint, states: list[Tensor], windows: list[Window]) -> LogitsOf:
    head = reference_head(checkpoint)
    return lambda index: head(states[index][windows[index].scored])


def compare(expected: LogitsOf, actual: LogitsOf, windows: list[Window]) -> Score:
    scorer = Scorer()
    for index, window in enumerate(windows):
        scorer.add(expected(index), actual(index), window.targets)
    return scorer.score()


def float32_error(checkpoint: Checkpoint, windows: list[Window], in_float32: LogitsOf, float_graph: Score) -> float:
    """Return the most that a scored logit of transformers moves in float64, or 0 where that could decide nothing.

    A traced graph is simulated with other rounding than it is run, so it is in doubt sooner.
    """
    if (ROUNDING_MARGIN if checkpoint.spec.traced else 1) * float_graph.max_logit_error <= MAX_LOGIT_ERROR:
        return 0.0
    states = reference_states(checkpoint, [window.tokens for window in windows], dtype=torch.float64)
    head = reference_head(checkpoint, torch.float64)
    return max(float((head(states[n][w.scored]) - in_float32(n)).abs().max()) for n, w in enumerate(windows))


def repeated(windows: list[list[int]], length: int) -> list[int]:
    return list(islice(cycle(token for window in windows for token in window), length))


def long_prompt(windows: list[list[int]], chunk: int, context: int) -> Window:
    """A prompt of two chunks and a few tokens, then some decoding; or as much of that as the context holds."""
    prompt = min(2 * chunk + 3, context)
    return Window(repeated(windows, min(prompt + _LONG_PROMPT_SCORED, context + 1)), first=prompt - 1)
