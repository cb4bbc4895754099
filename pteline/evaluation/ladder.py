"""What every backend's ladder shares: streamed logits, and scores against transformers."""

from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path

import torch
from torch import Tensor

from pteline.checkpoint.reader import Checkpoint
from pteline.evaluation.checks import MAX_LOGIT_ERROR, ROUNDING_MARGIN
from pteline.evaluation.measurements import Score
from pteline.evaluation.metrics import Scorer, Window
from pteline.evaluation.reference import reference_head, reference_states
from pteline.model.decoder import Head, Parts, final_residuals
from pteline.model.graph import GRAPH_FILE, AttentionShape, Graph
from pteline.model.graph_runner import GraphRunner, causal_attention

_QUERIES_AT_ONCE = 512

# The logits of a window, by its index, at its scored positions.
LogitsOf = Callable[[int], Tensor]
OnLayer = Callable[[int, int], None]


def logits_of(
    parts: Parts, folder: Path | None, windows: list[Window], on_layer: OnLayer = lambda done, total: None
) -> LogitsOf:
    """`folder` has the graph, if the model is a traced one."""
    if folder and parts.spec.traced:
        return _graph_logits(Graph.read(folder / GRAPH_FILE), parts, windows)
    residuals, head = final_residuals(parts, [window.tokens[:-1] for window in windows], on_layer), Head(parts)
    return lambda index: head(residuals[index][windows[index].scored])


def _graph_logits(graph: Graph, parts: Parts, windows: list[Window]) -> LogitsOf:
    runner = GraphRunner(graph, parts)

    def attend_exactly(shape: AttentionShape, *qkv: Tensor) -> Tensor:
        # Pythia's scores reach 200,000, where float32 would leave this further from the truth than the file is.
        q, k, v = (x.double() for x in qkv)
        spans = ((start, start + _QUERIES_AT_ONCE) for start in range(0, len(q), _QUERIES_AT_ONCE))
        return torch.cat([causal_attention(shape, q[start:stop], k[:stop], v[:stop]) for start, stop in spans]).float()

    def run(window: Window) -> Tensor:
        tokens = torch.tensor(window.tokens[:-1])
        return runner(tokens, torch.arange(len(tokens)), attend_exactly, torch.tensor(window.scored))

    return lambda index: run(windows[index])


def reference_logits(checkpoint: Checkpoint, states: list[Tensor], windows: list[Window]) -> LogitsOf:
    head = reference_head(checkpoint)
    return lambda index: head(states[index][windows[index].scored])


def compare(expected: LogitsOf, actual: LogitsOf, windows: list[Window]) -> Score:
    scorer = Scorer()
    for index, window in enumerate(windows):
        scorer.add_window(expected(index), actual(index), window)
    return scorer.score()


def float32_error(checkpoint: Checkpoint, windows: list[Window], in_float32: LogitsOf, float_graph: Score) -> float:
    """Return the most that a scored logit of transformers moves in float64, or 0 where that could decide nothing.

    A traced graph is simulated with other rounding than it is run, so it is in doubt sooner.
    """
    if (ROUNDING_MARGIN if checkpoint.spec.traced else 1) * float_graph.max_logit_error <= MAX_LOGIT_ERROR:
        return 0.0
    states = reference_states(checkpoint, [window.tokens[:-1] for window in windows], dtype=torch.float64)
    head = reference_head(checkpoint, torch.float64)
    return max(float((head(states[n][w.scored]) - in_float32(n)).abs().max()) for n, w in enumerate(windows))


def repeated(windows: list[list[int]], length: int) -> list[int]:
    return list(islice(cycle(token for window in windows for token in window), length))
