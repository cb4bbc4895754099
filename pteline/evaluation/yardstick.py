"""Scoring a .pte against its float model on a text of the user's choosing."""

from pathlib import Path

import torch

from pteline.checkpoint.reader import Checkpoint
from pteline.errors import InputError
from pteline.evaluation.measurements import Score
from pteline.evaluation.metrics import Scorer, Window, session_logits
from pteline.evaluation.reference import reference_head, reference_states
from pteline.process.progress import report_progress
from pteline.quant.windows import cut
from pteline.runtime.session import open_session


@torch.no_grad()
def score_program(model: Path, checkpoint: Checkpoint, tokens: list[int], window_tokens: int, count: int) -> Score:
    """Score the second half of each of the first `count` windows."""
    session = open_session(model)
    windows = [Window.second_half(window) for window in cut(tokens, min(window_tokens, session.context))[:count]]
    if (width := len(session.feed([0]))) != checkpoint.spec.vocab_size:
        raise InputError(f"{model} has {width} logits, unlike {checkpoint.folder}. Pass the model that it came from.")
    states = reference_states(checkpoint, [window.tokens for window in windows])
    head, scorer = reference_head(checkpoint), Scorer()
    for done, (window, state) in enumerate(zip(windows, states, strict=True), start=1):
        scorer.add(head(state[window.scored]), session_logits(session, window), window.targets)
        report_progress(done, len(windows))
    return scorer.score()
