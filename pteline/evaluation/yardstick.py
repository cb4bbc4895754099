"""Scoring a .pte against its float model on a text of the user's choosing."""

from pathlib import Path

import torch
from torch import Tensor

from pteline.checkpoint.reader import Checkpoint
from pteline.errors import InputError
from pteline.evaluation.ladder import LogitsOf, compare, reference_logits
from pteline.evaluation.measurements import Score
from pteline.evaluation.metrics import Window, session_logits
from pteline.evaluation.reference import reference_states
from pteline.process.progress import report_progress
from pteline.quant.windows import cut
from pteline.runtime.session import has_static_graphs, open_session


def yardstick_windows(tokens: list[int], window_tokens: int, count: int) -> list[Window]:
    """The second half of each of the first `count` windows is scored."""
    return [Window.second_half(window) for window in cut(tokens, window_tokens)[:count]]


@torch.no_grad()
def score_logits(checkpoint: Checkpoint, windows: list[Window], logits_of: LogitsOf) -> Score:
    def reporting(index: int) -> Tensor:
        report_progress(index, len(windows))
        return logits_of(index)

    states = reference_states(checkpoint, [window.tokens for window in windows])
    return compare(reference_logits(checkpoint, states, windows), reporting, windows)


def score_program(model: Path, checkpoint: Checkpoint, tokens: list[int], window_tokens: int, count: int) -> Score:
    if has_static_graphs(model):
        raise InputError(f"This machine can only emulate {model}, too slowly to score it. Pass the file's bundle.")
    session = open_session(model)
    if (width := len(session.feed([0]))) != checkpoint.spec.vocab_size:
        raise InputError(f"{model} has {width} logits, unlike {checkpoint.folder}. Pass the model that it came from.")
    windows = yardstick_windows(tokens, min(window_tokens, session.context), count)
    return score_logits(checkpoint, windows, lambda index: session_logits(session, windows[index]))
